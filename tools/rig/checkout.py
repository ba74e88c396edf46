# SPDX-License-Identifier: GPL-2.0-or-later
"""Checks that the checkout lies where building and testing can succeed."""

from __future__ import annotations

import os
from pathlib import Path

from pvrdma_lab.host import BUILD, CACHE, CHECKOUT, LabError
from pvrdma_lab.host.places import (BAD_FOR_SHELL, MOVE_CACHE, MOVE_CHECKOUT,
                                    check_folder, check_name)

# QEMU's configure refuses white space and colons.
BAD_FOR_CONFIGURE = r"[\s:]"


def check_for_qemu() -> None:
    """QEMU is built in the checkout, with Python packages from the cache."""
    check_name(BUILD, BAD_FOR_CONFIGURE, "QEMU's build", MOVE_CHECKOUT)
    check_name(CACHE, ":", "QEMU's build", MOVE_CACHE)
    if source := os.environ.get("QEMU_SRC"):
        check_name(Path(source).expanduser(), BAD_FOR_CONFIGURE,
                   "QEMU's build", "move QEMU_SRC")
    check_folder(BUILD, MOVE_CHECKOUT)


def check_for_tests() -> None:
    if CHECKOUT.is_relative_to("/dev"):
        raise LabError("a guest has its own /dev, so it cannot run the tests' "
                       f"programs from {CHECKOUT}: {MOVE_CHECKOUT}")
    for folder in CHECKOUT, BUILD:
        check_name(folder, BAD_FOR_SHELL, "The tests", MOVE_CHECKOUT)
