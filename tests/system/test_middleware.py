# SPDX-License-Identifier: GPL-2.0-or-later
"""MPI, UCX, libfabric and rdma-core's own suite."""

import re
from pathlib import Path

import pytest
from pvrdma_lab.lab import await_listener
from support import assert_log_is_clean, built_in, datapaths, ports

HERE = Path(__file__).parent


@built_in
def test_open_mpi(pair):
    server, client = pair
    rsh = client.start("exec /rig/busybox nc -l -p 514 -e /bin/sh")
    await_listener(client, 514)
    sent = client.get("tx-bytes")
    output = server.run(f"""
        mpirun.openmpi --allow-run-as-root --mca plm_rsh_agent lab-rsh \\
            --host {server.ip}:2,{client.ip}:2 --mca mpi_yield_when_idle 1 \\
            --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \\
            --mca btl self -x UCX_TLS=rc_verbs,ud_verbs,sm,self \\
            python3 {HERE}/mpi-check.py""", 90)
    assert output.count("checked") == 4
    assert client.get("tx-bytes") - sent > 8 << 20
    rsh.wait()


@built_in
def test_ucx_lists_the_device(pair):
    listing = pair[0].run("ucx_info -d")
    for transport in "rc_verbs", "ud_verbs":
        assert re.search(rf"Transport: {transport}\n.*vmw_pvrdma0:1", listing)


@built_in
@pytest.mark.parametrize("transport, flags", [
    ("rc_verbs", "-d vmw_pvrdma0:1 -x rc_verbs -t am_lat -D bcopy"),
    ("rc_verbs", "-d vmw_pvrdma0:1 -x rc_verbs -t put_bw -D zcopy -s 65536"),
    ("ud_verbs", "-t tag_lat"), ("ud_verbs", "-t tag_bw -s 20000")])
def test_ucx_perftest(pair, transport, flags):
    server, client = pair
    port = next(ports)
    command = f"UCX_TLS={transport} ucx_perftest -p {port} -n 200 -w 10 {flags}"
    job = server.start(command)
    await_listener(server, port)
    assert re.search(r"Final: +200 ", client.run(f"{command} {server.ip}", 30))
    job.wait()


@built_in
@pytest.mark.parametrize("endpoint", ["msg", "rdm"])
def test_libfabric(pair, endpoint):
    server, client = pair
    port = next(ports)
    command = f"fi_pingpong -p verbs -e {endpoint} -c -I 20 -S 65536"
    job = server.start(f"{command} -B {port}")
    await_listener(server, port)
    assert re.search(r"64k +20 +=20", client.run(
        f"{command} -P {port} {server.ip}", 30))
    job.wait()


@datapaths("ethernet", long="local")
def test_rdma_core_suite(pair):
    output = pair[0].run("""
        cp -r /usr/share/doc/rdma-core/tests /tmp
        cd /tmp
        gunzip -f tests/*.gz
        sed -i '1a import random; random.seed(1)' tests/run_tests.py
        python3 tests/run_tests.py -v --dev vmw_pvrdma0 --gid 1 || true""", 400)
    # It asks for impossible things, and the driver logs the refusals.
    assert_log_is_clean(pair[0], refusals=True)
    failed = set(re.findall(r"^(?:ERROR|FAIL): \S+ \(tests\.(\S+)\)", output,
                            re.M))
    known = set(re.findall(r"^\w\S+", (HERE / "driver-limits.txt").read_text(),
                           re.M))
    assert failed == known
    assert len(re.findall(r"\bok$", output, re.M)) > 40
