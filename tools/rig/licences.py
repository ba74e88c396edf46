# SPDX-License-Identifier: GPL-2.0-or-later
"""The licence of each part of the bundle, and where its source is."""

from __future__ import annotations

import gzip
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from pvrdma_lab.boot import boot_files
from pvrdma_lab.host import CHECKOUT, VERSION, LabError, run

from . import build

INTRODUCTION = """\
Each folder here has the copyright file of one part of this bundle. The full
texts to which they refer are in common-licenses.

pvrdma {version}, with the lab and the guest library, is under GPL-2.0-or-later.
Its source is the pvrdma repository{commit}. "make bundle" there builds
this bundle again, and "make patches" writes its changes to QEMU.

QEMU {qemu} is under GPL-2.0, and its source is {tree}.

Every other part is an unchanged file of Debian's, and the driver vmw_pvrdma is
built from the unchanged source of Linux. On Debian, this command
fetches its source, and Debian's snapshot archive keeps versions that the
mirrors have dropped:

  apt-get source PACKAGE=VERSION

"""


def _owner(path: Path) -> str:
    """dpkg knows a file by one name, which may or may not begin with /usr."""
    real = path.resolve()
    for name in real, Path("/", *real.parts[2:]), path:
        found = subprocess.run(["dpkg-query", "-S", name], text=True,
                               capture_output=True).stdout
        owners = [line for line in found.splitlines()
                  if not line.startswith("diversion")]
        if owners:
            return owners[0].partition(": ")[0].split(", ")[0]
    raise LabError(f"no package has {path}, so its licence is unknown")


def _commit() -> str:
    try:
        # In a CI's container the checkout is another user's, and git refuses
        # it. Older versions take no safe.directory from their command line.
        found = run(["git", f"--git-dir={CHECKOUT}/.git", "describe",
                     "--always", "--dirty", "--abbrev=12"], cwd=CHECKOUT)
    except LabError:
        return ""
    return f" at commit {found.strip()}"


def _source_of(documents: Path) -> str:
    """The newest entry of a changelog names the source and its version."""
    changelog = max(documents.glob("changelog*"),
                    key=lambda path: path.stat().st_size)
    lines = gzip.decompress(changelog.read_bytes()).split(b"\n", 3)
    # A signed kernel's own source package holds only the signatures.
    if b"Sign kernel from" in lines[2]:
        source, version = lines[2].decode().split()[-2:]
    else:
        source, version = lines[0].decode().split()[:2]
    return f"{source}={version.strip('()')}"


def write(folder: Path, files: Iterable[Path]) -> None:
    """`files` are the host's, of which the bundle has copies."""
    packages = sorted({_owner(path) for path in files})
    shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")
    for package in packages:
        name = package.partition(":")[0]
        (folder / name).mkdir(exist_ok=True)
        shutil.copy(f"/usr/share/doc/{name}/copyright", folder / name)

    kernel = boot_files.get(boot_files.BUNDLED_KERNEL)
    of_guests = []
    for documents in (kernel.root / "usr/share/doc").iterdir():
        (folder / documents.name).mkdir()
        for path in documents / "copyright", *documents.glob("changelog*"):
            shutil.copy(path, folder / documents.name)
        of_guests.append(f"{documents.name}: {_source_of(documents)}\n")

    tree = build.source_tree()
    (folder / "qemu").mkdir()
    for name in "LICENSE", "COPYING", "COPYING.LIB":
        shutil.copy(tree / name, folder / "qemu")
    origin = "QEMU's own release of that number"
    if (tree / "debian/changelog").exists():
        shutil.copy(tree / "debian/copyright", folder / "qemu")
        version = run(["dpkg-parsechangelog", "-SVersion"], cwd=tree).strip()
        origin = f"Debian's source package qemu={version}"

    sources = run(["dpkg-query", "-Wf",
                   "${Package}: ${source:Package}=${source:Version}\n",
                   *packages])
    (folder / "SOURCES").write_text(INTRODUCTION.format(
        version=VERSION, commit=_commit(),
        qemu=(tree / "VERSION").read_text().strip(),
        tree=origin) + "".join(of_guests) + sources)
