# SPDX-License-Identifier: GPL-2.0-or-later
"""Kernel modules that Debian leaves out, built unmodified from its source."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cache, debian, places
from .host import CACHE, LabError, locked, run, say


@dataclass(frozen=True)
class Source:
    """A part of Linux's source that gives one or more modules."""
    # The first folder is built. It includes files from the others.
    folders: tuple[str, ...]
    # These Kconfig options are set, each without its CONFIG_ prefix.
    options: tuple[str, ...]
    # It uses the headers and symbols of these folders, which are built first.
    needs: tuple[str, ...] = ()


DRIVER = Source(("drivers/infiniband/hw/vmw_pvrdma",),
                ("INFINIBAND_VMWARE_PVRDMA=m",))
# Only the tests build the modules below. They are listed here because the
# source of all modules is unpacked at once, into one entry of the cache.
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


def _releases() -> list[str]:
    """Return the kernels of Debian 12 whose headers the mirror has."""
    names = debian.apt("apt-cache", "pkgnames", "linux-headers-")
    releases = re.findall(r"^linux-headers-(\d\S*-amd64)$", names, re.M)

    def numbers(release: str) -> tuple[list[int], str]:
        version = release.removesuffix("-amd64")
        return [int(part) for part in re.findall(r"\d+", version)], release

    return sorted((name for name in releases if "deb13" not in name),
                  key=numbers)


def _unpack_tree(release: str, series: str, root: Path) -> None:
    headers = f"linux-headers-{release}"
    if not debian.versions(headers):
        raise LabError(f"Debian 12 offers no {headers}: name a kernel as "
                       "uname -r does, or update that kernel. The driver can "
                       "be built for these:\n  " + "\n  ".join(_releases()))
    helpers = re.findall(r"linux-(?:headers|kbuild)-[^\s,]+",
                         debian.field(headers, "Depends"))
    source = f"linux-source-{series}"
    # For an older kernel, only a later patch release may be left.
    version = debian.field(headers, "Version")
    exact = f"={version}" if version in debian.versions(source) else ""
    debian.unpack([headers, *helpers, source + exact], root)
    src = root / "usr/src"
    asn1 = f"{source}/scripts/asn1_compiler.c"
    members = [asn1]
    for module in DRIVER, *RTRS, SMB_DIRECT, SOFT_IWARP:
        members += [f"{source}/{folder}" for folder in module.folders]
    run(["tar", "-xf", f"{source}.tar.xz", *members], cwd=src)
    (src / f"{source}.tar.xz").unlink()
    # The SMB modules need this tool, which Debian does not package.
    common = next(src.glob("linux-headers-*-common"))
    run(["gcc", "-idirafter", common / "include", asn1,
         "-o", f"{headers}/scripts/asn1_compiler"], cwd=src)


def _make_variables(source: Source, needs: Sequence[Path]) -> list[str]:
    options = [f"CONFIG_{option}" for option in source.options]
    # Debian's headers do not define the options that it leaves off.
    defines = [f"-D{option.removesuffix('=y')}"
               for option in options if option.endswith("=y")]
    includes = [f"-I{folder}" for folder in needs]
    symbols = [str(folder / "Module.symvers") for folder in needs]
    return [*options,
            "KCFLAGS=" + " ".join(["-g0", *defines, *includes]),
            "KBUILD_EXTRA_SYMBOLS=" + " ".join(symbols),
            "CONFIG_DEBUG_INFO_BTF_MODULES="]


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
            common = next(src.glob("linux-headers-*-common"))
            run(["make", f"-j{os.cpu_count()}", "-C", common,
                 f"O={src}/linux-headers-{release}", f"M={folder}",
                 *_make_variables(source, needs), "modules"],
                env={"MAKEFLAGS": ""})
            built += folder.rglob("*.ko")
        # Record the new modules too, since make would not notice damage to one.
        entry.seal()
    return built
