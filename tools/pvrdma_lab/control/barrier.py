# SPDX-License-Identifier: GPL-2.0-or-later
"""lab-ctl barrier: a node waits until every node has come as far."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence

from ..guests.guest import Guest
from ..host import LabError

# A crash wakes nobody, so waiting threads look at the guests this often.
LOOK_AGAIN_SECONDS = 0.1
# Only so many names are remembered for `await_passage`, as guests choose them.
MAX_NAMES = 1024


class Barriers:
    """A name can be used again once all nodes have passed it."""

    def __init__(self, guests: Sequence[Guest]) -> None:
        self._guests = guests
        self._arrived: dict[str, set[Guest]] = {}
        self._passages: Counter[str] = Counter()
        self._excused: set[Guest] = set()
        self._finished: set[Guest] = set()
        self._changed = threading.Condition()

    def excuse(self, guest: Guest) -> None:
        """Wait for the guest no more, since a crash has taken its command."""
        with self._changed:
            self._excused.add(guest)

    def note_finished(self, guest: Guest) -> None:
        """The guest's command has ended, so it will reach no barrier."""
        with self._changed:
            self._finished.add(guest)

    def forget(self) -> None:
        """End every wait, since the waiting commands have been killed."""
        with self._changed:
            self._arrived.clear()
            self._passages.clear()

    def _missing(self, arrived: set[Guest]) -> list[Guest]:
        return [guest for guest in self._guests
                if guest not in arrived and guest not in self._excused
                and guest.state != "crashed"]

    def _open(self, name: str) -> None:
        del self._arrived[name]
        self._passages[name] += 1
        if len(self._passages) > MAX_NAMES:
            del self._passages[next(iter(self._passages))]
        self._changed.notify_all()

    def wait(self, guest: Guest, name: str) -> None:
        with self._changed:
            agent = guest.agent
            arrived = self._arrived.setdefault(name, set())
            arrived.add(guest)
            while self._arrived.get(name) is arrived:
                missing = self._missing(arrived)
                gone = [each for each in missing
                        if each in self._finished or each.state == "ended"]
                if agent.crashed or gone:
                    arrived.discard(guest)
                    if not arrived:
                        del self._arrived[name]
                    if not gone:
                        raise agent.ending()
                    raise LabError(f"the command of {gone[0]} has ended "
                                   "without coming to this barrier")
                if missing:
                    self._changed.wait(LOOK_AGAIN_SECONDS)
                else:
                    self._open(name)

    def await_passage(self, name: str, seconds: float) -> None:
        """Each time that the nodes pass the barrier lets one call return."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._passages[name],
                                          seconds):
                raise LabError(f"the nodes have not passed the barrier "
                               f"'{name}' after {seconds:g} s")
            self._passages[name] -= 1
