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

# The devices' local-dir is this folder, within the lab's temporary one.
LOCAL_DIR = "local"
CAPTURE_PIPE = "capture"


def backend(name: str, node: Node = Node(), ibdev: str = "rxe0") -> Node:
    """Return the node, set to use ethernet, local, ibverbs or rxe for RDMA."""
    properties = dict(node.properties)
    if name == "local":
        properties["local-dir"] = LOCAL_DIR
    elif name == "ibverbs":
        properties["ibdev"] = ibdev
    return replace(node, rxe=name == "rxe", properties=properties)


def _stream(path: str, *, server: bool) -> str:
    role = "server=on" if server else "reconnect-ms=50"
    return f"stream,addr.type=unix,addr.path={path},{role}"


def _hub(folder: Path, ports: int) -> Qemu:
    words = ["-machine", "none"]
    for port in range(ports):
        wire = _stream(f"wire{port}", server=True)
        words += ["-netdev", f"{wire},id=w{port}",
                  "-netdev", f"hubport,id=p{port},hubid=0,netdev=w{port}"]
    return Qemu("hub", folder, words)


def _default_wiring(guests: int) -> str:
    if guests == 1:
        return "none"
    if guests == 2:
        return "stream"
    return "hub"


def _netdevs(rank: int, wiring: str) -> list[str]:
    """Return the -netdev options that join one guest to the others.

    A hub has two ports for each guest, so that the guest can migrate live.
    """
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
    """Boot guests, and yield them once their devices are up.

    Afterwards everything is removed, apart from the logs and the capture.
    """
    recordings = []
    wiring = wiring or _default_wiring(len(nodes))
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
    """Stop the guest's present QEMU, which a migration may have replaced."""
    guest.qemu.stop()


def await_listener(guest: Guest, port: int, *, rdma_cm: bool = False) -> None:
    """Wait until a program in the guest listens on a TCP or rdma_cm port."""
    if rdma_cm:
        guest.until(f"rdma resource show cm_id | grep -q 'LISTEN.*:{port} '")
    else:
        # The kernel gives the port in hex, and 0A is the state LISTEN.
        guest.until(f"cat /proc/net/tcp* | grep -q ':{port:04X} [0:]* 0A'")
