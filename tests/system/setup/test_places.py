# SPDX-License-Identifier: GPL-2.0-or-later
"""In an awkward checkout or cache, the tools work or say why not."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from pvrdma_lab import Node
from pvrdma_lab.boot import boot_files, standalone
from pvrdma_lab.host import CHECKOUT, LabError, run, which
from pvrdma_lab.machine import workspace

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")


def test_standalone_guest_with_a_program_under_tmp(boot):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        program = shutil.copy(which("echo"), folder)
        contents = standalone.Standalone((program,))
        packed = standalone.pack(boot_files.get(), contents)
        try:
            node, = boot([Node(standalone=contents, memory_mib=384)])
        finally:
            # Its name depends on the folder's, so no later run could use it.
            packed.unlink()
    assert node.run(f"{program} here") == "here\n"


def test_a_panic_during_boot_is_reported_at_once(boot):
    started = time.monotonic()
    with pytest.raises(LabError, match="Kernel panic") as failure:
        boot([Node(memory_mib=256, append="rdinit=/nothing")])
    assert "no boot within" not in str(failure.value)
    assert time.monotonic() - started < 60


@pytest.mark.parametrize("top", [
    "/dev/shm", pytest.param("/run", marks=[as_root, pytest.mark.long])])
def test_a_guest_sees_the_cache_under_its_own_mounts(boot, monkeypatch, top):
    with tempfile.TemporaryDirectory(dir=top) as name:
        cache = Path(name) / "it's a cache"
        cache.mkdir()
        (cache / "file").write_text("from the host\n")
        (cache.parent / "other").touch()
        monkeypatch.setattr(workspace, "CACHE", cache)
        node, = boot([Node()])
        assert node.run(f"cd {name}/it*; ls ..; cat file; echo >file") == (
            "it's a cache\nfrom the host\n")
        assert (cache / "file").read_text() == "from the host\n"


def refusal(tmp_path, target, checkout="checkout", cache="cache", mount=()):
    """Return make's complaint. Its PATH is empty, so it can install nothing."""
    checkout, cache = tmp_path / checkout, tmp_path / cache
    shutil.copytree(CHECKOUT / "tools", checkout / "tools")
    shutil.copy(CHECKOUT / "Makefile", checkout)
    (checkout / "build").mkdir()
    cache.mkdir()
    (tmp_path / "link").symlink_to(checkout)
    (tmp_path / "bin").mkdir()
    command = [which("env"), f"PATH={tmp_path}/bin", f"XDG_CACHE_HOME={cache}",
               which("make"), "-C", tmp_path / "link", target]
    if mount:
        folder, options = mount
        command = ["unshare", "--mount", "sh", "-ec",
                   'mount -t tmpfs -o "$0" small "$1"; shift; exec "$@"',
                   options, tmp_path / folder, *command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "==>" not in done.stderr
    assert not [path for path in cache.rglob("*") if path.is_file()
                and path.suffix not in (".lock", ".conf")]
    return done.stderr


@pytest.mark.parametrize("target, checkout, cache, reason", [
    ("demo", "a b", "cache", "' ' in that path: move the checkout"),
    ("all", "a:b", "cache", "':' in that path: move the checkout"),
    ("check", "a(1)", "cache", "'(' in that path: move the checkout"),
    ("demo", "checkout", "a b", "' ' in that path: set XDG_CACHE_HOME"),
    ("check", "checkout", "a%b", "'%' in that path: set XDG_CACHE_HOME"),
    ("all", "checkout", "a:b", "':' in that path: set XDG_CACHE_HOME"),
])
def test_make_refuses_a_bad_name(tmp_path, target, checkout, cache, reason):
    assert reason in refusal(tmp_path, target, checkout, cache)


@as_root
@pytest.mark.parametrize("folder, options, reason", [
    ("checkout/build", "noexec", "noexec, so a build cannot run"),
    ("checkout/build", "size=10m", "make room, or move the checkout"),
    ("cache", "noexec", "noexec, so a build cannot run"),
    ("cache", "size=10m", "make room, or set XDG_CACHE_HOME"),
    ("cache", "ro", "is no folder that you may write to"),
])
def test_make_refuses_a_bad_disk(tmp_path, folder, options, reason):
    try:
        run(["unshare", "--mount", "true"])
    except LabError:
        pytest.skip("this container may not mount")
    assert reason in refusal(tmp_path, "demo", mount=(folder, options))


def test_a_harmless_place_is_not_refused(tmp_path):
    """The first thing that set-up does is to look for a mirror."""
    assert "apt-get is not installed" in refusal(
        tmp_path, "check", "é+a@b~1.0", "é+c@d~1.0")
