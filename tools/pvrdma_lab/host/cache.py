# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache, whose entries are files or folders that are whole or absent."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from . import CACHE, say, staged, time_limit


def _take_lock(lock: IO[str]) -> None:
    """Labs that start together wait a moment for each other, in silence."""
    for _ in range(100):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.01)
    say(f"Waiting for another lab or build, which holds {lock.name}")
    fcntl.flock(lock, fcntl.LOCK_EX)


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other checkouts away from one part of the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f".{name}.lock", "w") as lock:
        with time_limit.running():
            _take_lock(lock)
        yield


def get(name: str, make: Callable[[Path], None],
        within: Path | None = None) -> Path:
    """Return the entry of that name, which `make` writes if it is missing.

    The entries within one folder share the lock of that folder's name.
    """
    entry = (within or CACHE) / name
    with locked((within or entry).name):
        if not entry.exists():
            with staged(entry) as path:
                make(path)
                # After a power cut, the name must not be there without data.
                os.sync()
    return entry
