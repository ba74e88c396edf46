# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest kit: Debian's kernel, its modules, vmw_pvrdma and an initramfs."""

import functools
import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import debian
from .host import CACHE, install, locked, run, say, staged

DRIVER = "drivers/infiniband/hw/vmw_pvrdma"
SCRIPTS = Path(__file__).parent / "initramfs"
BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p",
                "overlay")


@dataclass(frozen=True)
class Kit:
    root: Path
    initramfs: Path

    @property
    def kernel(self) -> Path:
        return next(self.root.glob("boot/vmlinuz-*"))


def _build_driver(release: str, modules: Path) -> None:
    """Debian leaves vmw_pvrdma out, so build it from Debian's source."""
    series = ".".join(release.split(".")[:2])
    common = f"linux-headers-{release.removesuffix('-amd64')}-common"
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        scratch = Path(name)
        debian.unpack([f"linux-headers-{release}", common,
                       f"linux-kbuild-{series}", f"linux-source-{series}"],
                      scratch)
        say("Building the guest's vmw_pvrdma driver")
        src = scratch / "usr/src"
        source = f"linux-source-{series}"
        run(["tar", "-xf", f"{source}.tar.xz", f"{source}/{DRIVER}"], cwd=src)
        run(["make", "-j2", "-C", src / common,
             f"O={src}/linux-headers-{release}", f"M={src / source / DRIVER}",
             "CONFIG_INFINIBAND_VMWARE_PVRDMA=m", "modules"])
        shutil.copy(src / source / DRIVER / "vmw_pvrdma.ko", modules)


def _unpack_root(root: Path) -> None:
    image = debian.field("linux-image-amd64", "Depends").split()[0]
    release = image.removeprefix("linux-image-")
    debian.unpack([image, "busybox-static"], root)
    _build_driver(release, root / "lib/modules" / release / "kernel")
    run(["depmod", "-b", root, release])


def _pack_initramfs(root: Path, archive: Path) -> None:
    tree = archive.parent / "tree"
    shutil.copytree(SCRIPTS, tree)
    shutil.copy(root / "bin/busybox", tree)
    release = next(root.glob("lib/modules/*")).name
    plan = run(["modprobe", "-C", "/dev/null", "-d", root, "-S", release,
                "--show-depends", "-a", *BOOT_MODULES])
    modules = dict.fromkeys(line.split()[1] for line in plan.splitlines()
                            if line.startswith("insmod"))
    for order, module in enumerate(modules):
        shutil.copy(module, tree / f"{order:02}-{Path(module).name}")
    run(["sh", "-c", 'find . | cpio -o -H newc -R 0:0 -O "$0"', archive],
        cwd=tree)


@functools.cache
def get() -> Kit:
    install("guest")
    scripts = b"".join(path.read_bytes() for path in sorted(SCRIPTS.iterdir()))
    digest = hashlib.sha256(scripts + repr(BOOT_MODULES).encode()).hexdigest()
    kit = Kit(CACHE / "kit", CACHE / f"initramfs-{digest[:8]}")
    with locked("kit"):
        if not kit.root.exists():
            kit.initramfs.unlink(missing_ok=True)
            with staged(kit.root) as root:
                _unpack_root(root)
        if not kit.initramfs.exists():
            with staged(kit.initramfs) as archive:
                _pack_initramfs(kit.root, archive)
    return kit
