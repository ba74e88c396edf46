# SPDX-License-Identifier: GPL-2.0-or-later
"""What a guest's work costs its QEMU under KVM, in counts and not in time.

This runs as root in the guest that plays the host, whose kernel does the
tracing.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from pvrdma_lab import Guest
from pvrdma_lab.host import BUILD, run

EMPTY_POLLS = BUILD / "empty-polls"
TRACING = Path("/sys/kernel/tracing")
EVENTS = {"calls": "raw_syscalls/sys_enter", "signals": "signal/signal_deliver"}


def build_empty_polls() -> None:
    run(["gcc", "-O2", "-Wall", "-Werror",
         Path(__file__).with_name("empty-polls.c"), "-o", EMPTY_POLLS,
         "-libverbs"])


@contextlib.contextmanager
def counting(guest: Guest) -> Iterator[None]:
    """Each kind of event has a trace of its own, for QEMU's threads alone."""
    if not (TRACING / "instances").exists():
        run(["mount", "-t", "tracefs", "tracefs", TRACING])
    threads = Path(f"/proc/{guest.qemu.process.pid}/task").iterdir()
    ids = " ".join(thread.name for thread in threads)
    for name, event in EVENTS.items():
        trace = TRACING / "instances" / name
        trace.mkdir()
        (trace / "set_event_pid").write_text(ids)
        (trace / "events" / event / "enable").write_text("1")
    guest.qemu.hmp("sync-profile on")
    yield
    for name in EVENTS:
        (TRACING / "instances" / name).rmdir()


def _traced(name: str) -> int:
    """An event is either in the trace's buffer, or has been pushed out."""
    stats = (TRACING / "instances" / name / "per_cpu/cpu0/stats").read_text()
    return sum(map(int, re.findall(r"^(?:entries|overrun): (\d+)", stats,
                                   re.M)))


def _exits(guest: Guest) -> int:
    vcpus = guest.qemu.qmp("query-stats", target="vcpu", providers=[
        {"provider": "kvm", "names": ["mmio_exits"]}])
    return sum(vcpu["stats"][0]["value"] for vcpu in vcpus)


def _locks(guest: Guest) -> int:
    """A line ends with its count, and then with the mean wait."""
    lines = guest.qemu.hmp("info sync-profile 1000").splitlines()
    return sum(int(line.split()[-2]) for line in lines
               if line.startswith("BQL mutex"))


def _totals(guest: Guest) -> Counter[str]:
    return Counter(exits=_exits(guest), locks=_locks(guest),
                   **{name: _traced(name) for name in EVENTS})


def cost_of_one(guest: Guest, work: Callable[[int], object],
                count: int) -> dict[str, float]:
    """A short run is taken from a long one, which leaves out starting up."""
    few = 10
    before = _totals(guest)
    work(few)
    between = _totals(guest)
    work(few + count)
    after = _totals(guest)
    return {name: (after[name] - 2 * between[name] + before[name]) / count
            for name in after}
