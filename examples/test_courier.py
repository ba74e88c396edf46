# SPDX-License-Identifier: GPL-2.0-or-later
"""Three tests of courier.c, which share one lab. Run them with pytest."""

import subprocess
from pathlib import Path

import pytest
from pvrdma_lab import Node

HERE = Path(__file__).parent
PORT = 7471

# By default a QP waits for 10 s before it gives its peer up.
NODE = Node(devices=2, properties={"patience-ms": "2000"})
pytestmark = pytest.mark.lab([NODE, NODE])


@pytest.fixture(scope="session")
def courier(tmp_path_factory):
    """The guests see the host's files, and so can run what is built here."""
    program = tmp_path_factory.mktemp("build") / "courier"
    subprocess.run(["cc", "-Wall", "-Werror", "-pthread", HERE / "courier.c",
                    "-o", program, "-lrdmacm", "-libverbs"], check=True)
    return program


def serve(server, courier):
    server.start(f"{courier} serve {PORT} >/tmp/received")
    server.wait_listen(PORT)


def send_two_lines(client, courier, addresses):
    """The second line is held back until the test makes the file /tmp/go."""
    client.run("rm -f /tmp/go")
    return client.start(f"""
        {{ echo one; until [ -e /tmp/go ]; do sleep 0.1; done; echo two; }} |
            {courier} send {PORT} {" ".join(addresses)}""")


def test_failover_between_two_rails(lab, courier):
    server, client = lab
    serve(server, courier)
    sending = send_two_lines(client, courier,
                             [device.ip for device in server.devices])
    server.until("grep -q one /tmp/received")

    server.devices[0].link(up=False)
    client.run("touch /tmp/go")

    assert f"a send to {server.devices[0].ip} failed" in sending.wait()
    server.until("grep -q two /tmp/received")
    assert server.run("cat /tmp/received") == "one\ntwo\n"


def test_a_lost_ack(lab, courier):
    server, client = lab
    serve(server, courier)
    duplicates = server.device.counters()["duplicates"]

    fault = server.device.aim("drop", opcode="ack", nth=2)
    client.run(f"seq 3 | {courier} send {PORT} {server.ip}")

    assert fault.struck() == 1
    assert server.device.counters()["duplicates"] > duplicates
    server.until("grep -q 3 /tmp/received")
    assert server.run("cat /tmp/received") == "1\n2\n3\n"


def test_a_crashed_peer(lab, courier):
    server, client = lab
    serve(server, courier)
    sending = send_two_lines(client, courier, [server.ip])
    server.until("grep -q one /tmp/received")

    server.crash()
    client.run("touch /tmp/go")

    result = sending.result()
    assert result.status == 1
    assert "transport retry counter exceeded" in result.stderr

    server.restart()
    serve(server, courier)
    client.run(f"echo again | {courier} send {PORT} {server.ip}")
    server.until("grep -q again /tmp/received")
