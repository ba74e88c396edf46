# SPDX-License-Identifier: GPL-2.0-or-later
"""A user's command, or shell, in the guests of a lab."""

import contextlib
import os
import re
import secrets
import select
import shlex
import shutil
import sys
import termios
import time
import tty
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from . import machine
from .guest import IPV4_GID, Guest
from .host import GUEST_LIBRARY, say

# The tag of the 9p share that holds the user's folder
WORK = "work"
# LD_PRELOAD cannot name a path with a space in it, so a guest has a copy here.
LIBRARY_COPY = f"/rig/{GUEST_LIBRARY.name}"
# After one node has failed, its peers may be waiting for it in vain.
GRACE_SECONDS = 10
NEXT_NODE_KEY = b"\x1d"     # Ctrl-]


def share(folder: Path) -> list[str]:
    """Return QEMU's options that share the folder which `prepare` mounts."""
    if folder != folder.parent:
        return machine.share(WORK, folder, writable=True)
    say("The current folder is /, so nothing that a guest writes is kept")
    return []


def preload_library(guests: Sequence[Guest],
                    environment: dict[str, str]) -> None:
    """Add the guest library to the environment, after the user's own."""
    if not GUEST_LIBRARY.exists():
        say(f"Going on as with --stock, since there is no {GUEST_LIBRARY}: "
            "run make")
        return
    for guest in guests:
        guest.run(f"cp {shlex.quote(str(GUEST_LIBRARY))} {LIBRARY_COPY}")
    users_own = environment.get("LD_PRELOAD", "")
    environment["LD_PRELOAD"] = f"{users_own} {LIBRARY_COPY}".lstrip()


def prepare(guests: Sequence[Guest], folder: Path,
            environment: Mapping[str, str]) -> None:
    """Give each guest the folder, its peers' names, and /rig/environment."""
    hosts = "".join(f"{guest.ip} {guest.name}\n" for guest in guests)
    place = shlex.quote(str(folder))
    jobs = []
    for guest in guests:
        variables = {
            "PVRDMA_RANK": str(guest.rank),
            "PVRDMA_NODES": str(len(guests)),
            "PVRDMA_ADDRESS": guest.ip,
            "PVRDMA_ADDRESSES": " ".join(peer.ip for peer in guests),
            "PVRDMA_DEVICE": guest.device,
            "PVRDMA_GID_INDEX": str(IPV4_GID),
            "OMPI_MCA_plm_rsh_agent": "lab-rsh",
            **environment}
        exports = "".join(f"export {name}={shlex.quote(value)}\n"
                          for name, value in variables.items())
        jobs.append(guest.start(f"""
            printf %s {shlex.quote(f"{exports}cd {place}")} >/rig/environment
            rm -f /etc/hosts
            printf '127.0.0.1 localhost\\n{hosts}' >/etc/hosts
            mkdir -p {place}
            [ {place} = / ] || mount -t 9p {WORK} {place} \\
                -o trans=virtio,version=9p2000.L,msize=512000,cache=mmap
            . /rig/environment
            /rig/busybox nc -ll -p 514 -e /bin/sh >/dev/null 2>&1 &"""))
    for job in jobs:
        job.wait()


def _receive(guest: Guest) -> bytes:
    data = guest.qemu.channels["output"].recv(1 << 16)
    if not data:
        raise guest.qemu.failure("the guest has ended")
    return data


def split_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """As in a shell, words like NAME=VALUE before a command set variables."""
    variables, command = [], list(words)
    while command and re.match(r"[A-Za-z_]\w*=", command[0], re.ASCII):
        variables.append(command.pop(0))
    return variables, command


class _Command:
    """The user's command in one guest.

    A process that it leaves running may keep its output open. So the guest
    reports the command's end by printing a random mark and the exit status.
    """

    def __init__(self, guest: Guest, words: Sequence[str]) -> None:
        self.guest = guest
        self.status: int | None = None
        self._mark = secrets.token_hex(16).encode()
        self._partial = b""
        variables, command = split_command(words)
        # env itself would take a program such as ./a=b for a variable.
        line = shlex.join(["env", *variables, "/bin/sh", "-c", 'exec "$@"',
                           "pvrdma-lab", *command])
        guest.start(f"""
            . /rig/environment
            set +e
            {{
                {line}
                echo {self._mark.decode()}$?
            }} 2>&1 | cat >/rig/output.port""")

    def fileno(self) -> int:
        return self.guest.qemu.channels["output"].fileno()

    def _show(self, line: bytes) -> None:
        sys.stdout.buffer.write(b"[%s] %s\n" % (self.guest.name.encode(), line))
        sys.stdout.flush()

    def relay(self) -> None:
        """Show the whole lines that have arrived, and look for the mark."""
        data = self._partial + _receive(self.guest)
        *lines, self._partial = data.split(b"\n")
        for line in lines:
            text, mark, status = line.partition(self._mark)
            if text or not mark:
                self._show(text)
            if mark:
                self.status = int(status)

    def finish(self) -> None:
        if self._partial:
            self._show(self._partial)


def run(guests: Sequence[Guest], words: Sequence[str]) -> int:
    """Return the status of the first node to fail, or 0."""
    commands = [_Command(guest, words) for guest in guests]
    status, deadline = 0, 0.0
    try:
        while running := [each for each in commands if each.status is None]:
            left = deadline - time.monotonic() if deadline else None
            if left is not None and left <= 0:
                names = [each.guest.name for each in running]
                say("Stopping " + ", ".join(names))
                break
            readable, _, _ = select.select(commands, [], [], left)
            for command in readable:
                command.relay()
                if command.status and command in running:
                    say(f"{command.guest.name} failed with status "
                        f"{command.status}")
                    if not status:
                        status = command.status
                        deadline = time.monotonic() + GRACE_SECONDS
    finally:
        for command in commands:
            command.finish()
    return status


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    usual = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, usual)


def shell(guests: Sequence[Guest]) -> int:
    """Open a shell in each guest, and show one of them at a time.

    Leaving the shell that is shown ends them all.
    """
    size = shutil.get_terminal_size()
    command = f"stty rows {size.lines} cols {size.columns}; exec bash --norc"
    script = f"""
        . /rig/environment
        export TERM={shlex.quote(os.environ.get("TERM", "dumb"))}
        export PS1='\\h:\\w# '
        script -qec '{command}' /dev/null <>/rig/output.port >&0"""
    jobs = [guest.start(script) for guest in guests]
    say("Ctrl-] goes to the next node, and exit ends them all")
    rank = 0
    with _raw_terminal():
        while True:
            channel = guests[rank].qemu.channels["output"]
            ready = select.select([sys.stdin.fileno(), channel.fileno()],
                                  [], [], 0.1)[0]
            if channel.fileno() in ready:
                sys.stdout.buffer.write(_receive(guests[rank]))
                sys.stdout.flush()
            elif not jobs[rank].running():
                return jobs[rank].result().status
            if sys.stdin.fileno() in ready:
                typed = os.read(sys.stdin.fileno(), 4096)
                if typed == NEXT_NODE_KEY:
                    rank = (rank + 1) % len(guests)
                    typed = b"\x0c"     # Ctrl-L makes bash draw its prompt.
                guests[rank].qemu.channels["output"].sendall(typed)
