# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's boot files: Debian's kernel, its modules, and an initramfs.

The modules include vmw_pvrdma, which Debian leaves out and the lab builds.
"""

import functools
import hashlib
import os
import re
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cache, debian, modules, places
from .host import CACHE, GUEST_PACKAGES, LabError, locked, require, run, which

KERNELS = {"6.1": "linux-image-amd64",
           "6.12": "linux-image-amd64/bookworm-backports"}
USUAL_KERNEL = os.environ.get("PVRDMA_KERNEL") or "6.1"
SCRIPTS = Path(__file__).parent / "initramfs"
BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p",
                "overlay")
BASIC_PROGRAMS = ("sh", "flock", "ip", "modprobe", "rdma")
BASIC_MODULES = ("vmxnet3", "vmw_pvrdma", "rdma_ucm", "virtio_net",
                 "crc32_generic", "rdma_rxe")
PROVIDERS = ("vmw_pvrdma", "rxe")
# Making one kernel's boot files takes this much of the disk at its peak.
MEGABYTES = 800
# The cache's folders of boot files, and their lock, are named after this.
CACHE_NAME = "kit"


@dataclass(frozen=True)
class BootFiles:
    """`root` is the folder in the cache that has the kernel and modules."""
    root: Path
    initramfs: Path

    @property
    def kernel(self) -> Path:
        return self.root / "vmlinux"

    @property
    def release(self) -> str:
        return _release(self.root)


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


def _load_order(root: Path, names: Sequence[str]) -> list[Path]:
    """Return the modules' files, each after those that it depends on."""
    plan = run(["modprobe", "-C", "/dev/null", "-d", root,
                "-S", _release(root), "--show-depends", "-a", *names])
    files = re.findall(r"^insmod (.*\.ko\S*)", plan, re.M)
    without_repeats = dict.fromkeys(files)
    return [Path(name) for name in without_repeats]


def _append_cpio(tree: Path, archive: Path) -> None:
    run(["sh", "-c", 'find . | cpio -o -H newc -R 0:0 >>"$0"', archive],
        cwd=tree)


def _pack_initramfs(root: Path, archive: Path) -> None:
    tree = archive.parent / "tree"
    shutil.copytree(SCRIPTS, tree)
    shutil.copy(root / "bin/busybox", tree)
    for order, module in enumerate(_load_order(root, BOOT_MODULES)):
        shutil.copy(module, tree / f"{order:02}-{module.name}")
    _append_cpio(tree, archive)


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
    scripts = b"".join(path.read_bytes() for path in sorted(SCRIPTS.iterdir()))
    root = root_of(kernel)
    initramfs = root / f"initramfs-{digest(scripts, BOOT_MODULES)}"
    with locked(CACHE_NAME):
        entry(kernel).ensure(lambda folder: _unpack_root(kernel, folder))
        cache.Entry(initramfs).ensure(
            lambda archive: _pack_initramfs(root, archive))
    return BootFiles(root, initramfs)


def _files_for(programs: Sequence[str]) -> set[Path]:
    """Return the host's files that the programs need in order to use RDMA."""
    libraries = Path("/usr/lib/x86_64-linux-gnu")
    files = {which(name) for name in programs}
    for name in PROVIDERS:
        files.update(libraries.glob(f"libibverbs/lib{name}-rdmav*.so"))
    linked = re.findall(r"(/\S+) \(0x", run(["ldd", *files]))
    files.update(Path(name) for name in linked)
    # ldd misses libgcc, which glibc opens when a thread is cancelled.
    files.add(libraries / "libgcc_s.so.1")
    for name in PROVIDERS:
        files.add(Path(f"/etc/libibverbs.d/{name}.driver"))
    return files


@functools.cache
def pack(boot: BootFiles, wanted: Standalone) -> Path:
    """Return an initramfs that holds a standalone guest's whole root."""
    files = {path: path.relative_to("/")
             for path in _files_for(BASIC_PROGRAMS + wanted.programs)}
    for path in (*_load_order(boot.root, BASIC_MODULES + wanted.modules),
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
        _append_cpio(root.parent, archive)

    with locked(CACHE_NAME):
        cache.Entry(target).ensure(write)
    return target
