# SPDX-License-Identifier: GPL-2.0-or-later
"""rdma_cm between a guest with ibdev and the host's own programs."""

from pathlib import Path

import pytest
from bare_metal import BareMetal
from bench.nvme import nvme_disk, nvme_target
from programs import command_for
from pvrdma_lab import LabError, Node
from pvrdma_lab.host import run
from pvrdma_lab.machine.qemu import wait_until
from rig import workloads
from storage import verify_disk, verify_nfs
from support import (BARE, assert_log_is_clean, finish_rping, ports, rping,
                     run_both, start_both, start_rping)

pytestmark = pytest.mark.adapter

# The device maps the guest to the adapter's first address of each IP version.
MAPPED, MAPPED6 = "10.66.0.1", "fd66::1"
METAL, METAL6 = "10.66.0.2", "fd66::2"
NATIVE = "10.66.0.3"
FORBIDDEN = "10.66.0.9"
ADAPTER = Path("/sys/class/infiniband/metal")


@pytest.fixture(scope="module")
def adapter(lab_keeper):
    run(["sh", "-ec", f"""
        ip link add name metal up type dummy
        rdma link add metal type rxe netdev metal
        for address in {MAPPED}/24 {METAL}/24 {NATIVE}/24 {FORBIDDEN}/24 \
                "{MAPPED6}/64 nodad" "{METAL6}/64 nodad"; do
            ip address add $address dev metal
            sleep 0.2
        done"""])
    command_for("cm-talk")
    yield
    lab_keeper.close()
    run("ip link delete metal".split())
    wait_until(lambda: not ADAPTER.exists(), "the adapter to go")


@pytest.fixture
def metal(adapter):
    with BareMetal(METAL, METAL6) as host:
        yield host


def node(**properties):
    return Node("ibverbs", "metal", overlay=workloads.programs(),
                properties={"memory-windows": "on", **properties})


def introduce(guest):
    """The host is not on the guests' Ethernet, and so answers no ARP."""
    guest.run(f"""
        for address in {METAL} {FORBIDDEN} {METAL6} 10.66.0.4; do
            ip route replace $address dev eth0
            ip neighbour replace $address lladdr 2:0:0:0:0:1 dev eth0
        done""")
    return guest


@pytest.fixture
def guest(adapter, lab_keeper):
    lab = lab_keeper.shared(
        [node(**{"cm-allow": "10.66.0.0/29;fd66::/64"})], **BARE)
    yield introduce(lab[0])
    if not lab_keeper.spoilt:
        lab[0].device.set("cm-listen", "")
        assert_log_is_clean(lab[0])
        await_nothing_on_the_host(lab[0])


def await_nothing_on_the_host(guest):
    wait_until(lambda: f"pid {guest.qemu.process.pid} " not in
               run("rdma resource show cm_id".split()), "the host's IDs to go")


def sent_by_adapter():
    return int((ADAPTER / "ports/1/hw_counters/sent_pkts").read_text())


def talk(server, client, *, serve_at, call, source="", port=None, via=None):
    """Returns the address from which the server has been called."""
    port = port or next(ports)
    program = command_for("cm-talk")
    output, _ = run_both(
        [server, client], f"{program} serve {serve_at} {port}",
        f"{program} call {call} {via or port} {source}", port, "rdma_cm")
    served = output.splitlines()
    assert served[-1] == "as expected"
    return served[0].removeprefix("called by ")


def failure_of_call(client, address, port, source=""):
    command = f"{command_for('cm-talk')} call {address} {port} {source}"
    return client.start(command).result(120).output.strip()


def test_outgoing(metal, guest):
    assert talk(metal, guest, serve_at=METAL, call=METAL) == MAPPED
    assert talk(metal, guest, serve_at=METAL6, call=METAL6) == MAPPED6
    before = sent_by_adapter()
    rping([metal, guest], 3)
    assert sent_by_adapter() > before + 3 * 2 * 60000 // 1024

    assert failure_of_call(guest, METAL, 9) == "RDMA_CM_EVENT_REJECTED 8"
    for _ in range(2):
        assert failure_of_call(guest, FORBIDDEN, 9) == (
            "RDMA_CM_EVENT_REJECTED 12")
    assert guest.log().count(
        f"{FORBIDDEN}: add the peer to cm-allow if the guest") == 1


def rping_into(guest, metal, address, port):
    flags = f"-V -S 60000 -C 3 -p {port}"
    finish_rping(start_both(
        [guest, metal], f"rping -s {flags}",
        f"rping -c {flags} -a {address} -I {METAL}", port, "rdma_cm"))


def test_incoming(metal, guest):
    guest.device.set("cm-listen", "7001:7000;7002;7003")
    assert talk(guest, metal, serve_at=guest.ip, port=7000, via=7001,
                call=MAPPED, source=METAL) == METAL
    assert talk(guest, metal, serve_at=guest.ip6, port=7002,
                call=MAPPED6, source=METAL6) == METAL6
    rping_into(guest, metal, MAPPED, 7003)

    refused = "RDMA_CM_EVENT_REJECTED 28"
    assert failure_of_call(metal, MAPPED, 7002, METAL) == refused
    assert failure_of_call(metal, MAPPED, 7002, FORBIDDEN) == refused
    assert "cm-allow if it may reach the guest" in guest.log()

    # A change that fails leaves the ports as they were.
    metal.start(f"{command_for('cm-talk')} serve {MAPPED} 7005")
    metal.wait_listen(7005, "rdma_cm")
    for ports_, advice in (("7004;7005", "so name another port"),
                           ("7004;7004:1", "is given twice"),
                           ("7004:0", "is not PORT")):
        with pytest.raises(LabError, match=advice):
            guest.device.set("cm-listen", ports_)
    assert failure_of_call(metal, MAPPED, 7002, METAL) == refused
    assert failure_of_call(metal, MAPPED, 7004, METAL) == (
        "RDMA_CM_EVENT_REJECTED 8")


def test_nvme(metal, guest):
    with nvme_target(metal), nvme_disk(metal, guest) as disk:
        verify_disk(guest, disk, size="1m")


@pytest.mark.long
def test_nfs(metal, guest):
    verify_nfs(metal, guest)


@pytest.mark.long
def test_perftest(metal, guest):
    command = f"ib_write_bw -R -F -s 16K -n 100 -p {(port := next(ports))}"
    _, output = run_both([metal, guest], f"{command} -d metal",
                         f"{command} -I 0 {METAL}", port, "rdma_cm")
    assert " 16384 " in output


@pytest.mark.long
@pytest.mark.parametrize("way", ["out", "in"])
def test_hundreds_of_connections(metal, guest, way):
    command = f"ucmatose -c 200 -C 2 -p {(port := next(ports))}"
    pair, flags = [metal, guest], f"-s {METAL}"
    if way == "in":
        guest.device.set("cm-listen", str(port))
        pair, flags = [guest, metal], f"-s {MAPPED} -b {METAL}"
    served, called = run_both(pair, command, f"{command} {flags}", port,
                              "rdma_cm", seconds=120)
    assert "return status 0" in called
    assert "return status 0" in served


@pytest.mark.long
def test_a_peer_that_never_answers(guest):
    """The dummy interface needs no ARP, so the host's request is just lost."""
    assert failure_of_call(guest, "10.66.0.4", 9).startswith(
        "RDMA_CM_EVENT_UNREACHABLE")


@pytest.mark.long
def test_a_guest_that_is_slow_to_accept(metal, guest):
    """It takes longer than a caller would wait for a silent peer."""
    guest.device.set("cm-listen", "7007")
    program = command_for("cm-talk")
    job = guest.start(f"SECONDS_TO_ACCEPT=80 {program} serve {guest.ip} 7007")
    guest.wait_listen(7007, "rdma_cm")
    metal.run(f"{program} call {MAPPED} 7007 {METAL}", 120)
    assert "as expected" in job.wait()


@pytest.mark.long
def test_native_addresses_and_a_reset(metal, boot):
    guest, = boot([node(**{"native-gids": "on", "cm-listen": "7006",
                           "cm-allow": METAL})])
    guest.run(f"ip address add {NATIVE}/24 dev eth0")
    introduce(guest).run(f"ip route replace {METAL} dev eth0 src {NATIVE}")
    metal.wait_listen(7006, "rdma_cm")
    assert talk(metal, guest, serve_at=METAL, call=METAL) == NATIVE
    rping_into(guest, metal, NATIVE, 7006)

    serving, _ = start_rping([metal, guest], size=100)
    before = sent_by_adapter()
    wait_until(lambda: sent_by_adapter() > before + 100, "traffic")
    guest.qemu.qmp("set-action", reboot="reset")
    guest.qemu.qmp("stop")
    guest.qemu.qmp("system_reset")
    await_nothing_on_the_host(guest)
    assert "DISCONNECT" in serving.result().output


@pytest.mark.long
def test_a_link_that_goes_down(metal, guest):
    serving, calling = start_rping([metal, guest], size=100)
    before = sent_by_adapter()
    wait_until(lambda: sent_by_adapter() > before + 100, "traffic")
    guest.device.link(up=False)
    assert "DISCONNECT" in serving.result().output
    await_nothing_on_the_host(guest)
    guest.device.link(up=True)
    calling.kill()


@pytest.mark.long
def test_our_own_guests_are_told_apart(adapter, boot):
    """The host could not connect them, though it is allowed to try."""
    pair = boot([node(**{"cm-allow": "0.0.0.0/0"})] * 2)
    rping(pair, 3)
    await_nothing_on_the_host(pair[1])
