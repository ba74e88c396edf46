# SPDX-License-Identifier: GPL-2.0-or-later
"""The kinds of machine that a guest or the host can be."""

from __future__ import annotations

import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    # The architecture's name in Debian, and so in the lab's options
    name: str
    # Its name in uname and QEMU
    machine: str
    # A kernel's build leaves its image here.
    image_in_tree: str
    console: str

    @property
    def triplet(self) -> str:
        return f"{self.machine}-linux-gnu"

    @property
    def qemu(self) -> str:
        return f"qemu-system-{self.machine}"


AMD64 = Architecture("amd64", "x86_64", "arch/x86/boot/bzImage", "ttyS0")
ARM64 = Architecture("arm64", "aarch64", "arch/arm64/boot/Image", "ttyAMA0")
BY_NAME = {"amd64": AMD64, "x86_64": AMD64, "x86-64": AMD64,
           "arm64": ARM64, "aarch64": ARM64}

HOST_IS_KNOWN = platform.machine() in BY_NAME
HOST = BY_NAME.get(platform.machine(), AMD64)
