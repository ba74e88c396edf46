# SPDX-License-Identifier: GPL-2.0-or-later
"""The linters, over every file of ours that git knows or could add."""

from __future__ import annotations

import sys

from pvrdma_lab.host import BUILD, CHECKOUT, Command, LabError, run

from . import build
from .prerequisites import install
from .suites import Tally


def _commands() -> dict[str, Command]:
    names = run(["git", "ls-files", "--cached", "--others",
                 "--exclude-standard"], cwd=CHECKOUT).splitlines()
    first_lines = {name: (CHECKOUT / name).read_bytes().split(b"\n")[0]
                   for name in names if (CHECKOUT / name).is_file()}

    def files(suffixes: tuple[str, ...], shebang: bytes = b"\0") -> list[str]:
        """Choose files by their suffix, or by how their #! line ends."""
        names = []
        for name, line in first_lines.items():
            is_script = line.startswith(b"#!") and line.endswith(shebang)
            if is_script or name.endswith(suffixes):
                names.append(name)
        return names

    checkpatch = build.source_tree() / "scripts/checkpatch.pl"
    return {
        "checkpatch": [checkpatch, "--no-tree", "--strict", "--terse", "-q",
                       "--no-summary", "-f", *files((".c", ".h"))],
        "layers": [sys.executable, "-B", "tools/rig/layers.py"],
        "shellcheck": ["shellcheck", *files((".sh",), b"sh")],
        "flake8": [sys.executable, "-m", "flake8", "--max-line-length=80",
                   *files((".py",), b"python3 -B")],
        "mypy": [sys.executable, "-m", "mypy", "--strict",
                 f"--cache-dir={BUILD}/mypy", "tools/pvrdma_lab", "tools/rig",
                 "tools/pvrdma-lab", "bench"],
        "manual": [sys.executable, "-B", "-m", "rig", "manual"],
    }


def lint() -> Tally:
    install("lint")
    tally = Tally()
    for name, command in _commands().items():
        try:
            lines = run(command, cwd=CHECKOUT).splitlines(keepends=True)
            # checkpatch's warnings leave its status at 0.
            complaints = "".join(line for line in lines if "WARNING" in line)
        except LabError as error:
            complaints = f"{error}\n"
        print(f"{complaints}{'not ok' if complaints else 'ok'} {name}")
        tally["failed" if complaints else "passed"] += 1
    return tally
