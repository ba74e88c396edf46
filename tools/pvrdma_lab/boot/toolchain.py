# SPDX-License-Identifier: GPL-2.0-or-later
"""The compiler with which one of Debian's kernels was built.

A module must be built by that compiler, and with tools that need the libraries
of the kernel's release. On any other host, or for another architecture, the lab
unpacks them into the cache.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from ..host import HOST_RELEASE, cache, debian, portable
from ..host.architecture import HOST, Architecture

# The tools of Linux's build need these, besides what the compiler needs.
LIBRARIES = ("libelf1", "libdw1", "libssl3")


def _libraries(root: Path) -> Path:
    return root / "usr/lib" / HOST.triplet


def get(release: str, version: str, target: Architecture) -> Path | None:
    """Return the root of that gcc, or None if the host's own will do."""
    if (release == HOST_RELEASE and target == HOST
            and shutil.which(f"gcc-{version}")):
        return None
    compiler = f"gcc-{version}"
    if target != HOST:
        compiler += "-" + target.triplet.replace("_", "-")

    def unpack(root: Path) -> None:
        suite = debian.Suite(release)
        debian.merged_usr(root)
        suite.unpack(suite.with_dependencies([compiler, *LIBRARIES]), root)
        portable.adapt_tree(root, _libraries(root))

    return cache.get(f"{compiler}-{release}", unpack)


def adapt_tools(tools: Path, root: Path) -> None:
    """Make Linux's own tools run on a copy of the compiler's libraries."""
    libraries = tools / "libraries"
    libraries.mkdir()
    for path in _libraries(root).glob("*.so.*"):
        if path.name.startswith(("ld-", "libc.", "libm.", "libelf", "libdw",
                                 "libz", "libbz2", "liblzma", "libcrypto")):
            shutil.copy(path, libraries)
    portable.adapt_tree(tools, libraries)
