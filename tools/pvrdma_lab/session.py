# SPDX-License-Identifier: GPL-2.0-or-later
"""A user's command in every guest of a lab."""

from __future__ import annotations

import contextlib
import math
import os
import re
import secrets
import select
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import BinaryIO

from .agent import NodeCrashed
from .guest import Guest
from .host import LabError, say
from .lab import Lab

# After one node has failed, its peers may be waiting for it in vain.
GRACE_SECONDS = 10
# Nothing arrives on a command's streams to say that its guest was crashed.
LOOK_AGAIN_SECONDS = 0.2


def split_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """As in a shell, words like NAME=VALUE before a command set variables."""
    variables, command = [], list(words)
    while command and re.match(r"[A-Za-z_]\w*=", command[0], re.ASCII):
        variables.append(command.pop(0))
    return variables, command


class _Stream:
    """A command's standard output or error, on its way to our own.

    A process that the command leaves running may keep it open. So the guest
    reports the command's end by printing a random mark and the exit status.
    """

    def __init__(self, guest: Guest, channel: str, sink: BinaryIO,
                 mark: bytes) -> None:
        self.status: int | None = None
        self._guest = guest
        self._channel = guest.qemu.channels[channel]
        self._sink = sink
        self._mark = mark
        self._partial = b""

    def fileno(self) -> int:
        return self._channel.fileno()

    def _show(self, line: bytes) -> None:
        self._sink.write(b"[%s] %s\n" % (self._guest.name.encode(), line))
        self._sink.flush()

    def relay(self) -> None:
        """Show the whole lines that have arrived, and look for the mark."""
        data = self._channel.recv(1 << 16)
        if not data:
            raise self._guest.qemu.failure("the guest has ended")
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            text, mark, status = line.partition(self._mark)
            if text or not mark:
                self._show(text)
            if mark:
                self.status = int(status)

    def finish(self) -> None:
        if self._partial:
            self._show(self._partial)


def _pass_input_on(channel: socket.socket) -> None:
    """Whatever goes wrong, the command sees the end of its input."""
    # A lab in the background of a terminal would be stopped for reading it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with channel, contextlib.suppress(OSError):
        with contextlib.suppress(OSError):
            while data := os.read(sys.stdin.fileno(), 1 << 16):
                channel.sendall(data, socket.MSG_NOSIGNAL)
        channel.shutdown(socket.SHUT_WR)


class _Command:
    """The user's command in one guest."""

    def __init__(self, guest: Guest, words: Sequence[str],
                 with_input: bool) -> None:
        self.guest = guest
        self.agent = guest.agent
        mark = secrets.token_hex(16)
        self.streams = [
            _Stream(guest, "output", sys.stdout.buffer, mark.encode()),
            _Stream(guest, "errors", sys.stderr.buffer, mark.encode())]
        variables, command = split_command(words)
        # env itself would take a program such as ./a=b for a variable. With a
        # session of its own, a script's "kill 0" spares the processes below.
        line = shlex.join(["setsid", "env", *variables, "/bin/sh", "-c",
                           'exec "$@"', "pvrdma-lab", *command])
        reading = ""
        if with_input:
            # A port can be opened only once, so /dev/stdin must be a pipe.
            reading = """
                mkfifo /rig/input
                cat /rig/input.port >/rig/input &
                exec </rig/input"""
            threading.Thread(target=_pass_input_on, daemon=True,
                             args=[guest.qemu.channels["input"].dup()]).start()
        self._script = f"""{reading}
            . /rig/environment
            set +e
            {{
                {{
                    {line}
                    status=$?
                    echo {mark}$status
                    echo {mark}$status >&2
                }} 2>&3 3>&- | cat >/rig/output.port 3>&-
            }} 3>&1 | cat >/rig/errors.port"""

    def start(self) -> None:
        # A command that has started sooner may have crashed this guest.
        with contextlib.suppress(NodeCrashed):
            self._job = self.agent.start(self._script)

    @property
    def status(self) -> int | None:
        """The command has a status once both of its streams have told it."""
        output, errors = self.streams
        return None if errors.status is None else output.status

    def check_not_lost(self) -> None:
        """Call this when its streams are quiet, and have told no status."""
        if self._job.running() or self.agent.crashed:
            return
        if not select.select(self.streams, [], [], GRACE_SECONDS)[0]:
            raise LabError(f"{self.guest}: the command has killed the "
                           "processes that pass on its output and status")


def _relay(commands: Sequence[_Command]) -> list[_Command]:
    """Show what arrives for a short while, and return the quiet commands."""
    streams = [stream for command in commands for stream in command.streams]
    readable, _, _ = select.select(streams, [], [], LOOK_AGAIN_SECONDS)
    for stream in readable:
        stream.relay()
    return [command for command in commands
            if not set(command.streams) & set(readable)]


def _is_over(lab: Lab, command: _Command, is_quiet: bool) -> bool:
    guest = command.guest
    if command.status is not None:
        lab.barriers.note_finished(guest)
        if command.status:
            say(f"{guest} failed with status {command.status}")
        return True
    # What a guest has said before its crash is shown first.
    if is_quiet and command.agent.crashed:
        lab.barriers.excuse(guest)
        say(f"{guest} was crashed on purpose")
        return True
    if is_quiet:
        command.check_not_lost()
    return False


def _await(lab: Lab, commands: Sequence[_Command]) -> int:
    running = list(commands)
    status = 0
    deadline = math.inf
    while running:
        quiet = _relay(commands)
        for command in list(running):
            if _is_over(lab, command, command in quiet):
                running.remove(command)
                status = status or command.status or 0
        # If all that are left are paused, no command is there to resume them.
        if status or all(each.guest.state == "paused" for each in running):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        else:
            deadline = math.inf
        if running and time.monotonic() > deadline:
            say("Stopping " + ", ".join(each.guest.name for each in running))
            break
    return status


def run(lab: Lab, words: Sequence[str]) -> int:
    """Return the status of the first node to fail, or 0."""
    with_input = len(lab) == 1 and sys.stdin is not None
    commands = [_Command(guest, words, with_input) for guest in lab]
    try:
        for command in commands:
            command.start()
        return _await(lab, commands)
    finally:
        for command in commands:
            for stream in command.streams:
                stream.finish()
