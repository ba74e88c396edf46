# SPDX-License-Identifier: GPL-2.0-or-later
"""Installing and patching as others would. A long test builds QEMU anew."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from pvrdma_lab.host import BUILD, CHECKOUT, QEMU, VERSION, LabError, run
from rig import build, downloads, package
from rig.suites import qtest_environment
from support import hide_libraries

QUICK = ["--enable-werror", "--extra-cflags=-O0"]


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


def as_a_user(home, *command):
    drop = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    return run([*drop * (os.geteuid() == 0), "env", "-i", f"HOME={home}",
                "PATH=/usr/bin:/bin", *command], cwd=home)


def assert_runs_ordinary_vms(qemu, scratch):
    formats = {"qcow2": ["-o", "compression_type=zstd"], "vmdk": [], "vdi": [],
               "vpc": [], "vhdx": []}
    drives = []
    for name, flags in formats.items():
        run(["qemu-img", "create", "-f", name, *flags, scratch / name, "1M"])
        drives += ["-drive", f"file={scratch / name},if=virtio"]
    said = subprocess.check_output(
        [qemu, "-M", "q35", "-sandbox", "on", *drives,
         "-nic", "user,restrict=on,model=virtio", "-k", "de",
         "-vnc", f"unix:{scratch}/vnc,password=on", "-usb",
         "-device", "usb-tablet", "-monitor", "stdio"],
        input="info block\ninfo roms\ninfo vnc\nquit\n", text=True)
    assert "kvmvapic" in said and "Auth: vnc" in said
    for name in formats:
        assert f"({name})" in said


def test_ordinary_vm(scratch):
    assert_runs_ordinary_vms(QEMU, scratch)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can play two users")
def test_sudo_leaves_the_build_folder_to_its_owner(scratch):
    shutil.copy(CHECKOUT / "Makefile", scratch)
    shutil.copytree(CHECKOUT / "tools", scratch / "tools")
    shutil.chown(scratch, "nobody")
    (scratch / "build").mkdir(0o755)
    (scratch / "build/object").touch()
    with pytest.raises(LabError, match=r"^\[Errno 13\] Permission denied"):
        as_a_user(scratch, "make", "clean")

    run(["make", "help"], cwd=scratch, env={"SUDO_UID": "65534"})
    assert (scratch / "build/object").owner() == "nobody"
    as_a_user(scratch, "make", "clean")
    assert not (scratch / "build").exists()


@pytest.mark.long
def test_from_a_clone_that_is_then_gone(scratch):
    clone = scratch / "clone"
    run(["git", "clone", CHECKOUT.as_uri(), clone])
    assert "verified" in run(["make", "demo"], cwd=clone)
    run(["make", "install", "deb", f"DESTDIR={scratch}/staged",
         "PREFIX=/opt/rdma"], cwd=clone)
    deb, = clone.glob("build/*.deb")
    assert run(["dpkg-deb", "-f", deb, "Version"]) == f"1:{VERSION}\n"
    run(["dpkg-deb", "-x", deb, scratch / "unpacked"])
    run(["apt-get", "install", "--simulate", deb])
    shutil.rmtree(clone)

    for prefix in scratch / "staged/opt/rdma", scratch / "unpacked/usr":
        assert "verified" in as_a_user(scratch, prefix / "bin/pvrdma-lab",
                                       "demo")
        assert sorted(os.listdir(prefix / "bin")) == ["pvrdma-lab",
                                                      "qemu-pvrdma"]
        assert (prefix / "lib/pvrdma/guest/libpvrdma-guest.so").exists()
        assert not (prefix / "share/qemu").exists()
        manual = prefix / "share/doc/pvrdma"
        assert "start/index.html" in (manual / "index.html").read_text()
        assert "local-dir" in (manual / "reference/options.html").read_text()
    assert_runs_ordinary_vms(prefix / "bin/qemu-pvrdma", scratch)


def patched_and_built(scratch, suite, flags=()):
    package.patches()
    tree = scratch / "qemu"
    downloads.unpack_source("qemu", suite, tree)
    series = BUILD / "patches" / build.check_version(tree)
    for patch in sorted(series.iterdir()):
        run(["git", "apply", "--check", patch], cwd=tree)
        run(["patch", "-p1", "--fuzz=0", "-i", patch], cwd=tree)
    objects = build.configure(tree, [*QUICK, *flags], scratch)
    objects.ninja(build.QEMU.name, "pvrdma/tests/qtest/pvrdma-test", show=False)
    return objects


@pytest.mark.long
def test_qemu_11_1(scratch):
    suite = "trixie-backports"
    series = build.check_version(build.source_tree(suite))
    if series != build.SERIES[suite]:
        pytest.skip(f"Debian's {suite} has moved on to QEMU {series}, and so "
                    f"{build.SERIES[suite]} cannot be had")
    objects = patched_and_built(scratch, suite)
    qemu = scratch / "qemu-system-x86_64"
    qemu.hardlink_to(objects.folder / qemu.name)
    run([objects.folder / "pvrdma/tests/qtest/pvrdma-test"],
        env=qtest_environment(qemu))
    assert "verified" in run([CHECKOUT / "tools/pvrdma-lab", "demo"],
                             env={"PVRDMA_QEMU": str(qemu)})


@pytest.mark.long
def test_without_libibverbs_and_without_the_device(scratch, monkeypatch):
    monkeypatch.setenv("PKG_CONFIG_LIBDIR",
                       hide_libraries(scratch / "pkgconfig", "libibverbs"))
    objects = patched_and_built(scratch, "trixie")
    qemu = objects.folder / build.QEMU.name

    def monitor(*words):
        return subprocess.run(
            [qemu, "-L", "/usr/share/seabios", "-L", "/usr/share/qemu",
             "-nodefaults", "-display", "none", "-S", "-monitor", "stdio",
             "-device", "vmxnet3,addr=10.0,multifunction=on,romfile=", *words],
            input="info rdma\nquit\n", text=True, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT).stdout

    assert "ibverbs" not in run(["ldd", qemu])
    assert "backend roce" in monitor("-device", "pvrdma,addr=10.1")
    assert "built without libibverbs" in monitor("-device",
                                                 "pvrdma,addr=10.1,ibdev=x")

    with open(objects.tree / "configs/devices/x86_64-softmmu/default.mak",
              "a") as config:
        config.write("CONFIG_VMW_PVRDMA=n\n")
    objects.ninja(qemu.name, show=False)
    assert "not a valid device model" in monitor("-device", "pvrdma")
    assert "There is no RDMA device" in monitor()
