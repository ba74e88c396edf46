# SPDX-License-Identifier: GPL-2.0-or-later
"""Checks that a folder's name, mount and free space let a build succeed."""

from __future__ import annotations

import os
import re
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from . import CACHE, LabError

# Linux's makefiles and QEMU's test library give paths to a shell unquoted.
BAD_FOR_SHELL = r"""[\s:"'`\\$&;|<>()#]"""
# In Linux's build, make also gives a meaning to % and to commas.
BAD_FOR_KBUILD = rf"{BAD_FOR_SHELL}|[%,]"

MOVE_CHECKOUT = "move the checkout"
MOVE_CACHE = "set XDG_CACHE_HOME to another folder"


def _nearest(path: Path) -> Path:
    """Return the path if it exists, or else its nearest parent that does."""
    return next(each for each in (path, *path.parents) if each.exists())


def check_name(path: Path, bad: str, work: str, advice: str) -> None:
    """Fail if the path has a character that matches the pattern `bad`."""
    if found := re.search(bad, str(path.resolve())):
        raise LabError(f"{work} cannot work in {path.resolve()}, because "
                       f"of the {found[0]!r} in that path: {advice}")


def check_folder(path: Path, advice: str) -> None:
    place = _nearest(path)
    if not place.is_dir() or not os.access(place, os.W_OK):
        raise LabError(f"{place} is no folder that you may write to: {advice}")
    if os.statvfs(place).f_flag & os.ST_NOEXEC:
        raise LabError(f"{place} is mounted noexec, so a build cannot run its "
                       f"programs there: {advice}")


def check_for_modules() -> None:
    """Fail if the guest's kernel modules cannot be built in the cache."""
    check_name(CACHE, BAD_FOR_KBUILD, "Linux's build", MOVE_CACHE)
    check_folder(CACHE, MOVE_CACHE)


def check_room(megabytes: Mapping[Path, int]) -> None:
    """Fail if a disk lacks room for the paths that are yet to be made."""
    needed: Counter[int] = Counter()
    for product, size in megabytes.items():
        if not product.exists():
            needed[_nearest(product).stat().st_dev] += size
    for product in megabytes:
        place = _nearest(product)
        need = needed[place.stat().st_dev]
        free = shutil.disk_usage(place).free // 10**6
        if free < need:
            advice = (MOVE_CACHE if product.is_relative_to(CACHE)
                      else MOVE_CHECKOUT)
            raise LabError(f"{place} has {free} MB free, but {need} MB are "
                           f"needed: make room, or {advice}")
