# SPDX-License-Identifier: GPL-2.0-or-later
"""For people with an adapter: the lab's --ibdev, doctor, and the report."""

import os
import re
import subprocess
import sys

import pytest
from pvrdma_lab.host import CHECKOUT, run
from support import IBDEV, finish


@pytest.mark.adapter
def test_the_lab_on_an_adapter_with_memfd_ram(start):
    """The other tests keep guest RAM in a file, which is faster when nested."""
    env = {name: value for name, value in os.environ.items()
           if name != "PVRDMA_RAM_DIR"}
    script = """
        ibv_rc_pingpong -c -g 1 -n 10 &
        lab-ctl wait-listen node0 18515
        ibv_rc_pingpong -c -g 1 -n 10 localhost
        lab-ctl info node0"""
    output = finish(start("run", "--nodes=1", f"--ibdev={IBDEV}",
                          "--memory=256", "--", "sh", "-ec", script, env=env))
    assert "10 iters in" in output and "invalid data" not in output
    assert f"link: adapter {IBDEV}/1 up" in output


@pytest.mark.adapter
def test_doctor(start):
    output = finish(start("doctor", "--ibdev", IBDEV))
    assert f"ok       {IBDEV}, GIDs: 10.77.0.1 at " in output
    assert f"ok       {IBDEV}, device: starts, and has memory windows" in output

    run(["sh", "-ec", """
        ip link add name bare type dummy
        rdma link add bare type rxe netdev bare"""])
    try:
        output = finish(start("doctor", "--ibdev", "bare"), 1)
    finally:
        run(["sh", "-ec", "rdma link delete bare; ip link delete bare"])
    assert "MISSING  bare, port 1: it is down" in output
    assert "MISSING  bare, GIDs: the port has no RoCEv2 GID" in output


def test_no_such_adapter(start):
    assert "has no RDMA adapter 'x y'" in finish(
        start("doctor", "--ibdev", "x y"), 125)
    done = subprocess.run(["make", "-s", "check-adapter"], cwd=CHECKOUT,
                          text=True, capture_output=True)
    assert done.returncode and "IBDEV=mlx5_0" in done.stderr


@pytest.mark.adapter
@pytest.mark.long
def test_the_report(lab_keeper):
    """This is make check-adapter without its build, which a guest cannot do."""
    lab_keeper.close()
    output = run([sys.executable, "-B", "-m", "rig", "adapter-report"],
                 cwd=CHECKOUT, env={"IBDEV": IBDEV, "SUITES": ""})
    report = output.split("--- report")[1]
    print(report)
    assert re.search(r"^provider +librxe-rdmav\d+\.so$", report, re.M)
    assert re.search(r"^qtest +\d\d passed, 0 failed$", report, re.M)
    assert re.search(r"^system +[1-9]\d* passed, 0 failed$", report, re.M)
