# SPDX-License-Identifier: GPL-2.0-or-later
"""The values that people type, as types for argparse."""

from __future__ import annotations

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction

from ..guests.device import FAULTS

UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        is_hex = text.lower().startswith("0x")
        value = int(text, 16 if is_hex else 10)
        if not least <= value <= most:
            raise ArgumentTypeError(
                f"must be from {least} to {most}, not {text}")
        return value
    return number


def size(text: str) -> int | None:
    """Return the bytes in 512M or 1.5GiB. A bare number is of mebibytes."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d{1,9})?)(?:([KMGT])(?:I?B)?)?",
                         text.strip().upper(), re.ASCII)
    if not found:
        return None
    return int(Fraction(found[1]) * UNITS[found[2] or "M"])


def assignment(text: str) -> tuple[str, str]:
    if not re.match(r"[\w-]+=", text):
        raise ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    name, value = text.split("=", 1)
    return name, value


def fault(text: str) -> tuple[str, float]:
    kind, _, value = text.partition("=")
    try:
        rate = float(value)
    except ValueError:
        rate = math.nan
    if kind not in FAULTS or not 0 <= rate <= 1:
        raise ArgumentTypeError(
            f"'{text}' is not one of {', '.join(FAULTS)} with a rate from 0 "
            "to 1, such as drop=0.01")
    return kind, rate
