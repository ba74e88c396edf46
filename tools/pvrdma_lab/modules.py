# SPDX-License-Identifier: GPL-2.0-or-later
"""Kernel modules that Debian leaves out, built unmodified from its source."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cache, debian, places
from .host import CACHE, LabError, locked, run, say


@dataclass(frozen=True)
class Source:
    folders: tuple[str, ...]    # the first is built, and includes the others
    options: tuple[str, ...]
    needs: tuple[str, ...] = ()     # folders that are built before it


DRIVER = Source(("drivers/infiniband/hw/vmw_pvrdma",),
                ("INFINIBAND_VMWARE_PVRDMA=m",))
RTRS = (
    Source(("drivers/infiniband/ulp/rtrs",),
           ("INFINIBAND_RTRS=m", "INFINIBAND_RTRS_CLIENT=m",
            "INFINIBAND_RTRS_SERVER=m")),
    Source(("drivers/block/rnbd",),
           ("BLK_DEV_RNBD_CLIENT=m", "BLK_DEV_RNBD_SERVER=m"),
           needs=("drivers/infiniband/ulp/rtrs",)),
)
SMB_DIRECT = Source(("fs/smb", "fs/internal.h", "fs/nls"),
                    ("CIFS_SMB_DIRECT=y", "SMB_SERVER_SMBDIRECT=y"))
SOFT_IWARP = Source(("drivers/infiniband/sw/siw",), ("RDMA_SIW=m",))


def _unpack_tree(release: str, series: str, root: Path) -> None:
    headers = f"linux-headers-{release}"
    if not debian.versions(headers):
        raise LabError(f"Debian 12 offers no {headers}: name a kernel as "
                       "uname -r does, or update that kernel")
    helpers = re.findall(r"linux-(?:headers|kbuild)-[^\s,]+",
                         debian.field(headers, "Depends"))
    source = f"linux-source-{series}"
    # For an older kernel, only a later patch release may be left.
    version = debian.field(headers, "Version")
    exact = f"={version}" if version in debian.versions(source) else ""
    debian.unpack([headers, *helpers, source + exact], root)
    src = root / "usr/src"
    asn1 = f"{source}/scripts/asn1_compiler.c"
    run(["tar", "-xf", f"{source}.tar.xz", asn1,
         *(f"{source}/{folder}"
           for module in (DRIVER, *RTRS, SMB_DIRECT, SOFT_IWARP)
           for folder in module.folders)], cwd=src)
    (src / f"{source}.tar.xz").unlink()
    # The SMB modules need this tool, which Debian does not package.
    common = next(src.glob("linux-headers-*-common"))
    run(["gcc", "-idirafter", common / "include", asn1,
         "-o", f"{headers}/scripts/asn1_compiler"], cwd=src)


def build(release: str, sources: Sequence[Source]) -> list[Path]:
    """Return the modules that the sources give, for one of Debian's kernels."""
    series = ".".join(release.split(".")[:2])
    root = CACHE / f"linux-{release}"
    entry = cache.Entry(root)
    src = root / "usr/src"
    tree = src / f"linux-source-{series}"
    built: list[Path] = []
    places.check_for_modules()
    with locked(root.name):
        entry.ensure(lambda folder: _unpack_tree(release, series, folder))
        for source in sources:
            say(f"Building {source.folders[0]} for Linux {release}")
            folder = tree / source.folders[0]
            needs = [tree / name for name in source.needs]
            defines = [f"-DCONFIG_{option.removesuffix('=y')}"
                       for option in source.options if option.endswith("=y")]
            run(["make", f"-j{os.cpu_count()}",
                 "-C", next(src.glob("linux-headers-*-common")),
                 f"O={src}/linux-headers-{release}", f"M={folder}",
                 *(f"CONFIG_{option}" for option in source.options),
                 " ".join(["KCFLAGS=-g0", *defines,
                           *(f"-I{other}" for other in needs)]),
                 "KBUILD_EXTRA_SYMBOLS=" + " ".join(
                     str(other / "Module.symvers") for other in needs),
                 "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"],
                env={"MAKEFLAGS": ""})
            built += folder.rglob("*.ko")
        # make would take a damaged module for one that is up to date.
        entry.seal()
    return built
