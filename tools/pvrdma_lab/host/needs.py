# SPDX-License-Identifier: GPL-2.0-or-later
"""What the lab needs of the host, and how to get it on each kind of Linux."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from . import (BUNDLED, GUEST_PACKAGES, HOST_RELEASE, PATH, LabError, debian,
               require)
from .architecture import HOST_IS_KNOWN

# With these programs, a host that is not Debian can make boot files.
PROGRAMS = ("apt-cache", "apt-get", "bash", "cpio", "depmod", "dpkg-deb",
            "make", "modprobe", "rdma", "setpriv", "tar", "xz", "zstd")
DEMO_PROGRAMS = ("ibv_devinfo", "rping")
LIBRARY_FOLDERS = ("usr/lib", "usr/lib64", "usr/lib/*-linux-gnu",
                   "usr/local/lib", "usr/local/lib64")
RDMA_CORE_ADVICE = """\
guests use the host's rdma-core, which has no provider vmw_pvrdma. Install:
  Debian, Ubuntu:   ibverbs-providers ibverbs-utils rdmacm-utils
  Red Hat, Fedora:  libibverbs libibverbs-utils librdmacm-utils
  SUSE:             libibverbs libibverbs-utils librdmacm-utils
  Arch:             rdma-core"""


def missing_programs(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if not shutil.which(name, path=PATH)]


def check_for_boot_files() -> None:
    """Fail, and say what to do, if this host cannot make boot files."""
    if not HOST_IS_KNOWN:
        raise LabError("the lab runs on x86-64 and arm64 hosts only")
    if HOST_RELEASE:
        require(GUEST_PACKAGES)
        return
    missing = missing_programs(PROGRAMS)
    if not os.path.exists(debian.KEYRING):
        missing.append("debian-archive-keyring")
    if missing:
        instead = "the bundle's own kernel" if BUNDLED else "the bundle"
        raise LabError(
            "that kernel comes from Debian, for which this host lacks "
            f"{', '.join(missing)}: install those and set PVRDMA_MIRROR, or "
            f"use {instead}, which needs none of them")


def provider() -> Path | None:
    """Return the provider that guests with the host's root will use."""
    for folder in LIBRARY_FOLDERS:
        for path in Path("/").glob(f"{folder}/libibverbs/libvmw_pvrdma-*.so"):
            return path
    return None


def host_can_run_demo() -> bool:
    return bool(provider()) and not missing_programs(DEMO_PROGRAMS)
