# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's boot files: Debian's kernel, its modules, and an initramfs.

The modules include vmw_pvrdma, which Debian leaves out and the lab builds.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cache, debian, modules, places, ramdisk
from .host import (CACHE, GUEST_PACKAGES, LabError, libraries_of, locked,
                   require, run, which)

KERNELS = {"6.1": "linux-image-amd64",
           "6.12": "linux-image-amd64/bookworm-backports"}
USUAL_KERNEL = os.environ.get("PVRDMA_KERNEL") or "6.1"
BASIC_PROGRAMS = ("sh", "ip", "modprobe", "rdma")
BASIC_MODULES = ("vmxnet3", "vmw_pvrdma", "rdma_ucm", "virtio_net",
                 "crc32_generic", "rdma_rxe")
PROVIDERS = ("vmw_pvrdma", "rxe")
# Making one kernel's boot files takes this much of the disk at its peak.
MEGABYTES = 800
# The cache's folders of boot files, and their lock, are named after this.
CACHE_NAME = "kit"


@dataclass(frozen=True)
class BootFiles:
    # A guest has this folder as /rig/kit. Its lib/modules becomes the guest's.
    root: Path
    release: str
    kernel: Path
    initramfs: Path
    # A kernel of the user's own has its modules in this folder.
    modules: Path | None = None
    # gdb finds the kernel's symbols in this file.
    symbols: Path | None = None


@dataclass(frozen=True)
class Standalone:
    """The extra contents of a guest that sees none of the host's files.

    Every such guest also has BASIC_PROGRAMS and BASIC_MODULES.
    """
    programs: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()


def digest(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:8]


def merged_usr(root: Path) -> None:
    """Make bin, sbin and lib links into usr, as they are in Debian."""
    for folder in ("bin", "sbin", "lib"):
        (root / "usr" / folder).mkdir(parents=True)
        (root / folder).symlink_to(f"usr/{folder}")


def _release(root: Path) -> str:
    return next(root.glob("lib/modules/*")).name


def _install_modules(root: Path, sources: Sequence[modules.Source]) -> None:
    updates = root / "lib/modules" / _release(root) / "updates"
    updates.mkdir(exist_ok=True)
    for module in modules.build(_release(root), sources):
        shutil.copy(module, updates)
    run(["depmod", "-b", root, _release(root)])


def add_modules(root: Path, sources: Sequence[modules.Source]) -> None:
    """Build more modules into the boot files, unless they are there."""
    done = root / f"has-modules-{digest(sources)}"
    with locked(CACHE_NAME):
        if not done.exists():
            _install_modules(root, sources)
            done.touch()
            cache.Entry(root).seal()


def _payload(root: Path) -> bytes:
    """Return the compressed kernel. Its last four bytes give its full size."""
    image = (root / f"boot/vmlinuz-{_release(root)}").read_bytes()
    # The x86 boot protocol calls these three fields setup_sects,
    # payload_offset and payload_length.
    sectors, = struct.unpack_from("B", image, 0x1f1)
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (sectors + 1) * 512 + offset
    return image[start:start + length]


def _decompress_kernel(root: Path) -> None:
    """Decompress the kernel here, since an emulated guest does it slowly."""
    payload = root / "payload"
    payload.write_bytes(_payload(root)[:-4])
    # zstd also reads xz.
    run(["zstd", "-d", "--rm", payload, "-o", root / "vmlinux"])


def check_place(kernel: str) -> None:
    """Fail before any download if the boot files could not be made."""
    places.check_for_modules()
    places.check_room({root_of(kernel): MEGABYTES})


def _unpack_root(kernel: str, root: Path) -> None:
    check_place(kernel)
    image = debian.field(KERNELS[kernel], "Depends").split()[0]
    merged_usr(root)
    debian.unpack([image, "busybox-static"], root)
    _decompress_kernel(root)
    _install_modules(root, [modules.DRIVER])


def _looks_whole(root: Path) -> bool:
    """Check that the kernel has its full size and that no module is gone."""
    try:
        release = _release(root)
        folder = root / "lib/modules" / release
        names = re.findall(r"^(\S+):", (folder / "modules.dep").read_text(),
                           re.M)
        files = [root / "bin/busybox", folder / "modules.dep.bin",
                 folder / "updates/vmw_pvrdma.ko",
                 *(folder / name for name in names)]
        size = int.from_bytes(_payload(root)[-4:], "little")
        return ((root / "vmlinux").stat().st_size == size
                and all(path.stat().st_size for path in files))
    except (OSError, StopIteration, ValueError, struct.error):
        return False


def root_of(kernel: str) -> Path:
    if kernel not in KERNELS:
        raise LabError(f"the guest's kernel can be {' or '.join(KERNELS)}")
    return CACHE / f"{CACHE_NAME}-{kernel}"


def entry(kernel: str) -> cache.Entry:
    return cache.Entry(root_of(kernel), _looks_whole)


@functools.cache
def get(kernel: str = USUAL_KERNEL) -> BootFiles:
    """Return a kernel's boot files, making them if the cache lacks them."""
    require(GUEST_PACKAGES)
    root = root_of(kernel)
    initramfs = root / f"initramfs-{digest(ramdisk.recipe())}"
    with locked(CACHE_NAME):
        entry(kernel).ensure(lambda folder: _unpack_root(kernel, folder))
        release = _release(root)
        cache.Entry(initramfs).ensure(lambda archive: ramdisk.pack(
            root, release, root / "bin/busybox", archive))
    return BootFiles(root, release, root / "vmlinux", initramfs)


@functools.cache
def busybox() -> Path:
    """Return busybox, for a kernel that needs nothing else of Debian's."""
    require(GUEST_PACKAGES)
    root = CACHE / "busybox"
    with locked(root.name):
        cache.Entry(root).ensure(
            lambda folder: debian.unpack(["busybox-static"], folder))
    return root / "bin/busybox"


def files_for(programs: Sequence[str]) -> set[Path]:
    """Return the host's files that the programs need in order to use RDMA."""
    libraries = Path("/usr/lib/x86_64-linux-gnu")
    files = {which(name) for name in programs}
    for name in PROVIDERS:
        files.update(libraries.glob(f"libibverbs/lib{name}-rdmav*.so"))
    files |= libraries_of(files)
    # ldd misses libgcc, which glibc opens when a thread is cancelled.
    files.add(libraries / "libgcc_s.so.1")
    for name in PROVIDERS:
        files.add(Path(f"/etc/libibverbs.d/{name}.driver"))
    return files


@functools.cache
def pack(boot: BootFiles, wanted: Standalone) -> Path:
    """Return an initramfs that holds a standalone guest's whole root."""
    files = {path: path.relative_to("/")
             for path in files_for(BASIC_PROGRAMS + wanted.programs)}
    names = BASIC_MODULES + wanted.modules
    for path in (*ramdisk.load_order(boot.root, boot.release, names),
                 *boot.root.glob("lib/modules/*/modules.*")):
        files[path] = path.relative_to(boot.root)
    stamps = sorted((str(path), int(path.stat().st_mtime)) for path in files)
    target = Path(f"{boot.initramfs}-{digest(stamps)}")

    def write(archive: Path) -> None:
        root = archive.parent / "tree/standalone"
        merged_usr(root)
        for path, place in files.items():
            (root / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / place)
        shutil.copy(boot.initramfs, archive)
        ramdisk.append_cpio(root.parent, archive)

    with locked(CACHE_NAME):
        cache.Entry(target).ensure(write)
    return target
