# SPDX-License-Identifier: GPL-2.0-or-later
"""The manual's commands, taken from its pages and run as printed."""

import os
import re
import subprocess
import textwrap

import pytest
from rig import session
from rig.host import CHECKOUT, QEMU
from support import nodes_for, ways


def blocks(page):
    text = (CHECKOUT / page).read_text()
    if page.endswith(".md"):
        return re.findall(r"^```\w*\n(.*?)^```", text, re.M | re.S)
    return [textwrap.dedent(block)
            for block in re.findall(r"::\n\n((?:  .*\n)+)", text)]


def monitor(command, lines, folder):
    return subprocess.check_output(
        [*command, "-display", "none", "-monitor", "stdio"], cwd=folder,
        input="\n".join([*lines, "quit\n"]), stderr=subprocess.STDOUT,
        text=True, timeout=60)


@pytest.mark.parametrize("page", ["README.md", "docs/device.rst"])
def test_own_vm_on_a_tap(page, tmp_path):
    if os.geteuid():
        pytest.skip("making a tap needs root")
    options, = (block for block in blocks(page) if "-netdev tap" in block)
    said = monitor(["unshare", "--net", QEMU, *options.split()], ["info rdma"],
                   tmp_path)
    assert "link: ethernet net up" in said and "qemu-system" not in said


@pytest.mark.parametrize("end", ["server", "reconnect"])
def test_own_vm_with_a_capture_and_faults(end, tmp_path):
    on_a_tap, streams = blocks("docs/device.rst")
    netdev, = (line for line in streams.splitlines() if end in line)
    capture, = (block for block in blocks("docs/monitor.rst")
                if "filter-dump" in block)
    options = re.sub("-netdev tap.*", netdev, on_a_tap) + capture
    lines = re.findall(r"\(qemu\) (.*)", "".join(blocks("docs/faults.rst")))
    said = monitor([QEMU, *options.split()],
                   [*lines, "qom-get rdma fault-drop"], tmp_path)
    assert re.findall(r"^[\d.]+$", said, re.M) == ["0", "0.01"]
    assert (tmp_path / "rdma.pcap").exists()


@ways("", long="local")
def test_recipes(boot, way, tmp_path):
    pair = server, client = boot(nodes_for(way,
                                           arguments=session.share(tmp_path)))
    session.prepare(pair, tmp_path, {})
    nvme_server, nvme_client, nfs_server, nfs_client, mpi = (
        f". /rig/environment\n{block}"
        for block in blocks("docs/workloads.rst"))
    # The packages are only unpacked, so do what installing them would.
    server.run("""
        ln -sf mpirun.openmpi /usr/bin/mpirun
        modprobe nfsd
        mount -t nfsd nfsd /proc/fs/nfsd
        mkdir -p /var/lib/nfs/v4recovery
        touch /var/lib/nfs/etab
        rpc.mountd -N 2 -N 3
        rpc.nfsd -N 3 --grace-time 10 2""")

    server.run(nvme_server)
    client.run(nvme_client)
    client.until("[ -b /dev/nvme0n1 ]")
    server.run(f"{nfs_server}touch /export/served")
    assert "served" in client.run(f"{nfs_client}ls /mnt")
    assert "(4 processes" in server.run(mpi, 180)
