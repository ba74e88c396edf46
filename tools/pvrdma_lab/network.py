# SPDX-License-Identifier: GPL-2.0-or-later
"""A lab's private networks, which are made of Unix sockets."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path

from .addresses import on_rail
from .device import LOCAL_DIR, Device
from .guest import Guest
from .host import LabError, qemu_for
from .node import Node
from .qemu import Qemu


def _stream(path: str, *, server: bool) -> str:
    role = "server=on" if server else "reconnect-ms=50"
    return f"stream,addr.type=unix,addr.path={path},{role}"


def _default_wiring(guests: int) -> str:
    if guests == 1:
        return "none"
    if guests == 2:
        return "stream"
    return "hub"


class Network:
    """The wiring is none, stream or dgram for two guests, or hub for any.

    With the wiring tap, the caller has made the taps wire0, wire1 and so on,
    two for each guest, in the network namespaces of its nodes.
    """

    def __init__(self, folder: Path, nodes: Sequence[Node],
                 wiring: str = "") -> None:
        self._nodes = nodes
        self._wiring = wiring or _default_wiring(len(nodes))
        self._rails = max(node.devices for node in nodes)
        self._partitions: set[frozenset[Device]] = set()
        self._lock = threading.Lock()
        for rail in range(self._rails):
            (folder / on_rail(LOCAL_DIR, rail)).mkdir(mode=0o700)
        self._hub = self._start_hub(folder) if self._wiring == "hub" else None

    def _start_hub(self, folder: Path) -> Qemu:
        """A guest has two ports on each rail, so that it can migrate live."""
        words = ["-machine", "none"]
        for rank, node in enumerate(self._nodes):
            for rail in range(node.devices):
                for port in 2 * rank, 2 * rank + 1:
                    name = on_rail(f"wire{port}", rail)
                    words += [
                        "-netdev", f"{_stream(name, server=True)},id={name}",
                        "-netdev",
                        f"hubport,id=to-{name},hubid={rail},netdev={name}"]
        program = qemu_for(self._nodes[0].architecture)
        return Qemu("hub", folder, words, program=program)

    def close(self) -> None:
        if self._hub:
            self._hub.stop()

    def _netdev(self, rank: int, rail: int, spare: int) -> str:
        def wire(number: int) -> str:
            return on_rail(f"wire{number}", rail)

        return {
            "none": f"hubport,hubid={rail}",
            "stream": _stream(wire(0), server=rank == 0),
            "dgram": f"dgram,local.type=unix,local.path={wire(rank)},"
                     f"remote.type=unix,remote.path={wire(1 - rank)}",
            "hub": _stream(wire(2 * rank + spare), server=False),
            "tap": f"tap,ifname={wire(2 * rank + spare)},script=no,"
                   "downscript=no",
        }[self._wiring]

    def netdevs(self, rank: int) -> list[list[str]]:
        """Return a guest's -netdev options, and those for after it migrates."""
        rails = range(self._nodes[rank].devices)
        return [[self._netdev(rank, rail, spare) for rail in rails]
                for spare in (0, 1)]

    def _tell(self, guest: Guest) -> None:
        for device in guest.devices:
            device.cut_off([peer.mac for pair in self._partitions
                            if device in pair for peer in pair - {device}])

    def set_partition(self, one: Guest, other: Guest, rail: int | None,
                      parted: bool) -> None:
        """Part two guests, or join them again, on one rail or on all."""
        if one is other:
            raise LabError("a partition lies between two different nodes")
        if parted and (one.node.ibdev or other.node.ibdev):
            raise LabError("the lab cannot part nodes that use an adapter")
        pairs = {frozenset(pair) for pair in zip(one.devices, other.devices)
                 if rail in (None, pair[0].rail)}
        if not pairs:
            raise LabError(f"{one} and {other} have no rail {rail} in common")
        with self._lock:
            if parted:
                self._partitions |= pairs
            else:
                self._partitions -= pairs
            for guest in one, other:
                self._tell(guest)

    def parted_ranks(self) -> set[tuple[int, ...]]:
        with self._lock:
            return {tuple(sorted(device.rank for device in pair))
                    for pair in self._partitions}

    def heal(self, guests: Sequence[Guest]) -> None:
        for one, other in self.parted_ranks():
            self.set_partition(guests[one], guests[other], None, False)
