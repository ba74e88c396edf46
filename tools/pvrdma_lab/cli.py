# SPDX-License-Identifier: GPL-2.0-or-later
"""pvrdma-lab's command line."""

import argparse
import math
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from . import boot_files, doctor, machine, modules, session
from .guest import Node
from .host import GUEST_PACKAGES, LabError, require, say
from .lab import backend, lab
from .qemu import option

FAULTS = ("drop", "duplicate", "reorder", "corrupt", "delay")
TIMED_OUT = 124
LAB_FAILED = 125
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)

RUN_EPILOG = """\
Each guest sees the host's files, and can write to the current folder. The
command runs there as root, with PATH and these set:

  PVRDMA_RANK, PVRDMA_NODES         this node's number from 0, and how many
  PVRDMA_ADDRESS, PVRDMA_ADDRESSES  its IP address, and every node's by rank
  PVRDMA_DEVICE, PVRDMA_GID_INDEX   its RDMA device, and that address's GID

Nodes are named node0, node1 and so on, and "lab-rsh node1 COMMAND" runs a
command on another. The exit status is that of the first node to fail, 124 after
a time-out, or 125 if the lab itself failed."""


def _within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be from {least} to {most}, not {text}")
        return int(text)
    return number


def _assignment(text: str) -> tuple[str, str]:
    if not re.match(r"[\w-]+=", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    name, value = text.split("=", 1)
    return name, value


def _fault(text: str) -> tuple[str, str]:
    name, value = _assignment(text)
    try:
        rate = float(value)
    except ValueError:
        rate = math.nan
    if name not in FAULTS or not 0 <= rate <= 1:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not one of {', '.join(FAULTS)} with a rate from 0 "
            "to 1, such as drop=0.01")
    return f"fault-{name}", str(rate)


def _release(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+~-]*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"'{text}' is no kernel's release")
    return text


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise argparse.ArgumentTypeError(f"'{name}' is no variable's name")
    return name, value if equals else os.environ.get(name, "")


def _lab_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument
    add("-n", "--nodes", type=_within(1, 64), default=2, metavar="N",
        help="how many guests (default: 2)")
    add("-m", "--memory", type=_within(256, 1 << 22), default=1024,
        metavar="MIB", help="each guest's RAM (default: 1024)")
    add("--cpus", type=_within(1, 255), default=1, metavar="N",
        help="each guest's vCPUs (default: 1)")
    add("--mtu", type=_within(1280, 9000), default=1500, metavar="BYTES",
        help="of the guests' Ethernet; RDMA's follows (default: 1500)")
    add("--kernel", choices=boot_files.KERNELS,
        default=boot_files.USUAL_KERNEL,
        help="which of Debian 12's kernels (default: %(default)s)")
    add("--backend", choices=("local", "ethernet", "ibverbs", "rxe"),
        help="shared memory (the default), RoCEv2 frames, the host's adapter, "
        "or Soft-RoCE in the guest for comparison")
    add("--ibdev", metavar="NAME",
        help="the host's adapter; implies --backend ibverbs")
    add("--stock", action="store_true",
        help="do not preload the guest library, which adds inline data, UC, "
        "multicast, memory windows and more to the stock driver's verbs")
    add("--fault", type=_fault, action="append", default=[],
        metavar="KIND=RATE",
        help=f"{', '.join(FAULTS)}: do that to this share of all packets")
    add("--seed", type=_within(0, 1 << 31), default=0, metavar="N",
        help="for the faults (default: 0)")
    add("--property", type=_assignment, action="append", default=[],
        metavar="NAME=VALUE", help="any property of -device pvrdma")
    add("--capture", type=Path, metavar="FILE",
        help="write the traffic to a pcap file; implies --backend ethernet")
    add("--trace", action="append", default=[], metavar="PATTERN",
        help="log QEMU's trace events, such as 'rdma_*'; implies --logs .")
    add("--logs", type=Path, metavar="DIR",
        help="keep each guest's console and QEMU's messages as DIR/nodeN.log")
    add("-e", "--env", type=_variable, action="append", default=[],
        metavar="NAME[=VALUE]", help="set a variable, or pass on the host's")
    add("-t", "--timeout", type=_within(1, 1 << 30), metavar="SECONDS",
        help="a limit for booting and running together (default: none)")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pvrdma-lab", description="Stock Linux guests with working RDMA, "
        "on a host that needs no root, no KVM and no RDMA of its own.",
        epilog="Example: pvrdma-lab run --nodes 2 -- ./my-test")
    actions = parser.add_subparsers(dest="action", required=True)
    options = [_lab_options()]
    actions.add_parser(
        "run", parents=options, help="run a command in every guest",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT...]", epilog=RUN_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    actions.add_parser("shell", parents=options,
                       help="open a shell in every guest")
    actions.add_parser("demo", parents=options,
                       help="move verified data between two guests")
    actions.add_parser("doctor", help="say what is missing, and how to get it")
    actions.add_parser(
        "driver", help="build vmw_pvrdma.ko here, for a Debian 12 kernel",
    ).add_argument("release", nargs="?", type=_release,
                   default=os.uname().release,
                   help="the guest's uname -r (default: this machine's)")
    return parser


def _usage_error(args: argparse.Namespace) -> str | None:
    """Say what is wrong with this combination of options, if anything is."""
    if args.action == "run" and not session.split_command(args.command)[1]:
        return "give a command after --"
    if args.action == "shell" and not sys.stdin.isatty():
        return "shell needs a terminal: use run"
    if args.action == "demo" and args.nodes != 2:
        return "the demo has two nodes"
    if (args.backend == "ibverbs") != bool(args.ibdev):
        return "--backend ibverbs and --ibdev NAME go together"
    if args.capture and args.backend in ("local", "ibverbs"):
        return f"--capture sees no data with --backend {args.backend}"
    if args.fault and args.backend in ("rxe", "ibverbs"):
        return "--fault needs --backend local or ethernet"
    if args.property and args.backend == "rxe":
        return "--backend rxe has no properties"
    return None


def _default_backend(args: argparse.Namespace) -> str:
    if args.ibdev:
        return "ibverbs"
    if args.capture or args.action == "demo":
        return "ethernet"
    return "local"


def _nodes(args: argparse.Namespace) -> list[Node]:
    words = ["-no-reboot", *session.share(Path.cwd())]
    for pattern in args.trace:
        words += ["-trace", f"enable={option(pattern)}"]
    nodes = []
    for rank in range(args.nodes):
        properties = {"fault-seed": str(args.seed + rank)}
        properties.update(args.fault + args.property)
        node = Node(properties=properties, memory_mib=args.memory,
                    cpus=args.cpus, mtu=args.mtu, kernel=args.kernel,
                    arguments=tuple(words))
        nodes.append(backend(args.backend, node, args.ibdev))
    return nodes


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Exit, and ignore further signals so that the clean-up can finish."""
    for each in ENDING_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    if number == signal.SIGALRM:
        say("The time limit has passed")
        sys.exit(TIMED_OUT)
    sys.exit(128 + number)


def _use_lab(args: argparse.Namespace) -> int:
    # These steps can be slow the first time, so the time limit excludes them.
    doctor.qemu()
    boot_files.get(args.kernel)
    machine.accelerator()
    logs = args.logs or (Path.cwd() if args.trace else None)
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    signal.alarm(args.timeout or 0)
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin:/rig/bin"
    with lab(_nodes(args), logs=logs, capture=args.capture) as guests:
        environment = {"PATH": path, **dict(args.env)}
        if not (args.stock or args.action == "demo" or args.backend == "rxe"):
            session.preload_library(guests, environment)
        session.prepare(guests, Path.cwd(), environment)
        if args.action == "shell":
            return session.shell(guests)
        if args.action == "demo":
            return session.run(guests, [str(Path(__file__).with_name("demo"))])
        return session.run(guests, args.command)


def _build_driver(release: str) -> int:
    require(GUEST_PACKAGES)
    for module in modules.build(release, [modules.DRIVER]):
        print(shutil.copy(module, "."))
    return 0


def main() -> int:
    for each in ENDING_SIGNALS:
        signal.signal(each, _interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    parser = _parser()
    args = parser.parse_args()
    if args.action == "run" and args.command[:1] == ["--"]:
        del args.command[0]
    if "nodes" in args:
        args.backend = args.backend or _default_backend(args)
        if mistake := _usage_error(args):
            parser.error(mistake)
    try:
        if args.action == "doctor":
            return doctor.report()
        if args.action == "driver":
            return _build_driver(args.release)
        return _use_lab(args)
    except (LabError, OSError) as error:
        print(f"pvrdma-lab: {error}", file=sys.stderr)
        return LAB_FAILED
