# SPDX-License-Identifier: GPL-2.0-or-later
"""A user's command in every guest of a lab."""

from __future__ import annotations

import contextlib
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
from .host import say
from .lab import Lab

# After one node has failed, its peers may be waiting for it in vain.
GRACE_SECONDS = 10
# A node that has been restarted has no command whose end would tell of its own.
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
        self.is_open = True
        self._label = f"[{guest.name}] ".encode()
        # Our own copy stays open when another thread crashes the guest.
        self._channel = guest.qemu.channels[channel].dup()
        self._sink = sink
        self._mark = mark
        self._partial = b""

    def fileno(self) -> int:
        return self._channel.fileno()

    def _show(self, line: bytes) -> None:
        self._sink.write(self._label + line + b"\n")
        self._sink.flush()

    def relay(self) -> None:
        """Show the whole lines that have arrived, and look for the mark."""
        data = self._channel.recv(1 << 16)
        self.is_open = bool(data)
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            text, mark, status = line.partition(self._mark)
            if text or not mark:
                self._show(text)
            if mark:
                self.status = int(status)

    def close(self) -> None:
        if self._partial:
            self._show(self._partial)
        self._channel.close()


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
        # env itself would take a program such as ./a=b for a variable.
        line = shlex.join(["env", *variables, "/bin/sh", "-c", 'exec "$@"',
                           "pvrdma-lab", *command])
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
            self.agent.start(self._script)

    @property
    def status(self) -> int | None:
        """The command has a status once both of its streams have told it."""
        output, errors = self.streams
        return None if errors.status is None else output.status

    def was_crashed(self) -> bool:
        return self.agent.crashed and not any(stream.is_open
                                              for stream in self.streams)


def _relay(lab: Lab, commands: Sequence[_Command]) -> None:
    """Show what arrives for a short while, and notice a guest that ends."""
    streams = [stream for command in commands for stream in command.streams
               if stream.is_open]
    readable, _, _ = select.select(streams, [], [], LOOK_AGAIN_SECONDS)
    for stream in readable:
        stream.relay()
    # What a guest has said before its end is shown first.
    talking = {command.guest for command in commands
               if any(stream in readable for stream in command.streams)}
    for guest in lab:
        if guest.state == "ended" and guest not in talking:
            raise guest.qemu.failure("the guest has ended")


def _await(lab: Lab, commands: Sequence[_Command]) -> int:
    running = list(commands)
    status, deadline = 0, 0.0
    while running:
        if status and time.monotonic() > deadline:
            say("Stopping " + ", ".join(each.guest.name for each in running))
            break
        _relay(lab, commands)
        for command in list(running):
            if command.status is not None:
                running.remove(command)
                lab.barriers.note_finished(command.guest)
            elif command.was_crashed():
                running.remove(command)
                lab.barriers.excuse(command.guest)
                say(f"{command.guest} was crashed on purpose")
            else:
                continue
            if command.status:
                say(f"{command.guest} failed with status {command.status}")
                if not status:
                    status = command.status
                    deadline = time.monotonic() + GRACE_SECONDS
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
                stream.close()
