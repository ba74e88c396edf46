# SPDX-License-Identifier: GPL-2.0-or-later
"""A wrong command line gets one line that says how to mend it."""

import socket
import subprocess

import pytest
from pvrdma_lab.host import QEMU, LabError, run
from pvrdma_lab.machine.qemu import Qemu
from rig import build
from support import IBDEV

NIC = "vmxnet3,addr=10.0,multifunction=on,netdev=n0,romfile="
ALLOW = "host-link-allow=127.77.0.0/24"
SHARED = ["-object", "memory-backend-memfd,id=ram,size=128M",
          "-machine", "memory-backend=ram"]


def devices(properties, nic=NIC):
    return ["-netdev", "hubport,id=n0,hubid=0", "-device", nic,
            "-device", f"pvrdma,id=rdma,addr=10.1,{properties}".rstrip(",")]


def refusal(*words):
    done = subprocess.run([QEMU, "-nodefaults", "-display", "none", "-S",
                           *words], stderr=subprocess.PIPE, text=True,
                          timeout=60)
    line, = (line for line in done.stderr.splitlines() if "hub 0" not in line)
    assert done.returncode == 1
    return line


@pytest.mark.parametrize("properties, advice", [
    ("ibdev=nothing", "no RDMA device 'nothing' (it has: "),
    ("dev-caps-max-qp=1", "dev-caps-max-qp must be from 2 to 65535"),
    ("dev-caps-max-mr-size=2G", "dev-caps-max-mr-size must be from"),
    ("fault-drop=1.5", "fault-drop is a share of all packets"),
    ("fault-delay-us=99999999", "fault-delay-us must be at most"),
    ("gid-index=1", "gid-index is for a host adapter: add ibdev=NAME"),
    ("memory-windows=on", "memory-windows is for a host adapter: add ibdev="),
    ("ibdev=x,local-dir=.", "local-dir is for the built-in transport"),
    ("cm-allow=10.0.0.0/8", "cm-allow is for a host adapter"),
    ("risk-host-memory=on", "risk-host-memory is for a host adapter"),
    ("ibdev=x,key-seed=0", "with ibdev the adapter chooses the keys"),
    ("tls-exempt=10.0.0.0/8", "add tls-creds=ID, or drop it"),
    ("cm-listen=4420", "cm-listen is for a host adapter"),
    ("local-direct=on", "local-direct is for the local link"),
    ("local-dir=/nothing", "make it with mkdir -m 700"),
    ("local-dir=/tmp", "anybody can write to '/tmp'"),
    ("host-link=tcp:127.77.0.1", "host-link needs host-link-allow=PREFIX"),
    (ALLOW, "add host-link=tcp:ADDRESS"),
    (f"{ALLOW},host-link=127.77.0.1", "is not tcp:ADDRESS[:PORT]"),
    (f"{ALLOW},host-link=tcp:localhost", "is not tcp:ADDRESS[:PORT]"),
    (f"{ALLOW},host-link=tcp:127.77.0.1:65536", "is not tcp:ADDRESS[:PORT]"),
    (f"{ALLOW},host-link=tcp:0.0.0.0", "that is not a wildcard"),
    (f"{ALLOW},host-link=tcp:192.0.2.99", "this host has no such address"),
    (f"{ALLOW},host-link=tcp:127.77.0.1;tcp:::1", "tcp: is given twice"),
    (f"{ALLOW},host-link=rdma:127.77.0.1", "or use tcp: alone"),
    (f"{ALLOW},host-link=tcp:127.77.0.1,tls-creds=x", "add -object tls-creds"),
    ("host-link=tcp:127.77.0.1,host-link-allow=10.0.0.0/33", "host-link-allow"),
    ("host-link=tcp:127.77.0.1,host-link-allow=::ffff:10.0.0.0/64", "is not"),
])
def test_properties(properties, advice):
    assert advice in refusal(*devices(properties))


def test_port_in_use():
    with socket.create_server(("127.77.0.1", 0)) as server:
        _, port = server.getsockname()
        assert f"127.77.0.1:{port}: the port is in use: name another" in (
            refusal(*devices(f"{ALLOW},host-link=tcp:127.77.0.1:{port}")))


def test_no_vmxnet3():
    assert "use -device vmxnet3,netdev=ID,addr=10.0,multifunction=on" in (
        refusal(*devices("", NIC.replace("vmxnet3", "e1000"))))


def test_adapter_behind_an_iommu():
    assert "bypass the guest's IOMMU" in refusal(
        "-machine", "q35", "-device", "intel-iommu", *devices("ibdev=x"))


@pytest.mark.adapter
def test_adapter_behind_an_iommu_that_comes_later():
    assert "bypass the guest's IOMMU" in refusal(
        "-machine", "q35", *SHARED,
        *devices(f"ibdev={IBDEV},memory-windows=off"), "-device", "intel-iommu")


def test_mac_in_use_and_stale_entries(tmp_path):
    words = devices(f"local-dir={tmp_path}")
    for _ in range(2):
        with Qemu("first", tmp_path, ["-S", *words]) as first:
            first.qmp("query-rdma")
            assert "give each vmxnet3 a mac= of its own" in refusal(*words)
            first.process.kill()


def test_other_qemu_version(tmp_path):
    (tmp_path / "qapi").mkdir()
    (tmp_path / "VERSION").write_text("9.2.0\n")
    with pytest.raises(LabError, match="QEMU 9.2.0, but pvrdma needs 10.0"):
        build.check_version(tmp_path)


@pytest.mark.adapter
@pytest.mark.parametrize("properties, words, advice", [
    ("ibdev=nothing", SHARED, f"(it has: {IBDEV}"),
    (f"ibdev={IBDEV},ibport=2", SHARED, "ibport must be from 1 to 1"),
    (f"ibdev={IBDEV},gid-index=99", SHARED, "no RoCEv2 GID at that gid-index"),
    (f"{ALLOW},host-link=rdma:127.0.0.1", [], "no RDMA adapter of this host"),
    (f"{ALLOW},host-link=rdma:192.0.2.99", [], "name one"),
    (f"ibdev={IBDEV},memory-windows=off,cm-listen=4420", SHARED,
     "cm-listen needs cm-allow=PREFIX"),
    (f"ibdev={IBDEV},memory-windows=off,native-gids=on,cm-listen=4420", SHARED,
     "cm-listen needs cm-allow=PREFIX"),
    (f"ibdev={IBDEV}", [], "add -object memory-backend-memfd"),
])
def test_the_host_says_no(properties, words, advice):
    assert advice in refusal(*words, *devices(properties))


@pytest.mark.adapter
@pytest.mark.parametrize("choice, warnings", [
    ("", 1), ("memory-windows=on", 0), ("memory-windows=off", 0)])
def test_rxe_warns_until_windows_are_chosen(choice, warnings, tmp_path):
    with Qemu("qemu", tmp_path,
              ["-S", *SHARED, *devices(f"ibdev={IBDEV},{choice}")]) as qemu:
        qemu.qmp("query-rdma")
        assert qemu.log_tail().count("set memory-windows=on") == warnings


@pytest.mark.adapter
def test_port_that_is_not_roce():
    run(["modprobe", "-a", "crc32c_generic", "siw"])
    run("rdma link add iwarp type siw netdev eth0".split())
    try:
        assert "is not RoCE" in refusal(*SHARED, *devices("ibdev=iwarp"))
    finally:
        run("rdma link delete iwarp".split())
