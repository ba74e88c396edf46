# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's serial console, which goes to its log in whole lines.

QEMU writes the console byte by byte, and its own messages would split a line.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..host import readable

MAX_LINE_BYTES = 4096
GATHER_SECONDS = 0.01


class Console:
    """`inlet` is for QEMU, and the caller closes it."""

    def __init__(self, log: Path, watch: Callable[[str], None]) -> None:
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._watch = watch
        self._pipe, self.inlet = os.pipe()
        os.set_blocking(self._pipe, False)
        self._partial = b""
        self._has_ended = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        while not self._has_ended:
            if readable([self._pipe], 0.1):
                self.catch_up()
                time.sleep(0 if self._has_ended else GATHER_SECONDS)

    def _pass_on(self, lines: list[bytes]) -> None:
        # Qemu.log_tail() tells of a full disk.
        with contextlib.suppress(OSError):
            os.write(self._log, b"".join(line + b"\n" for line in lines))
        for line in lines:
            self._watch(line.decode(errors="replace"))

    def catch_up(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._has_ended:
                return
            # One read of this size empties the pipe.
            data = os.read(self._pipe, 1 << 20)
            *lines, rest = (self._partial + data).split(b"\n")
            if rest and (not data or len(rest) > MAX_LINE_BYTES):
                lines, rest = [*lines, rest], b""
            self._partial = rest
            self._pass_on([line.rstrip(b"\r") for line in lines])
            self._has_ended = not data

    def close(self) -> None:
        """Call this when QEMU has ended. A child of QEMU may keep the pipe."""
        self.catch_up()
        self.catch_up()
        with self._lock:
            self._has_ended = True
        self._thread.join()
        os.close(self._pipe)
        os.close(self._log)
