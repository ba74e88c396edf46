# SPDX-License-Identifier: GPL-2.0-or-later
"""One QEMU process, and its monitor."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .host import QEMU, LabError
from .recording import Recording

# Every time limit is multiplied by this. It is set inside an emulated guest.
SLOWNESS = float(os.environ.get("PVRDMA_SLOWNESS") or 1)


def option(value: str | Path) -> str:
    """Escape the commas in a value, for use inside a QEMU option."""
    return str(value).replace(",", ",,")


def wait_until(condition: Callable[[], object], what: str,
               seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds * SLOWNESS
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"waited {seconds:g} s in vain for {what}")
        time.sleep(0.05)


class Qemu:
    """A QEMU process. It runs in `folder`, so that socket paths stay short."""

    def __init__(self, name: str, folder: Path, arguments: Sequence[str],
                 channels: Sequence[str] = (),
                 recording: Recording | None = None) -> None:
        """With a recording, the log in `folder` is that recording's pipe."""
        self._recording = recording
        self.name = name
        self.log = folder / f"{name}.log"
        self.events: list[dict[str, Any]] = []
        self.channels: dict[str, socket.socket] = {}
        theirs = []
        command = ["setpriv", "--pdeathsig", "KILL", str(QEMU), "-nodefaults",
                   "-no-user-config", "-display", "none", "-name", name]
        for channel in ("qmp", *channels):
            self.channels[channel], end = socket.socketpair()
            theirs.append(end)
            command += ["-chardev", f"socket,id={channel},fd={end.fileno()}"]
        command += ["-mon", "qmp,mode=control", *arguments]
        # QEMU makes its stdout non-blocking. If stderr shared that, a full
        # pipe would lose messages.
        with self.log.open("ab") as console, self.log.open("ab") as messages:
            self.process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=console,
                stderr=messages, pass_fds=[end.fileno() for end in theirs],
                start_new_session=True)
        for end in theirs:
            end.close()
        self.channels["qmp"].settimeout(60 * SLOWNESS)
        self._replies = self.channels["qmp"].makefile("rb")
        self._greeted = False

    def log_tail(self, lines: int = 40) -> str:
        title = f"--- log of {self.name}"
        if self._recording:
            data = self._recording.tail()
        else:
            data = self.log.read_bytes()
            if not shutil.disk_usage(self.log).free:
                title += f", cut short as the disk of {self.log} is full"
        text = data.decode(errors="replace")
        return "\n".join([title, *text.splitlines()[-lines:]])

    def failure(self, what: str) -> LabError:
        return LabError(f"{self.name}: {what}\n{self.log_tail()}")

    def qmp(self, command: str, **arguments: Any) -> Any:
        """Run a QMP command. Underscores in argument names become hyphens."""
        if not self._greeted:
            self._greeted = True
            self.qmp("qmp_capabilities")
        hyphenated = {name.replace("_", "-"): value
                      for name, value in arguments.items()}
        request = {"execute": command, "arguments": hyphenated}
        try:
            self.channels["qmp"].sendall(json.dumps(request).encode())
            for reply in map(json.loads, self._replies):
                if "return" in reply:
                    return reply["return"]
                if "error" in reply:
                    raise LabError(f"{command}: {reply['error']['desc']}")
                if "event" in reply:
                    self.events.append(reply)
        except OSError as error:
            raise self.failure(f"{command}: {error}") from None
        raise self.failure(f"QEMU ended before it answered {command}")

    def hmp(self, line: str) -> str:
        return str(self.qmp("human-monitor-command", command_line=line))

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(10 * SLOWNESS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._replies.close()
        for channel in self.channels.values():
            channel.close()
