# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's programs that the lab needs in a guest, whatever its root.

A guest with a root of the user's own gets copies of them in /rig/tools.
"""

from __future__ import annotations

import shlex
import shutil
from pathlib import Path

from .host import GUEST_LIBRARY, libraries_of, which
from .node import Node

PROGRAMS = ("modprobe", "rdma", "script")
IN_GUEST = "/rig/tools"


def path_of(program: str, node: Node) -> str:
    """Return the word that runs the program, which busybox cannot replace."""
    if node.root:
        return f"{IN_GUEST}/bin/{program}"
    return shlex.quote(str(which(program)))


def fill(folder: Path) -> None:
    """Each program runs through the host's loader, on the host's libraries."""
    for part in "bin", "lib":
        (folder / part).mkdir(parents=True)
    programs = [which(name) for name in PROGRAMS]
    libraries = libraries_of(programs)
    loader = next(path for path in libraries if path.name.startswith("ld-"))
    for path in (*programs, *libraries):
        shutil.copy(path, folder / "lib")
    for name in PROGRAMS:
        wrapper = folder / "bin" / name
        wrapper.write_text(
            f"#!/rig/busybox sh\nexec {IN_GUEST}/lib/{loader.name} "
            f'--library-path {IN_GUEST}/lib {IN_GUEST}/lib/{name} "$@"\n')
        wrapper.chmod(0o755)
    if GUEST_LIBRARY.exists():
        shutil.copy(GUEST_LIBRARY, folder)
