# SPDX-License-Identifier: GPL-2.0-or-later
"""The programs that the lab needs in a guest, whatever its root.

A guest that may lack them has a folder with copies, as its share "tools".
"""

from __future__ import annotations

import shlex
from pathlib import Path

from ..boot import guest_root, ramdisk
from ..boot.guest_root import STARTERS, TOOLS
from ..host import BUNDLED, BUNDLED_TOOLS, portable, which
from ..host.architecture import HOST
from .node import Node

IN_GUEST = f"{ramdisk.SHARES}/tools/{STARTERS}"


def is_needed(node: Node) -> bool:
    """The bundle expects nothing of the host's root."""
    is_bare = node.root or node.architecture != HOST or BUNDLED
    return bool(is_bare) and not node.standalone


def path_of(program: str, node: Node) -> str:
    """Return the word that runs the program, which busybox cannot replace."""
    if is_needed(node):
        return f"{IN_GUEST}/{program}"
    if node.architecture != HOST:
        return f"/usr/bin/{program}"
    return shlex.quote(str(which(program)))


def fill(folder: Path, more: tuple[str, ...] = ()) -> set[Path]:
    """Return the host's files that have been copied."""
    return portable.copy_programs(map(which, TOOLS + more), folder / STARTERS,
                                  folder / "lib")


def folder_for(node: Node, scratch: Path) -> Path:
    if node.architecture != HOST:
        return guest_root.get(node.architecture)
    if BUNDLED:
        return BUNDLED_TOOLS
    if not scratch.exists():
        fill(scratch)
    return scratch
