# SPDX-License-Identifier: GPL-2.0-or-later
"""pvrdma-lab doctor: what is missing or damaged, and what to do about it."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..boot import boot_files
from ..host import BUNDLED, CACHE, CHECKOUT, LabError, cache, debian, needs
from ..machine.qemu import checked_version
from . import adapter


def _packages() -> str:
    needs.check_for_boot_files()
    return "installed"


def _bundle() -> str:
    if damage := cache.Entry(CHECKOUT).damage():
        raise LabError(f"{damage}: fetch the archive and unpack it again")
    return "undamaged"


def _rdma_core() -> str:
    if provider := needs.provider():
        return str(provider)
    raise LabError(needs.RDMA_CORE_ADVICE)


def _guest_kernel() -> str:
    kernel = boot_files.USUAL_KERNEL
    if boot_files.is_bundled(kernel):
        return "in the bundle"
    if boot_files.root_of(kernel).exists():
        return f"in {CACHE}"
    boot_files.check_place(kernel)
    debian.Suite(boot_files.KERNELS[kernel]).check()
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
    names = " ".join(adapter.names())
    return names or "none; only --backend ibverbs needs one"


def report(ibdev: str | None = None) -> int:
    checks: dict[str, Callable[[], str]] = {"QEMU": checked_version}
    checks.update({"bundle": _bundle} if BUNDLED else {"packages": _packages})
    checks.update({"rdma-core": _rdma_core, "guest kernel": _guest_kernel,
                   "cache": _cache, "KVM": _kvm, "RDMA adapters": _adapters})
    if ibdev is not None:
        checks.update({f"{ibdev}, {name}": check for name, check
                       in adapter.Adapter(ibdev).checks().items()})
    status = 0
    for name, check in checks.items():
        try:
            print(f"ok       {name}: {check()}")
        except (LabError, OSError) as error:
            print(f"MISSING  {name}: {error}")
            status = 1
    return status
