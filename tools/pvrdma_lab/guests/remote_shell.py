# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's part in lab-rsh, which cannot tell a crash from a partition."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ..host import LabError
from ..machine.addresses import node_name
from .guest import Guest


def end_calls(guests: Sequence[Guest], crashed: Guest) -> None:
    """Make each lab-rsh to that guest fail. A paused guest does so later."""
    names = " ".join(name for device in crashed.devices for name in (
        node_name(crashed.rank, device.rail), device.ip, device.ip6))
    addresses = " ".join(device.ip for device in crashed.devices)
    # With no neighbour, a new call fails in seconds rather than minutes.
    script = f"""
        set +e
        for name in {names}; do
            for call in /.lab/rsh/*.to-$name; do
                read -r process <$call && kill -USR1 $process
            done
        done
        for address in {addresses}; do
            ip neigh flush to $address
        done"""
    for guest in guests:
        with contextlib.suppress(LabError):
            guest.agent.start(script)
