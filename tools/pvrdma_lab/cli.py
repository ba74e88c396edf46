# SPDX-License-Identifier: GPL-2.0-or-later
"""pvrdma-lab: carries out what its command line says."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import FrameType

from . import (boot_files, doctor, guest_root, head_start, machine, modules,
               needs, options, session, shell)
from .architecture import HOST
from .host import BUNDLED, CHECKOUT, LabError, say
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
    nodes = options.nodes(args)
    if BUNDLED and args.action == "demo" and not needs.host_can_run_demo():
        say("The demo uses the bundle's own rdma-core, as the host lacks it")
        nodes = [replace(node, root=node.root or CHECKOUT / "demo-root")
                 for node in nodes]
    elif not args.root and not needs.provider():
        say(f"Programs may find no RDMA device, since {needs.RDMA_CORE_ADVICE}")
    path = os.environ.get("PATH", os.defpath)
    return Lab(nodes, writable=dict(args.rw), environment=dict(args.env),
               path=f"{path}:/usr/sbin:/sbin",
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
    for node in lab.nodes:
        arch = node.architecture
        doctor.qemu(arch)
        if isinstance(node.kernel, str):
            head_start.get(boot_files.get(node.kernel, arch), node)
        else:
            boot_files.busybox(arch)
        if arch != HOST:
            guest_root.get(arch)
        machine.accelerator(arch)
    signal.alarm(args.timeout or 0)
    with lab:
        status = _act(lab, args)
        signal.alarm(0)
        if status:
            lab.explain()
    return status


def _build_driver(release: str) -> int:
    needs.check_for_boot_files()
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
            return doctor.report(args.ibdev)
        if args.action == "driver":
            return _build_driver(args.release)
        return _use_lab(args)
    except (LabError, OSError) as error:
        print(f"pvrdma-lab: {error}", file=sys.stderr)
        return LAB_FAILED
