# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's end of initramfs/agent, which runs scripts in a guest."""

import base64
import itertools
import select
import time
from dataclasses import dataclass

from .qemu import SLOWNESS, Qemu

# The guest reports the end of its boot as the result of this job.
BOOT = 0


@dataclass(frozen=True)
class Result:
    status: int
    output: str


class Agent:
    def __init__(self, qemu: Qemu) -> None:
        self.qemu = qemu
        self._numbers = itertools.count(BOOT + 1)
        self._results: dict[int, Result] = {}
        self._unread = b""

    def submit(self, script: str) -> int:
        """Start a script in the guest, and return its job's number."""
        number = next(self._numbers)
        encoded = base64.b64encode(script.encode(errors="surrogateescape"))
        try:
            self.qemu.channels["agent"].sendall(b"%d %s\n" % (number, encoded))
        except OSError:
            raise self.qemu.failure("QEMU has ended") from None
        return number

    def read(self, seconds: float) -> bool:
        """Take in what arrives within the time, and say if anything did."""
        channel = self.qemu.channels["agent"]
        if not select.select([channel], [], [], max(seconds, 0))[0]:
            return False
        try:
            data = channel.recv(1 << 16)
        except ConnectionResetError:
            data = b""
        if not data:
            raise self.qemu.failure("QEMU has ended")
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            number, status, output = line.split(b" ")
            text = base64.b64decode(output).decode(errors="replace")
            self._results[int(number)] = Result(int(status), text)
        return True

    def result(self, number: int, seconds: float) -> Result | None:
        """Wait for a job to end. Return None if it does not end in time."""
        deadline = time.monotonic() + seconds * SLOWNESS
        while number not in self._results:
            if not self.read(deadline - time.monotonic()):
                return None
        return self._results[number]

    def await_boot(self, seconds: float = 120) -> None:
        if not self.result(BOOT, seconds):
            raise self.qemu.failure(f"no boot within {seconds:g} s")
        del self._results[BOOT]


@dataclass(frozen=True)
class Job:
    """A script that runs in a guest, under `sh -e`."""
    agent: Agent
    number: int
    script: str

    def running(self) -> bool:
        return not self.agent.result(self.number, 0)

    def result(self, seconds: float = 60) -> Result:
        result = self.agent.result(self.number, seconds)
        if result:
            return result
        tail = self.agent.submit(f"tail -n 40 /rig/{self.number}.out")
        so_far = self.agent.result(tail, 10)
        output = so_far.output if so_far else "(the guest does not answer)"
        raise self.agent.qemu.failure(
            f"still running after {seconds:g} s: {self.script}\n{output}")

    def wait(self, seconds: float = 60) -> str:
        """Return the output of a script that must succeed."""
        result = self.result(seconds)
        if result.status:
            raise self.agent.qemu.failure(
                f"status {result.status} from: {self.script}\n"
                + result.output[-8000:])
        return result.output
