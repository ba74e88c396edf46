# SPDX-License-Identifier: GPL-2.0-or-later
"""Downloads from Debian's mirror that only builds and tests need."""

import re
from pathlib import Path

from pvrdma_lab import cache
from pvrdma_lab.debian import apt
from pvrdma_lab.host import CACHE, locked, run, say, staged


def with_dependencies(packages: list[str]) -> list[str]:
    """Return what apt would add to this host to install the packages."""
    plan = apt("apt-get", "-o", "Dir::State::status=/var/lib/dpkg/status",
               "--simulate", "--no-install-recommends", "install", *packages)
    added = re.findall(r"^Inst (\S+) (?:\[\S+\] )?\((\S+)", plan, re.M)
    return [f"{name}={version}" for name, version in added]


def _has_every_part(download: Path) -> bool:
    """Check a source package's files against the sizes in its .dsc file."""
    sizes = {path.name: str(path.stat().st_size) for path in download.iterdir()}
    text = "".join(path.read_text(errors="replace")
                   for path in download.glob("*.dsc"))
    parts = re.findall(r"^ [0-9a-f]{64} (\d+) (\S+)$", text, re.M)
    return bool(parts) and all(sizes.get(name) == size for size, name in parts)


def unpack_source(package: str, suite: str, into: Path) -> None:
    """Unpack a source package, with Debian's patches applied."""
    download = CACHE / f"source-{package}-{suite}"

    def fetch(folder: Path) -> None:
        say(f"Downloading the source of {package} from {suite}")
        folder.mkdir()
        apt("apt-get", "source", "--download-only", f"{package}/{suite}",
            cwd=folder)

    with locked(download.name):
        cache.Entry(download, _has_every_part).ensure(fetch)
    say(f"Unpacking {package} into {into}")
    with staged(into) as tree:
        run(["dpkg-source", "--no-copy", "-x", *download.glob("*.dsc"), tree])


def unpack_upstream(package: str, into: Path, suite: str = "bookworm") -> None:
    """Unpack the release that Debian's package is made from."""
    say(f"Downloading the source of {package}")
    into.mkdir()
    apt("apt-get", "source", "--download-only", "--tar-only",
        f"{package}/{suite}", cwd=into)
    run(["tar", "--strip-components=1", "-xf", *into.glob("*.orig.tar.*z")],
        cwd=into)
