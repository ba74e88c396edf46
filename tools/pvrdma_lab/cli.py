# SPDX-License-Identifier: GPL-2.0-or-later
"""pvrdma-lab: carries out what its command line says."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path
from types import FrameType

from . import (boot_files, doctor, head_start, machine, modules, options,
               session, shell)
from .host import GUEST_PACKAGES, LabError, require, say
from .lab import Lab

TIMED_OUT = 124
LAB_FAILED = 125
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Exit, and ignore further signals so that the clean-up can finish."""
    for each in ENDING_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    if number == signal.SIGALRM:
        say("The time limit has passed")
        sys.exit(TIMED_OUT)
    sys.exit(128 + number)


def _described_lab(args: argparse.Namespace) -> Lab:
    environment = dict(args.env)
    if not args.root:
        path = os.environ.get("PATH", os.defpath)
        environment.setdefault("PATH", f"{path}:/usr/sbin:/sbin:/rig/bin")
    return Lab(options.nodes(args), writable=dict(args.rw),
               environment=environment,
               library=not args.stock and args.action != "demo",
               logs=args.logs or (Path.cwd() if args.trace else None),
               capture=args.capture)


def _act(lab: Lab, args: argparse.Namespace) -> int:
    if args.action == "shell":
        return shell.run(lab)
    if args.action == "demo":
        # Another root has no copy of the script.
        script = Path(__file__).with_name("demo").read_text()
        return session.run(lab, ["/bin/sh", "-c", script])
    return session.run(lab, args.command)


def _use_lab(args: argparse.Namespace) -> int:
    lab = _described_lab(args)
    # These steps can be slow the first time, so the time limit excludes them.
    doctor.qemu()
    for node in lab.nodes:
        if isinstance(node.kernel, str):
            head_start.get(boot_files.get(node.kernel), node)
        else:
            boot_files.busybox()
    machine.accelerator()
    signal.alarm(args.timeout or 0)
    with lab:
        status = _act(lab, args)
        signal.alarm(0)
        if status:
            lab.explain()
    return status


def _build_driver(release: str) -> int:
    require(GUEST_PACKAGES)
    for module in modules.build(release, [modules.DRIVER]):
        print(shutil.copy(module, "."))
    return 0


def main() -> int:
    for each in ENDING_SIGNALS:
        signal.signal(each, _interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    args = options.parse()
    try:
        if args.action == "doctor":
            return doctor.report()
        if args.action == "driver":
            return _build_driver(args.release)
        return _use_lab(args)
    except (LabError, OSError) as error:
        print(f"pvrdma-lab: {error}", file=sys.stderr)
        return LAB_FAILED
