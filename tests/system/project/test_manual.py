# SPDX-License-Identifier: GPL-2.0-or-later
"""The manual's links, and its commands, which are run as printed."""

import json
import os
import re
import subprocess
import textwrap
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from pvrdma_lab import Node
from pvrdma_lab.boot import boot_files
from pvrdma_lab.host import CHECKOUT, QEMU, run
from rig import build, manual
from support import IBDEV, LAB, datapaths, nodes_for


def blocks(page):
    text = (CHECKOUT / page).read_text()
    return [textwrap.dedent(block)
            for block in re.findall(r"::\n\n((?:  .*\n)+)", text)]


def block_with(text, page):
    block, = (block for block in blocks(page) if text in block)
    return block


def monitor_lines(page):
    return re.findall(r"\(qemu\) (.*)", "".join(blocks(page)))


def monitor(command, lines, folder):
    return subprocess.check_output(
        [*command, "-display", "none", "-monitor", "stdio"], cwd=folder,
        input="\n".join([*lines, "quit\n"]), stderr=subprocess.STDOUT,
        text=True, timeout=60)


class Page(HTMLParser):
    """The anchors of a page, and the addresses to which it refers."""

    def __init__(self, path):
        super().__init__()
        self.anchors, self.addresses = set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name == "id":
                self.anchors.add(value)
            elif name in ("href", "src", "action"):
                self.addresses.append(value)


def links_in_markdown(folder):
    return [(path, address) for path in folder.glob("*.md")
            for address in re.findall(r"\]\((.*?)\)", path.read_text())]


def broken(links, pages=()):
    """An address on the network counts as broken too."""
    def leads_somewhere(source, address):
        url = urlsplit(address)
        target = (source.parent / unquote(url.path or source.name)).resolve()
        if url.scheme or url.path.startswith("/") or not target.is_file():
            return False
        return not url.fragment or url.fragment in pages[target].anchors

    assert links
    return [link for link in links if not leads_somewhere(*link)]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual").resolve()
    manual.install_into(folder)
    return folder


def test_every_link_leads_to_a_file_and_an_anchor(installed):
    pages = {path: Page(path) for path in installed.rglob("*.html")}
    assert len(pages) >= len(list(manual.SOURCE.rglob("*.rst")))
    links = [(path, address) for path, page in pages.items()
             for address in page.addresses]
    assert not broken(links + links_in_markdown(installed), pages)
    assert not broken(links_in_markdown(CHECKOUT))


def test_the_qmp_reference_has_the_whole_schema_and_no_more(installed):
    schema = (CHECKOUT / "qapi/rdma.json").read_text()
    names = re.findall(r"^{ '(?!include)\w+': '(.*?)'", schema, re.M)
    anchors = " ".join(Page(installed / "reference/qmp.html").anchors)
    described = re.findall(r"\b(?:command|event|enum|object)-\w+\.(\S+)",
                           anchors)
    assert sorted(described) == sorted([*names, "HumanReadableText"])


def test_the_html_needs_neither_this_machine_nor_the_network(installed):
    for path in installed.rglob("*"):
        assert not path.is_symlink()
        content = path.read_bytes() if path.is_file() else b""
        for folder in CHECKOUT, build.source_tree(), installed:
            whole_path = rf"(?<![\w.]){re.escape(str(folder))}/"
            assert not re.search(whole_path.encode(), content), path
        if path.suffix == ".css":
            assert not re.search(rb"(url\(|@import )\W*(http|//)", content)


def test_another_linux_without_sphinx_gets_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(manual, "HOST_RELEASE", "")
    monkeypatch.setattr(manual.needs, "missing_programs", list)
    manual.install_into(tmp_path)
    assert "needs sphinx-build" in capsys.readouterr().err
    assert (tmp_path / "index.rst").exists()
    assert not broken(links_in_markdown(tmp_path))


def test_own_vm_on_a_tap(tmp_path):
    if os.geteuid():
        pytest.skip("making a tap needs root")
    options = block_with("-netdev tap", "docs/device/adding.rst").split()
    said = monitor(["unshare", "--net", QEMU, *options], ["info rdma"],
                   tmp_path)
    assert "link: ethernet net up" in said and "qemu-system" not in said


@pytest.mark.parametrize("end", ["local.path=one", "local.path=two"])
def test_own_vm_with_a_capture_and_faults(end, tmp_path):
    on_a_tap, netdevs = blocks("docs/device/adding.rst")
    netdev, = (line for line in netdevs.splitlines() if end in line)
    options = (re.sub("-netdev tap.*", netdev, on_a_tap)
               + block_with("filter-dump", "docs/device/monitor.rst"))
    lines = [*monitor_lines("docs/device/faults.rst"),
             "qom-get rdma fault-drop"]
    said = monitor([QEMU, *options.split()], lines, tmp_path)
    assert re.findall(r"^[\d.]+$", said, re.M) == ["0", "0.01"]
    assert (tmp_path / "rdma.pcap").exists()


@pytest.mark.adapter
def test_own_vm_on_an_adapter(tmp_path):
    page = "docs/device/ibverbs.rst"
    run(["modprobe", "tun"])
    options = block_with("ibdev=", page).replace("mlx5_0", IBDEV).split()
    lines = [*monitor_lines(page), "qom-get rdma gid-map", "info rdma"]
    said = monitor([QEMU, "-S", *options], lines, tmp_path)
    assert re.search(r'^"192.168.7.0/24=10.0.0.2;', said, re.M)
    assert f"link: adapter {IBDEV}/1 up" in said


@pytest.mark.long
def test_installing_the_driver(boot):
    guest, = boot([Node()])
    # As Debian has it, and with few modules, since depmod reads each.
    guest.run(f"""
        rmmod vmw_pvrdma vmxnet3 rdma_ucm
        cd /.lab/host/boot/usr/lib/modules/{boot_files.get().release}
        cp updates/vmw_pvrdma.ko /tmp
        mount -t tmpfs modules /usr/lib/modules
        mkdir -p /etc/modprobe.d /usr/lib/modules/$(uname -r)
        cp -r --parents modules.builtin* modules.order kernel/fs/configfs \\
            kernel/drivers/infiniband/core kernel/drivers/net/vmxnet3 \\
            /usr/lib/modules/$(uname -r)
        depmod""")
    has_it, _, install = blocks("docs/device/guests.rst")
    assert guest.start(has_it).result().status
    guest.run(f"cd /tmp\n{install}{has_it}")
    assert "vmw_pvrdma0" in guest.run("ibv_devinfo -v")


@datapaths("", long="local")
def test_recipes(boot, datapath, tmp_path):
    server, client = boot(nodes_for(datapath), folder=tmp_path)
    nvme_server, nvme_client, nfs_server, nfs_client, mpi, *_ = blocks(
        "docs/lab/workloads.rst")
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


def test_a_first_test_from_an_empty_folder(lab_keeper, tmp_path):
    lab_keeper.close()
    write, run_it, last_line, break_it, cause = blocks(
        "docs/start/first-test.rst")

    def shell(script):
        return subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, text=True,
            env={**os.environ, "PATH": f"{LAB.parent}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    passed = shell(write + run_it)
    assert not passed.returncode, passed.stdout
    assert passed.stdout.endswith(last_line)
    failed = shell(break_it)
    assert failed.returncode == 1 and cause in failed.stdout, failed.stdout


def test_the_script_that_pulls_a_cable(start):
    script = start.folder / "my-test"
    script.write_text(block_with("link node0", "docs/lab/control.rst"))
    script.chmod(0o755)
    process = start("run", "--timeout", "120", "--", "./my-test")
    output = process.communicate()[0]
    # Debian 12's rping can fail in this way after a run that has succeeded.
    assert not process.returncode or "Bad file descriptor" in output, output


def test_the_python_example(lab_keeper, capsys):
    lab_keeper.close()
    exec(block_with("import Lab", "docs/lab/python.rst"), {})
    assert "1000 iters in" in capsys.readouterr().out


def test_the_qmp_commands_for_faults(boot):
    guest, = boot([Node()])
    for name in "rdma-add-fault", "rdma-partition":
        command = json.loads(block_with(name, "docs/device/faults.rst"))
        guest.qemu.qmp(command["execute"], **command["arguments"])
    assert "drop opcode ack peer 192.168.77.2 nth 3" in guest.qemu.hmp(
        "info rdma")
