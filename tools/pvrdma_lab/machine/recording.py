# SPDX-License-Identifier: GPL-2.0-or-later
"""Writes the logs and captures that the user keeps.

QEMU does not report a write that fails, so it writes to a pipe, and the lab
copies from the pipe to the file.
"""

from __future__ import annotations

import os
import threading
from pathlib import Path

from ..host import LabError, readable, say

TAIL_BYTES = 1 << 16


class Recording:
    """Copies all that is written to the named pipe `pipe` into `target`."""

    def __init__(self, pipe: Path, target: Path) -> None:
        self.target = target
        self._file = target.open("wb")
        os.mkfifo(pipe)
        # Opening it for writing too keeps the pipe open when a QEMU ends.
        self._pipe = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self._tail = b""
        self._error = ""
        self._closing = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        while not self._closing:
            readable([self._pipe], 0.1)
            self._copy()

    def _copy(self) -> None:
        with self._lock:
            try:
                # One read of this size empties the pipe.
                data = os.read(self._pipe, 1 << 20)
            except BlockingIOError:
                return
            self._tail = (self._tail + data)[-TAIL_BYTES:]
            # After an error we still read, or QEMU would wait for ever.
            if not self._error:
                try:
                    self._file.write(data)
                    self._file.flush()
                except OSError as error:
                    self._error = error.strerror or str(error)
                    say(f"Cannot write {self.target}: {self._error}")

    def tail(self) -> bytes:
        """Return the latest output, even if the file could not take it."""
        self._copy()
        return self._tail

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._copy()
        os.close(self._pipe)
        try:
            self._file.close()
        except OSError as error:
            self._error = error.strerror or str(error)

    def check(self) -> None:
        if self._error:
            raise LabError(f"{self.target} is incomplete: {self._error}")
