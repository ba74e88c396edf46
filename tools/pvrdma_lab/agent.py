# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's end of initramfs/agent, which runs scripts in a guest."""

from __future__ import annotations

import base64
import contextlib
import itertools
import math
import select
import socket
import threading
import time
import weakref
from collections.abc import Sequence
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
# A job's whole output comes as one line, which a guest could make endless.
MAX_LINE_BYTES = 256 << 20

# This ends every process in the sessions whose IDs are in $sessions.
KILL_SESSIONS = """
    found=yes
    while [ -n "$found" ]; do
        found=
        for stat in /proc/[0-9]*/stat; do
            read -r line <$stat || continue
            # After the name come the state, parent, group and session.
            set -- ${line##*) }
            case " $sessions " in
            *" $4 "*) [ $1 = Z ] || ! kill -KILL ${line%% *} || found=yes ;;
            esac
        done
    done 2>/dev/null"""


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
        # A result that nobody can ask for any more is not kept.
        self._jobs: weakref.WeakValueDictionary[int, Job]
        self._jobs = weakref.WeakValueDictionary()
        self._unread = bytearray()
        self._reading = threading.Lock()
        self._writing = threading.Lock()

    def ending(self) -> LabError:
        """Return the error that says why the guest is there no more."""
        if self.crashed:
            return NodeCrashed(f"{self.qemu.name} was crashed on purpose")
        return self.qemu.failure("the guest has ended")

    def living(self) -> Agent:
        """Return this agent, unless its guest has been crashed."""
        if self.crashed:
            raise self.ending()
        return self

    def note_crash(self) -> None:
        """Leave the channel empty for the agent of the next boot."""
        with self._reading:
            self.crashed = True
            with contextlib.suppress(BlockingIOError):
                while self._take():
                    pass

    def _send(self, line: bytes) -> None:
        with self._writing:
            self.living()
            try:
                self.qemu.channels["agent"].sendall(line)
            except OSError:
                raise self.ending() from None

    def start(self, script: str, shell: str = LABS_SHELL,
              title: str = "") -> Job:
        """Messages about the job show its title, or else the whole script."""
        job = Job(self, next(self._numbers), title or script)
        script = f"echo $$ >/rig/jobs/{job.number}.session; {script}"
        self._jobs[job.number] = job
        self._send(b"%d %s %s\n" % (job.number, shell.encode(),
                                    _escaped(script)))
        return job

    def _take(self) -> bytes:
        return self.qemu.channels["agent"].recv(1 << 16, socket.MSG_DONTWAIT)

    def _note_result(self, line: bytes) -> None:
        try:
            number, status, stdout, stderr = line.split(b" ")
            if job := self._jobs.get(int(number)):
                job.outcome = Result(int(status), _decoded(stdout),
                                     _decoded(stderr))
        except ValueError:
            raise self.qemu.failure("its agent talks nonsense") from None

    def _receive(self) -> None:
        try:
            data = b"" if self.crashed else self._take()
        except BlockingIOError:
            return
        if not data:
            raise self.ending()
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._unread = bytes(self._unread + end), bytearray()
            self._note_result(line)
        if len(self._unread) > MAX_LINE_BYTES:
            raise self.qemu.failure("a command's output is too long")
        self._unread += rest

    def read(self, seconds: float) -> bool:
        """Take in what arrives within the time, and say if anything did."""
        self.living()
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

    def await_boot(self, seconds: float = 120) -> None:
        boot = self._jobs[BOOT] = Job(self, BOOT, "the boot")
        # The guest passes over all before "begin", which was for an earlier
        # boot. That boot may still be running, and take the word itself.
        for _ in range(math.ceil(seconds)):
            self._send(b"\nbegin\n")
            if boot.poll(1):
                return
        raise self.qemu.failure(f"no boot within {seconds:g} s")

    def kill(self, jobs: Sequence[Job], more: str = "") -> None:
        """End the jobs and all that they began. `more` names files of IDs."""
        script = "sessions="
        for job in jobs:
            # A job that has only just been started has not written this yet.
            script += f"""
                until read -r id </rig/jobs/{job.number}.session; do
                    sleep 0.02
                done
                sessions="$sessions $id\""""
        if more:
            script += f'\nsessions="$sessions $(echo $(cat {more} || true))"'
        self.start(script + KILL_SESSIONS, title="ending jobs").wait()


class Job:
    """A command that has been started in a guest."""

    def __init__(self, agent: Agent, number: int, script: str) -> None:
        self.agent = agent
        self.number = number
        self.script = script
        self.outcome: Result | None = None

    def poll(self, seconds: float) -> Result | None:
        """Wait for the command to end. Return None if it does not in time."""
        deadline = time.monotonic() + seconds * self.agent.qemu.slowness
        while not self.outcome:
            left = deadline - time.monotonic()
            self.agent.read(min(left, LOOK_AGAIN_SECONDS))
            if left <= 0:
                break
        return self.outcome

    def running(self) -> bool:
        try:
            return not self.poll(0)
        except NodeCrashed:
            return False

    def result(self, seconds: float = 60) -> Result:
        """Wait for the command to end, with whatever status."""
        if result := self.poll(seconds):
            return result
        files = f"/rig/jobs/{self.number}"
        tail = self.agent.start(f"tail -qn 40 {files}.out {files}.err")
        so_far = tail.poll(10)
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
        if not self.agent.crashed:
            self.agent.kill([self])
            self.result()
