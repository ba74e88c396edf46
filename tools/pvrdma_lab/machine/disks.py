# SPDX-License-Identifier: GPL-2.0-or-later
"""A node's disks, which its guest sees as /dev/vda, /dev/vdb and so on."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ..host import LabError
from .node import Node
from .qemu import option

SECTOR = 512
QCOW_MAGIC = b"QFI\xfb"


def _make_empty(path: Path, size: int) -> None:
    if size <= 0 or size % SECTOR:
        raise LabError(f"a disk's size is a multiple of {SECTOR} bytes, unlike "
                       f"{size}")
    path.touch()
    os.truncate(path, size)


def _check_raw(path: Path) -> None:
    """QEMU must not guess the format, since a guest can write any header."""
    if not path.is_file() and not path.is_block_device():
        raise LabError(f"{path} is no disk image, and no size such as 1G")
    with path.open("rb") as image:
        if image.read(len(QCOW_MAGIC)) == QCOW_MAGIC:
            raise LabError(f"{path} is in the format qcow2: make a raw image "
                           "with qemu-img convert, or give --qemu-arg its "
                           "whole path")


def images(node: Node) -> list[Path]:
    """Return those of the node's disks that are the user's files."""
    return [Path(disk) for disk in (*node.disks, *node.shared_disks)
            if not isinstance(disk, int)]


def kept(node: Node) -> list[Path]:
    """Return the images that the node can change, and that outlast the lab."""
    return [image for image in images(node) if os.access(image, os.W_OK)]


def check_sharing(nodes: Sequence[Node]) -> None:
    """Two ordinary file systems on one image destroy each other's files."""
    written = [path for node in nodes for path in kept(node)]
    for node in nodes:
        for disk in node.disks:
            if (not isinstance(disk, int) and os.access(disk, os.W_OK)
                    and sum(map(Path(disk).samefile, written)) > 1):
                raise LabError(
                    f"{disk} would be written as more than one disk: give it "
                    f"to one node, as in --disk node0={disk}, or share it with "
                    "--shared-disk or Node(shared_disks=)")


def arguments(node: Node, prefix: Path) -> list[str]:
    """Return QEMU's options. The files of new disks are named `prefix`.*."""
    words = []
    for number, disk in enumerate((*node.disks, *node.shared_disks)):
        if isinstance(disk, int):
            path = Path(f"{prefix}.disk{number}")
            _make_empty(path, disk)
        else:
            path = Path(disk).resolve()
            _check_raw(path)
        readonly = "off" if os.access(path, os.W_OK) else "on"
        shared = "off" if number < len(node.disks) else "on"
        words += ["-drive", f"if=none,id=disk{number},format=raw,"
                  f"file={option(path)},readonly={readonly}", "-device",
                  f"virtio-blk-pci,drive=disk{number},share-rw={shared}"]
    return words
