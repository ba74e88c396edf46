# SPDX-License-Identifier: GPL-2.0-or-later
"""The lint of the layers notices each of its rules being broken."""

import shutil
import subprocess
import sys

import pytest
from pvrdma_lab.host import CHECKOUT


@pytest.mark.parametrize("file, addition, complaint", [
    ("hw/rdma/core/mr.c", "", ""),
    ("hw/rdma/link/eth/ether.c", '#include "../../roce/transport.h"',
     "hw/rdma/link/eth may not include ../../roce/transport.h"),
    ("hw/rdma/roce/run.c", '#include "hw/rdma/frontend.h"',
     "may not include hw/rdma/frontend.h"),
    ("hw/rdma/core/qp.c", "#include <infiniband/verbs.h>",
     "may not include infiniband/verbs.h"),
    ("hw/rdma/mem/dma.c", "static void f(void) { rdma_qp_destroy(NULL); }",
     "calls go in a circle"),
    ("hw/rdma/new/file.c", "", "has no rule for its folder"),
    ("hw/rdma/roce/run.c", "RoceLender *lender;", "belongs to link/shm"),
    ("hw/rdma/link/port.c", "int type = ROCE_NON_IP_TYPE;",
     "belongs to link/net"),
    ("hw/rdma/vmw/pci.c", 'char *name = "fault-drop";',
     '"fault-drop" belongs to roce/fault'),
    ("hw/rdma/ibverbs/cm/cm.c", "void *f = rdma_qp_fail;",
     "our rdma_qp_fail stands beside librdmacm's"),
    ("tools/pvrdma_lab/host/cache.py", "from ..machine import qemu",
     "the lab's imports go in a circle"),
    ("tools/pvrdma_lab/cli/main.py", "from rig import build",
     "main.py: the lab may not import rig.build"),
    ("tools/pvrdma_lab/lab.py", "def late():\n    import rig.suites",
     "lab.py: the lab may not import rig.suites"),
    ("tools/pvrdma-lab", "import rig", "the lab may not import rig"),
    ("tools/rig/build.py", "import pvrdma_lab.cli", ""),
])
def test_layers(tmp_path, file, addition, complaint):
    for folder in "hw", "include", "tools":
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    with open(tmp_path / file, "a") as source:
        print(addition, file=source)
    done = subprocess.run([sys.executable, CHECKOUT / "tools/rig/layers.py"],
                          cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == bool(complaint), done
    assert complaint in done.stdout


def test_a_heap_of_files(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/pvrdma-lab").touch()
    for number in range(22):
        (tmp_path / f"tools/{number}").touch()
    done = subprocess.run([sys.executable, CHECKOUT / "tools/rig/layers.py"],
                          cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (
        1, "tools has 23 files: divide it by job\n")
