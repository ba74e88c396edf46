# SPDX-License-Identifier: GPL-2.0-or-later
"""Builds the manual with Sphinx, and installs it."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

from pvrdma_lab.host import BUILD, CHECKOUT, HOST_RELEASE, needs, run, say

from . import build
from .prerequisites import install

SOURCE = CHECKOUT / "docs"
# Sphinx copies its scripts and styles from these folders of Debian's.
THEMES = ("/usr/share/sphinx/themes/basic/static",
          "/usr/lib/python3/dist-packages/alabaster/static")


def theme_files() -> list[Path]:
    return [path for folder in THEMES for path in Path(folder).iterdir()]


def _write_html(folder: Path) -> None:
    build.check_source()
    install("manual")
    tree = build.source_tree()
    # The QMP reference is written by QEMU's extension, with QEMU's parser.
    env = {"PYTHONPATH": f"{tree}/docs/sphinx:{tree}/scripts",
           "PYTHONDONTWRITEBYTECODE": "1"}
    # A Sphinx that we have not tried may well have warnings of its own.
    strict = ["-W", "--keep-going"] if HOST_RELEASE else []
    # Sphinx's saved state holds this machine's paths, and would keep a second
    # build from repeating a warning.
    with tempfile.TemporaryDirectory() as state:
        run(["sphinx-build", "-q", *strict, "-d", state, SOURCE, folder],
            env=env)


def manual() -> None:
    folder = BUILD / "manual"
    shutil.rmtree(folder, ignore_errors=True)
    _write_html(folder)
    say(f"Wrote {folder}/index.html")


def install_into(folder: Path) -> None:
    """Install the manual, and the README and changelog that link to it."""
    if HOST_RELEASE or not needs.missing_programs(("sphinx-build",)):
        _write_html(folder)
        suffix = ".html"
    else:
        say("Installing the manual as text, since its HTML needs sphinx-build")
        shutil.copytree(SOURCE, folder, dirs_exist_ok=True,
                        ignore=shutil.ignore_patterns("conf.py"))
        suffix = ".rst"
    for name in "README.md", "CHANGELOG.md":
        text = (CHECKOUT / name).read_text()
        (folder / name).write_text(
            re.sub(r"\(docs/(\S+?)\.rst\)", rf"(\1{suffix})", text))
    shutil.copy(CHECKOUT / "COPYING", folder)
