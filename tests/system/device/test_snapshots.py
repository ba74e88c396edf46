# SPDX-License-Identifier: GPL-2.0-or-later
"""What becomes of SENDs after an old snapshot has been loaded."""

from dataclasses import replace

import pytest
from programs import built, command_for
from pvrdma_lab.boot import standalone
from pvrdma_lab.host import run
from support import datapaths, nodes_for, ports, rping


@pytest.fixture
def dictating(boot, datapath, tmp_path):
    """A server and a client that can be saved, and have one connection."""
    contents = standalone.Standalone(("rping", str(built("dictation"))))
    nodes = nodes_for(datapath, standalone=contents, memory_mib=384)
    for rank, node in enumerate(nodes):
        disk = tmp_path / f"{rank}.qcow2"
        run(["qemu-img", "create", "-f", "qcow2", disk, "1M"])
        nodes[rank] = replace(node,
                              arguments=("-drive", f"if=none,file={disk}"))
    pair = server, client = boot(nodes)
    program, port = command_for("dictation"), next(ports)
    server.start(f"{program} serve {server.ip} {port} >/tmp/heard")
    server.wait_listen(port, "tcp")
    client.run("mkfifo /tmp/lines; touch /tmp/said")
    client.start(f"{program} call {server.ip} {port} <>/tmp/lines >/tmp/said")
    # This brings the best link up.
    rping(pair)
    return pair


def say(client, word):
    """Return the status of the word's SEND."""
    client.run(f"echo {word} >/tmp/lines")
    client.until(f"grep -q ^{word}: /tmp/said")
    return client.run(f"sed -n 's/^{word}: //p' /tmp/said").strip()


def heard(server, last):
    server.until(f"grep -qx {last} /tmp/heard")
    return server.run("cat /tmp/heard").split()


def on_each(guests, command):
    for guest in guests:
        assert guest.qemu.hmp(command) == ""


@datapaths("local to-rxe", long="ethernet tcp")
def test_sends_after_a_rollback(dictating):
    server, client = dictating
    assert say(client, "one") == "success"
    on_each([client], "savevm old")
    # A snapshot that is still the present does no harm.
    on_each([client], "loadvm old")
    assert say(client, "two") == say(client, "three") == "success"

    on_each([client], "loadvm old")
    assert say(client, "four") == "transport retry counter exceeded"
    assert heard(server, "three") == ["one", "two", "three"]
    assert "the peer has moved on" in "".join(client.device.errors())
    rping(dictating)


@datapaths("local", long="ethernet tcp")
def test_all_restored_together(dictating):
    server, client = dictating
    assert say(client, "one") == "success"
    assert heard(server, "one")
    for command in "stop", "savevm old", "cont":
        on_each(dictating, command)
    assert say(client, "two") == "success"
    for command in "stop", "loadvm old", "cont":
        on_each(dictating, command)
    assert say(client, "three") == "success"
    assert heard(server, "three") == ["one", "three"]
