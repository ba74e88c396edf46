# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's end of initramfs/agent, which runs scripts in a guest."""

from __future__ import annotations

import base64
import itertools
import select
import socket
import threading
import time
from dataclasses import dataclass

from .host import LabError
from .qemu import Qemu

# The guest reports the end of its boot as the result of this job.
BOOT = 0
USERS_SHELL = "/bin/sh"
# The lab's own scripts need nothing of the root, and start sooner in busybox.
LABS_SHELL = "/rig/bin/sh"
# Another thread may take in the result for which this one waits.
LOOK_AGAIN_SECONDS = 0.05


class NodeCrashed(LabError):
    """The node was crashed on purpose, so it cannot do what was asked."""


@dataclass(frozen=True)
class Result:
    """How a job ended."""
    status: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        """The standard output, followed by the standard error."""
        return self.stdout + self.stderr


def _escaped(script: str) -> bytes:
    """Make one line of a script, which printf's %b turns back."""
    if "\0" in script:
        raise LabError("a command cannot hold a NUL character")
    data = script.encode(errors="surrogateescape")
    return data.replace(b"\\", b"\\\\").replace(b"\n", b"\\n") + b"\\n"


def _decoded(field: bytes) -> str:
    return base64.b64decode(field).decode(errors="replace")


class Agent:
    """Any thread may use it. A node that restarts gets a new one."""

    def __init__(self, qemu: Qemu) -> None:
        self.qemu = qemu
        self.crashed = False
        self._numbers = itertools.count(BOOT + 1)
        self._results: dict[int, Result] = {}
        self._unread = b""
        self._reading = threading.Lock()
        self._writing = threading.Lock()

    def ending(self) -> LabError:
        """Return the error that says why the guest is there no more."""
        if self.crashed:
            return NodeCrashed(f"{self.qemu.name} was crashed on purpose")
        return self.qemu.failure("QEMU has ended")

    def start(self, script: str, shell: str = LABS_SHELL,
              title: str = "") -> Job:
        """Messages about the job show its title, or else the whole script."""
        with self._writing:
            number = next(self._numbers)
            line = b"%d %s %s\n" % (number, shell.encode(), _escaped(script))
            try:
                self.qemu.channels["agent"].sendall(line)
            except OSError:
                raise self.ending() from None
        return Job(self, number, title or script)

    def _receive(self) -> None:
        try:
            data = self.qemu.channels["agent"].recv(1 << 16,
                                                    socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        if not data:
            raise self.ending()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            try:
                number, status, stdout, stderr = line.split(b" ")
                self._results[int(number)] = Result(
                    int(status), _decoded(stdout), _decoded(stderr))
            except ValueError:
                raise self.qemu.failure("its agent talks nonsense") from None

    def read(self, seconds: float) -> bool:
        """Take in what arrives within the time, and say if anything did."""
        try:
            channel = self.qemu.channels["agent"]
            if not select.select([channel], [], [], max(seconds, 0))[0]:
                return False
            with self._reading:
                self._receive()
        except (OSError, ValueError):
            # select() raises ValueError for a channel that has been closed.
            raise self.ending() from None
        return True

    def result(self, number: int, seconds: float) -> Result | None:
        """Wait for a job to end. Return None if it does not end in time."""
        deadline = time.monotonic() + seconds * self.qemu.slowness
        while number not in self._results:
            left = deadline - time.monotonic()
            if not self.read(min(left, LOOK_AGAIN_SECONDS)) and left <= 0:
                return None
        return self._results[number]

    def await_boot(self, seconds: float = 120) -> None:
        if not self.result(BOOT, seconds):
            raise self.qemu.failure(f"no boot within {seconds:g} s")
        del self._results[BOOT]


@dataclass(frozen=True)
class Job:
    """A command that has been started in a guest."""
    agent: Agent
    number: int
    script: str

    def running(self) -> bool:
        try:
            return not self.agent.result(self.number, 0)
        except NodeCrashed:
            return False

    def result(self, seconds: float = 60) -> Result:
        """Wait for the command to end, with whatever status."""
        result = self.agent.result(self.number, seconds)
        if result:
            return result
        files = f"/rig/jobs/{self.number}"
        tail = self.agent.start(f"tail -qn 40 {files}.out {files}.err")
        so_far = self.agent.result(tail.number, 10)
        output = so_far.output if so_far else "(the guest does not answer)"
        raise self.agent.qemu.failure(
            f"still running after {seconds:g} s: {self.script}\n{output}")

    def wait(self, seconds: float = 60) -> str:
        """Return the output of a command that must succeed."""
        result = self.result(seconds)
        if result.status:
            raise self.agent.qemu.failure(
                f"status {result.status} from: {self.script}\n"
                + result.output[-8000:])
        return result.output

    def kill(self) -> None:
        """End the command, and whatever it has left running."""
        if self.agent.crashed:
            return
        # A job that has only just been started may have no session yet.
        self.agent.start(f"""
            until read -r pid </rig/jobs/{self.number}.pid; do sleep 0.02; done
            kill -KILL $pid || true
            kill -KILL -$pid || true""").wait()
        self.result()
