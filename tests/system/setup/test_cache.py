# SPDX-License-Identifier: GPL-2.0-or-later
"""A damaged cache is noticed and repaired. The tests damage only copies."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from pvrdma_lab.boot import boot_files
from pvrdma_lab.host import CACHE, CHECKOUT, cache, run


def make(root):
    (root / "folder").mkdir(parents=True)
    (root / "folder/file").write_text("right")
    (root / "folder/file").chmod(0o755)
    (root / "link").symlink_to("folder")


DAMAGE = {
    "changed": "printf wrong >entry/folder/file",
    "emptied": ": >entry/folder/file",
    "removed": "rm -r entry/folder",
    "not executable": "chmod -x entry/folder/file",
    "link lost": "rm entry/link",
    "sums emptied": ": >.entry.sums; printf wrong >entry/folder/file",
    "sums zeroed": "head -c 99 /dev/zero >.entry.sums",
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_made_again(tmp_path, how):
    entry = cache.Entry(tmp_path / "entry")
    entry.ensure(make)
    entry.ensure(lambda path: pytest.fail("a sound entry was made again"))
    run(["sh", "-ec", DAMAGE[how]], cwd=tmp_path)
    assert entry.damage()
    entry.ensure(make)
    assert not entry.damage()
    assert (entry.path / "link/file").read_text() == "right"
    assert os.access(entry.path / "link/file", os.X_OK)


@pytest.fixture
def copied():
    """Make a cache whose boot files are hard links to the real cache's."""
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder = Path(name) / "pvrdma"
        folder.mkdir()
        root = boot_files.get().root
        run(["cp", "-al", root, *CACHE.glob(f".{root.name}.sums"), folder])
        yield folder / root.name


def spoil(path, contents):
    # Writing in place would reach the real cache through the hard link.
    path.unlink()
    path.write_bytes(contents)


def lab(root, *words):
    return subprocess.run(
        [CHECKOUT / "tools/pvrdma-lab", *words], text=True, timeout=900,
        env={**os.environ, "XDG_CACHE_HOME": str(root.parents[1])},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def test_doctor_sees_one_wrong_byte(copied):
    driver, = copied.glob("lib/modules/*/updates/vmw_pvrdma.ko")
    spoil(driver, b"?" + driver.read_bytes()[1:])
    done = lab(copied, "doctor")
    assert done.returncode == 1
    assert "vmw_pvrdma.ko is missing or has changed" in done.stdout


def test_doctor_judges_boot_files_without_checksums(copied):
    (copied.parent / f".{copied.name}.sums").unlink(missing_ok=True)
    assert lab(copied, "doctor").returncode == 0
    spoil(copied / "vmlinux", b"\x7fELF")
    done = lab(copied, "doctor")
    assert done.returncode == 1 and "is incomplete" in done.stdout


@pytest.mark.long
def test_a_run_repairs_the_boot_files(copied):
    spoil(copied / "vmlinux", b"")
    shutil.rmtree(copied / "usr/lib/modules")
    done = lab(copied, "run", "-n1", "--", "ibv_devices")
    assert done.returncode == 0, done.stdout
    assert "Repairing the cache" in done.stdout and "vmw_pvrdma0" in done.stdout
    assert lab(copied, "doctor").returncode == 0


def test_damage_is_seen_after_a_check_has_been_remembered(tmp_path,
                                                          monkeypatch):
    """The damage keeps the file's size and the time of its last change."""
    monkeypatch.setattr(cache, "SETTLED_NS", 0)
    entry = cache.Entry(tmp_path / "entry")
    entry.ensure(make)
    entry.ensure(make)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_fingerprint",
                      lambda path: pytest.fail("a file was read again"))
        entry.ensure(make)
    run(["sh", "-ec", """
        sleep 0.05
        cp -p file ../../before; printf wrong >file; touch -r ../../before file
        """], cwd=entry.path / "folder")
    entry.ensure(make)
    assert (entry.path / "folder/file").read_text() == "right"
