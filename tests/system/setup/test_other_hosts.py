# SPDX-License-Identifier: GPL-2.0-or-later
"""Building on a Linux that is not Debian, and in a QEMU that is untested."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from pvrdma_lab.host import CHECKOUT, LabError, cache, debian, run, which
from rig import build, downloads
from support import hide_libraries

# Another Linux has none of these.
DEBIANS_OWN = ("apt", "dpkg")


@pytest.fixture
def make(tmp_path):
    """Runs make in a copy of the checkout, on a host that plays Fedora."""
    checkout = tmp_path / "checkout"
    shutil.copytree(CHECKOUT, checkout, symlinks=True, ignore=lambda folder, _:
                    ["build", ".git"] if Path(folder) == CHECKOUT else [])
    host = checkout / "tools/pvrdma_lab/host/__init__.py"
    host.write_text(host.read_text().replace(
        "/etc/os-release", f"{tmp_path}/os-release"))
    (tmp_path / "os-release").write_text("ID=fedora\n")
    (tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith(DEBIANS_OWN):
            (tmp_path / "bin" / program.name).symlink_to(program)

    def run_make(*words, **variables):
        return subprocess.run(
            [which("make"), *words], cwd=checkout, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            env={"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path),
                 **variables})
    run_make.checkout = checkout
    return run_make


def tree_of_version(folder, version):
    (folder / "qapi").mkdir(parents=True)
    (folder / "VERSION").write_text(f"{version}\n")
    return folder


@pytest.mark.parametrize("target, advice", [
    ("all", "run make QEMU_SRC=DIR"), ("check", "needs Debian 12 or 13"),
    ("bundle", "needs Debian 12 or 13")])
def test_a_host_that_cannot_be_served_is_told(make, target, advice):
    done = make(target)
    assert done.returncode and advice in done.stdout
    assert "==>" not in done.stdout and not (make.checkout / "build").exists()


def test_arch_counts_only_on_the_command_line(make, tmp_path):
    source = f"QEMU_SRC={tree_of_version(tmp_path / 'qemu', '10.0.0')}"
    assert "ARCH can be amd64 or arm64" in make(source, "ARCH=x86").stdout
    assert "ARCH can be" not in make(source, ARCH="x86").stdout


def test_the_lab_on_such_a_host_points_to_the_bundle(make, tmp_path):
    tree = tree_of_version(tmp_path / "qemu", "10.0.0")
    done = make("demo", f"QEMU_SRC={tree}")
    assert "lacks apt-cache, apt-get, dpkg-deb" in done.stdout
    assert "or use the bundle" in done.stdout


def test_missing_libraries_are_named(make, tmp_path):
    tree = tree_of_version(tmp_path / "qemu", "10.0.0")
    done = make(f"QEMU_SRC={tree}", PKG_CONFIG_LIBDIR=hide_libraries(
        tmp_path / "pkgconfig", "libisal", "glib-2.0"))
    assert "\n  the library glib-2.0\n  the library libisal\n" in done.stdout
    assert sorted(os.listdir(tree)) == ["VERSION", "qapi"]


def test_an_untested_qemu_gets_a_warning(tmp_path, capsys):
    assert build.check_version(tree_of_version(tmp_path / "a", "12.3.50")
                               ) == "12.3"
    assert "but not in 12.3.50. Trying it" in capsys.readouterr().err
    with pytest.raises(LabError, match="needs 10.0 or later"):
        build.check_version(tree_of_version(tmp_path / "b", "9.2.4"))


def test_no_backports_are_read_for_the_build(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(cache, "CACHE", tmp_path)
    monkeypatch.setattr(debian.Suite, "unpack", lambda suite, names, folder: (
        asked.append(suite.name), folder.mkdir(exist_ok=True)))
    build._python_path(build.source_tree(build.USUAL_SUITE))
    assert asked == ["trixie"]


@pytest.mark.long
def test_a_whole_build_without_apt(make, tmp_path):
    """Debian's tree lacks Meson, which such a host would have installed."""
    tree = tmp_path / "qemu"
    downloads.unpack_source("qemu", build.USUAL_SUITE, tree)
    done = make(f"QEMU_SRC={tree}", "CONFIGURE_FLAGS=--extra-cflags=-O0",
                PKG_CONFIG_LIBDIR=hide_libraries(tmp_path / "pkgconfig",
                                                 "slirp", "pixman-1"),
                **build._python_path(tree))
    assert not done.returncode, done.stdout[-3000:]
    assert "without what this host lacks: slirp, pixman-1" in done.stdout
    qemu = make.checkout / "build" / build.QEMU.name
    assert "verified" in run([CHECKOUT / "tools/pvrdma-lab", "demo"],
                             env={"PVRDMA_QEMU": str(qemu)})
