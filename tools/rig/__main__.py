# SPDX-License-Identifier: GPL-2.0-or-later
"""The Makefile's targets. Each does its own set-up."""

import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from pvrdma_lab import boot_files, places
from pvrdma_lab.host import BUILD, CHECKOUT, LabError, run

from . import bench, build, checkout, checks, fuzz, lint, package, workloads
from .prerequisites import install
from .suites import Tally, summary


def _hand_back() -> None:
    """After sudo, give build/ back, so that its owner's next make works."""
    if not os.geteuid() and "SUDO_UID" in os.environ and BUILD.exists():
        run(["chown", "-R", f"--reference={CHECKOUT}", BUILD])


def _demo() -> None:
    install("build", "guest")
    build.build()
    _hand_back()
    os.execv(CHECKOUT / "tools/pvrdma-lab", ["pvrdma-lab", "demo"])


def _install() -> None:
    package.install_into(Path(os.environ.get("DESTDIR") or "/"),
                         Path(os.environ["PREFIX"]))


def _clean() -> None:
    if BUILD.exists():
        shutil.rmtree(BUILD)


def _help() -> None:
    for name, (_, purpose) in TARGETS.items():
        if purpose:
            print(f"make {name:14} {purpose}")


TARGETS: dict[str, tuple[Callable[[], object], str]] = {
    "all": (build.build, "build/qemu-system-x86_64 [QEMU_SRC=DIR]"),
    "demo": (_demo, "two stock guests move verified data"),
    "check": (checks.check, "the tests [SUITES='qtest system ...']"),
    "check-long": (checks.check_long, "the tests that take hours [SUITES=...]"),
    "check-libvirt": (checks.check_libvirt, "two domains under libvirtd"),
    "lint": (lint.lint, "checkpatch, shellcheck, flake8, mypy and docutils"),
    "bench": (bench.bench, "speed, beside rxe's and the machine's [PARTS=...]"),
    "fuzz": (fuzz.fuzz, "each fuzzer for a while [FUZZ_SECONDS=900]"),
    "coverage": (checks.coverage, "the lines that the qtests reach"),
    "install": (_install, "QEMU, lab, library and manual [PREFIX DESTDIR]"),
    "deb": (package.deb, "the same as a Debian package, in build/"),
    "patches": (package.patches, "patch series for QEMU, in build/patches/"),
    "clean": (_clean, "remove build/"),
    "help": (_help, ""),
    # suites.as_host() runs these inside a guest, and make help omits them.
    "adapter-check": (checks.adapter_check, ""),
    "adapter-check-long": (checks.adapter_check_long, ""),
    "adapter-qtests": (checks.adapter_qtests, ""),
    "adapter-libvirt": (checks.adapter_libvirt, ""),
    "adapter-bench": (bench.adapter, ""),
}


def _check_places(target: str) -> None:
    """Refuse now what would fail after minutes of installing and building."""
    whole_suite = target in ("check", "check-long")
    tests = whole_suite or target in ("check-libvirt", "bench", "coverage")
    guests = tests or target == "demo"
    if not guests and target not in ("all", "install", "deb", "fuzz"):
        return
    checkout.check_for_qemu()
    megabytes = {build.QEMU: 600}
    if guests:
        places.check_for_modules()
        usual_root = boot_files.root_of(boot_files.USUAL_KERNEL)
        megabytes[usual_root] = boot_files.MEGABYTES
    if tests:
        checkout.check_for_tests()
    if whole_suite:
        megabytes[build.QTEST] = 300
        smb_root = boot_files.root_of(workloads.SMB_KERNEL)
        megabytes[smb_root] = boot_files.MEGABYTES
    places.check_room(megabytes)


def main() -> int:
    try:
        # The Makefile has held Ctrl-C back until now.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        target = sys.argv[1]
        _check_places(target)
        action, _ = TARGETS[target]
        result = action()
    except (LabError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        _hand_back()
    if isinstance(result, type(Tally())):
        if result["skipped"]:
            print(f"{result['skipped']} skipped, for the reasons given above")
        print(summary(result))
        return int(bool(result["failed"]))
    return 0


sys.exit(main())
