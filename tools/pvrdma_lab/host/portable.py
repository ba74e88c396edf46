# SPDX-License-Identifier: GPL-2.0-or-later
"""Makes programs run on libraries of their own, whatever the system around.

Each gets a script that starts it through the loader that came with it. All
paths are relative, so the folder can be moved, or mounted in a guest.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from . import libraries_of

# A program that a script has taken the place of has this suffix.
MOVED = ".elf"


def write_starter(script: Path, program: Path, libraries: Path) -> None:
    """`libraries` is the folder that has the loader and the libraries."""
    loader = next(libraries.glob("ld-linux*"))

    def near(path: Path) -> str:
        return f'"${{0%/*}}/{os.path.relpath(path, script.parent)}"'

    # The loader puts the program's folder in the place of $ORIGIN.
    search = f"'$ORIGIN/{os.path.relpath(libraries, program.parent)}'"
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f"#!/bin/sh\nexec {near(loader)} --library-path {search} "
                      f'--argv0 "$0" {near(program)} "$@"\n')
    script.chmod(0o755)


def copy_programs(programs: Iterable[Path], scripts: Path,
                  files: Path) -> set[Path]:
    """Copy the host's programs, and return all that have been copied."""
    programs = list(programs)
    copied = {*programs, *libraries_of(programs)}
    files.mkdir(parents=True, exist_ok=True)
    for path in copied:
        shutil.copy(path, files)
    for program in programs:
        write_starter(scripts / program.name, files / program.name, files)
    return copied


def _needs_loader(path: Path) -> bool:
    if not path.is_file() or ".so" in path.name or path.suffix == MOVED:
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b"\x7fELF") and b"/ld-linux" in start


def adapt_tree(root: Path, libraries: Path) -> None:
    """Put a script in the place of every program in an unpacked tree."""
    root = root.resolve()
    programs = {path: path.resolve() for path in root.rglob("*")
                if path.resolve().is_relative_to(root) and _needs_loader(path)}
    for program in set(programs.values()):
        program.rename(f"{program}{MOVED}")
    for path, program in programs.items():
        path.unlink(missing_ok=True)
        write_starter(path.parent.resolve() / path.name,
                      Path(f"{program}{MOVED}"), libraries.resolve())
