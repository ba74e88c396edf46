# SPDX-License-Identifier: GPL-2.0-or-later
"""Checks the layers that docs/architecture.rst describes.

In the device, each folder may include only certain headers, and calls go one
way. In the tools, the lab may not import the rig.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

PUBLIC = "include/hw/rdma"
FOR_ALL = [f"{PUBLIC}/{name}.h" for name in
           ("adapter-node", "cm-thread", "compat", "prefix", "rdma",
            "socket-address", "stream", "trace", "types", "wake")]
BACKEND = f"{PUBLIC}/backend.h"
FRONTEND = f"{PUBLIC}/frontend.h"
ROCE = f"{PUBLIC}/roce.h"
VERBS = [f"{PUBLIC}/verbs.h", f"{PUBLIC}/gid-map.h"]
MONITOR = f"{PUBLIC}/monitor.h"

# Besides its own headers, each folder may include these headers or folders.
MAY_INCLUDE: dict[str, list[str]] = {
    "hw/rdma": [*FOR_ALL, BACKEND, FRONTEND],
    "hw/rdma/inspect": [*FOR_ALL, MONITOR, "hw/rdma"],
    "hw/rdma/migration": [*FOR_ALL, "hw/rdma"],
    "hw/rdma/roce": [*FOR_ALL, BACKEND, ROCE, "hw/rdma/roce/link/link.h"],
    "hw/rdma/roce/host": [*FOR_ALL, "hw/rdma/roce/link/link.h",
                          "hw/rdma/roce/link/record.h"],
    "hw/rdma/roce/link": [*FOR_ALL, BACKEND, ROCE, "hw/rdma/roce/wire"],
    "hw/rdma/roce/wire": [f"{PUBLIC}/types.h"],
    "hw/rdma/verbs": [*FOR_ALL, BACKEND, ROCE, *VERBS],
    "hw/rdma/verbs/cm": [*FOR_ALL, ROCE, "hw/rdma/verbs/adapter.h"],
    "hw/rdma/vmw": [*FOR_ALL, FRONTEND, MONITOR, ROCE, *VERBS],
    PUBLIC: [],
}
# These headers from outside the project may be included by those folders only.
ONLY_FOR = {"infiniband/": ["hw/rdma/verbs"],
            "rdma/rdma_cma.h": ["hw/rdma", "hw/rdma/verbs/cm",
                                "hw/rdma/roce/host"],
            "hw/pci/": ["hw/rdma/vmw"]}

# Without its library, a file of this name replaces others and has their names.
STAND_IN = "absent.c"

LAB = "tools/pvrdma_lab"
LAB_COMMAND = "tools/pvrdma-lab"

COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|"(?:\\.|[^"\\])*"', re.S)
# QEMU's style starts a definition at the margin, and a body on the next line.
FUNCTION = re.compile(r"^(?!static)\w[\w *]*?(\w+)\([^;{]*\)\n\{", re.M)
TABLE = re.compile(r"^const [\w *]*?(\w+)(?:\[\w*\])? =", re.M)


def _header_path(source: Path, name: str) -> str:
    """Return our header's path in the checkout, or another's name as it is."""
    if name.startswith("hw/rdma/"):
        return f"include/{name}"
    beside = os.path.normpath(source.parent / name)
    return beside if os.path.exists(beside) else name


def _may_include(folder: str, header: str) -> bool:
    for prefix, owners in ONLY_FOR.items():
        if header.startswith(prefix):
            return folder in owners
    if not header.startswith((PUBLIC, "hw/rdma/")):
        return True
    allowed = [folder] + MAY_INCLUDE[folder]
    return header in allowed or os.path.dirname(header) in allowed


def check_includes(source: Path) -> list[str]:
    folder = str(source.parent)
    if folder not in MAY_INCLUDE:
        return [f"{source}: {Path(__file__).name} has no rule for its folder"]
    names = re.findall(r'^#include ["<](.*)[">]', source.read_text(), re.M)
    return [f"{source}: {folder} may not include {name}" for name in names
            if not _may_include(folder, _header_path(source, name))]


def check_calls(sources: list[Path]) -> list[str]:
    """Look for a circle of calls. Taking a function's address is a call."""
    code = {str(path): COMMENT_OR_STRING.sub("", path.read_text())
            for path in sources}
    home = {name: path for path, text in code.items()
            for name in FUNCTION.findall(text) + TABLE.findall(text)}
    uses: dict[str, set[str]] = {}
    for path, text in code.items():
        words = set(re.findall(r"\w+", text)) & home.keys()
        uses[path] = {home[word] for word in words} - {path}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        return ["calls go in a circle: " + " <- ".join(error.args[1])]
    return []


def _imported_modules(source: Path) -> list[str]:
    modules = []
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            modules += [prefix + alias.name for alias in node.names]
    return modules


def check_lab_imports(source: Path) -> list[str]:
    """The lab is installed without the rig, so it must work without it."""
    return [f"{source}: the lab may not import {module}"
            for module in _imported_modules(source)
            if "rig" in module.split(".")]


def main() -> int:
    """Check the checkout that is the current folder."""
    device = [*Path("hw/rdma").rglob("*.[ch]"), *Path(PUBLIC).glob("*.h")]
    device.sort()
    complaints = []
    for path in device:
        complaints += check_includes(path)
    complaints += check_calls([path for path in device if path.suffix == ".c"
                               and path.name != STAND_IN])
    for path in Path(LAB_COMMAND), *sorted(Path(LAB).rglob("*.py")):
        complaints += check_lab_imports(path)
    for line in complaints:
        print(line)
    return int(bool(complaints))


if __name__ == "__main__":
    sys.exit(main())
