# SPDX-License-Identifier: GPL-2.0-or-later
"""What makes a plain mpirun or mpiexec use the lab's nodes and their devices.

By default, the launchers refuse root, want ssh, and fall back to TCP.
"""

NODE_FILE = "/.lab/nodes"

# Open MPI 4 reads the names with OMPI, and 5 those with PRTE.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_plm_rsh_agent": "lab-rsh",
    "PRTE_MCA_plm_ssh_agent": "lab-rsh",
    "OMPI_MCA_orte_default_hostfile": NODE_FILE,
    "PRTE_MCA_prte_default_hostfile": NODE_FILE,
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # By default, Open MPI takes UCX only for Mellanox's adapters.
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_opal_common_ucx_tls": "any",
    "OMPI_MCA_opal_common_ucx_devices": "any",
    "OMPI_MCA_btl": "^tcp,openib,ofi,uct",
}
MPICH = {
    "HYDRA_LAUNCHER": "rsh",
    "HYDRA_LAUNCHER_EXEC": "/.lab/bin/lab-rsh",
    "HYDRA_HOST_FILE": NODE_FILE,
}
VARIABLES = {**OPEN_MPI, **MPICH, "UCX_TLS": "^tcp"}
