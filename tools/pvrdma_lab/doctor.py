# SPDX-License-Identifier: GPL-2.0-or-later
"""What a lab needs of the host, and how to get what is missing."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path

from . import boot_files, cache, debian
from .host import CACHE, GUEST_PACKAGES, QEMU, LabError, require, run


@functools.cache
def qemu() -> str:
    if not QEMU.exists():
        raise LabError(f"there is no {QEMU}: run make, or name our QEMU in "
                       "PVRDMA_QEMU")
    if '"pvrdma"' not in run([QEMU, "-device", "help"]):
        raise LabError(f"{QEMU} lacks the device: run make")
    return run([QEMU, "--version"]).splitlines()[0]


def _packages() -> str:
    require(GUEST_PACKAGES)
    return "installed"


def _guest_kernel() -> str:
    if boot_files.root_of(boot_files.USUAL_KERNEL).exists():
        return f"in {CACHE}"
    boot_files.check_place(boot_files.USUAL_KERNEL)
    debian.check_mirror()
    return "the first run downloads and builds it, in about two minutes"


def _cache() -> str:
    # Boot files can be judged even if they have no checksums yet.
    kernels = [boot_files.entry(kernel) for kernel in boot_files.KERNELS]
    entries = {entry.path: entry for entry in cache.sealed() + kernels
               if entry.path.exists()}
    for entry in entries.values():
        if damage := entry.damage():
            raise LabError(f"{damage}: the next run that needs {entry.path} "
                           "makes it again, and you may remove it")
    return "undamaged"


def _kvm() -> str:
    if os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "used if a guest boots on it"
    return "not needed; joining the group kvm may make guests faster"


def _adapters() -> str:
    names = [path.name for path in Path("/sys/class/infiniband").glob("*")]
    return " ".join(names) or "none; only --backend ibverbs needs one"


def report() -> int:
    checks: dict[str, Callable[[], str]] = {
        "QEMU": qemu, "packages": _packages, "guest kernel": _guest_kernel,
        "cache": _cache, "KVM": _kvm, "RDMA adapters": _adapters}
    status = 0
    for name, check in checks.items():
        try:
            print(f"ok       {name}: {check()}")
        except (LabError, OSError) as error:
            print(f"MISSING  {name}: {error}")
            status = 1
    return status
