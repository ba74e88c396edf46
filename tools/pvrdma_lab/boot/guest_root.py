# SPDX-License-Identifier: GPL-2.0-or-later
"""A small Debian root, for guests that cannot run the host's programs."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from ..host import HOST_RELEASE, cache, debian, portable, run
from ..host.architecture import Architecture

# A program that the host's cross compiler has built must run in the root.
RELEASE = HOST_RELEASE or "bookworm"
PACKAGES = """
    base-files bash bsdutils coreutils dash findutils grep ibverbs-providers
    ibverbs-utils iproute2 kmod libgcc-s1 perftest procps rdmacm-utils sed
    util-linux""".split()
# The lab needs these programs in every guest.
TOOLS = ("modprobe", "rdma", "script")
# Scripts in this folder start the TOOLS, wherever the root is mounted.
STARTERS = "lab-bin"


def find(root: Path, program: str) -> Path:
    """An absolute link would lead out of the root, so follow it by hand."""
    path = next(path for folder in ("usr/bin", "usr/sbin")
                for path in (root / folder).glob(program))
    while path.is_symlink():
        target = path.readlink()
        path = (root / target.relative_to("/") if target.is_absolute()
                else path.parent / target)
    return path.resolve()


def _unpack(arch: Architecture, root: Path) -> None:
    suite = debian.Suite(RELEASE, arch.name)
    debian.merged_usr(root)
    suite.unpack(suite.with_dependencies(PACKAGES), root)
    # Installing the packages would have made these files.
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    (root / "etc/group").write_text("root:x:0:\n")
    for name in TOOLS:
        portable.write_starter(root / STARTERS / name, find(root, name),
                               root / "usr/lib" / arch.triplet)


@functools.cache
def get(arch: Architecture) -> Path:
    return cache.get(f"root-{arch.name}-{RELEASE}",
                     lambda folder: _unpack(arch, folder))


def libraries_of(arch: Architecture, programs: Iterable[Path]) -> set[Path]:
    """Return the root's libraries that the programs need. ldd cannot."""
    folder = get(arch) / "usr/lib" / arch.triplet
    found: set[Path] = set()
    new = set(programs)
    while new:
        dynamic_sections = run(["readelf", "-d", *new])
        names = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic_sections)
        new = {folder / name for name in names} - found
        found |= new
    return found
