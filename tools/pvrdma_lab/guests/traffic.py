# SPDX-License-Identifier: GPL-2.0-or-later
"""What has gone by RDMA in a lab, and what errors its devices have seen."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence

from ..host import LabError
from .guest import Guest

BY_RXE = "packets of Soft-RoCE"


def count(guests: Sequence[Guest]) -> Counter[str]:
    """A guest that has ended has taken its counters with it."""
    sums: Counter[str] = Counter()
    for guest in guests:
        with contextlib.suppress(LabError):
            if not guest.node.rxe:
                sums.update(guest.counts())
            elif guest.state == "running":
                sums[BY_RXE] += sum(device.counters().get("sent_pkts", 0)
                                    for device in guest.devices)
    return sums


def _amount(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"


def summary(counts: Counter[str]) -> str:
    moved = []
    if requests := counts["completed-requests"]:
        moved.append(f"{_amount(requests, 'request')} with "
                     f"{_amount(counts['completed-bytes'], 'byte')}")
    if counts[BY_RXE]:
        moved.append(f"{counts[BY_RXE]} {BY_RXE}")
    troubles = {
        "failed request": counts["failed-requests"],
        "guest error": counts["guest-errors"],
        "dropped packet": sum(number for name, number in counts.items()
                              if name.startswith("drop-")),
        "retransmission": counts["retransmissions"]}
    errors = [_amount(number, thing) for thing, number in troubles.items()
              if number]
    return (f"RDMA carried {' and '.join(moved) or 'nothing'}; the devices saw "
            f"{', '.join(errors) or 'no errors'}")
