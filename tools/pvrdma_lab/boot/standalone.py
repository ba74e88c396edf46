# SPDX-License-Identifier: GPL-2.0-or-later
"""The root of a guest that sees none of the host's files, in its initramfs."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..host import cache, copy_file, debian, libraries_of, which
from ..host.architecture import HOST, Architecture
from . import boot_files, guest_root, ramdisk
from .boot_files import BootFiles

BASIC_PROGRAMS = ("sh", "ip", "modprobe", "rdma")
BASIC_MODULES = ("vmxnet3", "vmw_pvrdma", "rdma_ucm", "virtio_net",
                 "crc32_generic", "rdma_rxe")
PROVIDERS = ("vmw_pvrdma", "rxe")


@dataclass(frozen=True)
class Standalone:
    """What such a guest has, besides BASIC_PROGRAMS and BASIC_MODULES."""
    programs: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()


def _for_verbs(root: Path, arch: Architecture) -> tuple[list[Path], list[Path]]:
    """Return the libraries that are opened at run time, and the other files."""
    folder = root / "usr/lib" / arch.triplet
    # glibc opens libgcc when a thread is cancelled.
    libraries = [folder / "libgcc_s.so.1"]
    for name in PROVIDERS:
        libraries += folder.glob(f"libibverbs/lib{name}-rdmav*.so")
    return libraries, [root / f"etc/libibverbs.d/{name}.driver"
                       for name in PROVIDERS]


def host_files(programs: Sequence[str]) -> set[Path]:
    """Return the host's files that its programs need in order to use RDMA."""
    libraries, others = _for_verbs(Path("/"), HOST)
    files = {*map(which, programs), *libraries}
    return {*files, *libraries_of(files), *others}


def _foreign_files(arch: Architecture,
                   programs: Sequence[str]) -> dict[Path, Path]:
    """A program is one of Debian's, unless it is given by its path."""
    root = guest_root.get(arch)
    files = {}
    for name in programs:
        if "/" in name:
            files[Path(name).relative_to("/")] = Path(name)
        else:
            files[Path("usr/bin", name)] = guest_root.find(root, name)
    libraries, others = _for_verbs(root, arch)
    libraries += guest_root.libraries_of(arch, [*files.values(), *libraries])
    for path in (*libraries, *others, *root.glob("usr/lib/ld-linux*")):
        files[path.relative_to(root)] = path
    return files


@functools.cache
def pack(boot: BootFiles, wanted: Standalone) -> Path:
    """Return an initramfs that holds the guest's whole root."""
    programs = BASIC_PROGRAMS + wanted.programs
    # This maps each place in the guest to the file that goes there.
    if boot.arch == HOST:
        files = {path.relative_to("/"): path for path in host_files(programs)}
    else:
        files = _foreign_files(boot.arch, programs)
    names = BASIC_MODULES + wanted.modules
    for path in (*ramdisk.load_order(boot.root, boot.release, names),
                 *boot.root.glob("lib/modules/*/modules.*")):
        files[path.relative_to(boot.root)] = path
    stamps = sorted((str(path), int(path.stat().st_mtime))
                    for path in files.values())

    def write(archive: Path) -> None:
        root = archive.parent / "tree/standalone"
        debian.merged_usr(root)
        for place, path in files.items():
            copy_file(path, root / place)
        shutil.copy(boot.initramfs, archive)
        ramdisk.append_cpio(root.parent, archive)

    name = f"{boot.initramfs.name}-{boot_files.digest(stamps)}"
    return cache.get(name, write, within=boot.root)
