# SPDX-License-Identifier: GPL-2.0-or-later
"""Guests on one private network, which is made of Unix sockets."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .guest import Guest, Node
from .qemu import Qemu
from .recording import Recording

# Where the devices of a lab can meet, as a value for their local-dir.
LOCAL_DIR = "local"
CAPTURE_PIPE = "capture"


def backend(name: str, node: Node = Node(), ibdev: str = "rxe0") -> Node:
    """The node with its RDMA done by ethernet, local, ibverbs or rxe."""
    properties = {"local": {"local-dir": LOCAL_DIR},
                  "ibverbs": {"ibdev": ibdev}}.get(name, {})
    return replace(node, rxe=name == "rxe",
                   properties={**node.properties, **properties})


def _stream(path: str, *, server: bool) -> str:
    return (f"stream,addr.type=unix,addr.path={path},"
            + ("server=on" if server else "reconnect-ms=50"))


def _hub(folder: Path, ports: int) -> Qemu:
    words = ["-machine", "none"]
    for port in range(ports):
        wire = _stream(f"wire{port}", server=True)
        words += ["-netdev", f"{wire},id=w{port}",
                  "-netdev", f"hubport,id=p{port},hubid=0,netdev=w{port}"]
    return Qemu("hub", folder, words)


def _netdevs(rank: int, wiring: str) -> list[str]:
    """A hub has two ports for each guest, so that one can migrate live."""
    return {
        "none": ["hubport,hubid=0"],
        "stream": [_stream("wire", server=rank == 0)],
        "dgram": [f"dgram,local.type=unix,local.path=wire{rank},"
                  f"remote.type=unix,remote.path=wire{1 - rank}"],
        "hub": [_stream(f"wire{2 * rank + spare}", server=False)
                for spare in (0, 1)],
    }[wiring]


@contextlib.contextmanager
def lab(nodes: Sequence[Node], *, wiring: str = "", logs: Path | None = None,
        capture: Path | None = None) -> Iterator[list[Guest]]:
    """Yield guests whose devices are up. Only logs and capture outlive this."""
    recordings = []
    wiring = wiring or {1: "none", 2: "stream"}.get(len(nodes), "hub")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(
            tempfile.TemporaryDirectory(prefix="pvrdma-")))
        (folder / LOCAL_DIR).mkdir(mode=0o700)

        def record(pipe: str, target: Path) -> Recording:
            recording = Recording(folder / pipe, target)
            stack.callback(recording.close)
            recordings.append(recording)
            return recording

        if wiring == "hub":
            stack.callback(_hub(folder, 2 * len(nodes)).stop)
        guests = []
        for rank, node in enumerate(nodes):
            name = f"node{rank}.log"
            log = record(name, logs / name) if logs else None
            if capture and rank == 0:
                record(CAPTURE_PIPE, capture)
                node = replace(node, arguments=(
                    *node.arguments, "-object",
                    f"filter-dump,id=capture,netdev=net,file={CAPTURE_PIPE}"))
            guest = Guest(rank, node, folder, _netdevs(rank, wiring), log)
            stack.callback(_stop, guest)
            guests.append(guest)

        _boot(guests)
        yield guests
    for recording in recordings:
        recording.check()


def _boot(guests: Sequence[Guest]) -> None:
    with contextlib.ExitStack() as stack:
        for guest in guests:
            stack.enter_context(guest.ending_on_panic())
        jobs = []
        for guest in guests:
            guest.agent.await_boot()
            if not guest.node.standalone:
                guest.uncover_own_folders()
            jobs.append(guest.bring_up())
        for job in jobs:
            job.wait()


def _stop(guest: Guest) -> None:
    guest.qemu.stop()


def await_listener(guest: Guest, port: int, *, rdma_cm: bool = False) -> None:
    listing = (f"rdma resource show cm_id | grep -q 'LISTEN.*:{port} '"
               if rdma_cm else
               f"cat /proc/net/tcp* | grep -q ':{port:04X} [0:]* 0A'")
    guest.until(listing)
