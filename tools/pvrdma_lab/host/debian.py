# SPDX-License-Identifier: GPL-2.0-or-later
"""Downloads from a Debian mirror, through apt state of our own."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from . import CACHE, RELEASES, CommandFailed, LabError, run, say
from .architecture import HOST
from .cache import locked

STATE = CACHE / "apt"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# A mirror of any of these has the other suites of Debian too, as a rule.
HOSTS_SUITES = (*RELEASES, "stable", "oldstable")

# Our apt must ignore the host's hooks, pins and installed versions.
CONFIG = """
    #clear APT::Update;
    #clear APT::Default-Release;
    #clear APT::Architectures;
    APT::Get::List-Cleanup "false";
    Acquire::AllowInsecureRepositories "false";
    Dir::Etc::Preferences "/dev/null";
    Dir::State::status "/dev/null";
"""


class _Index(NamedTuple):
    """The list of one suite's binary packages, or of its source packages."""
    kind: str
    suite: str
    arch: str


def _options(arch: str) -> list[str]:
    settings = {"Dir::Etc::SourceList": STATE / "sources.list",
                "Dir::Etc::SourceParts": STATE / "empty",
                "Dir::Etc::PreferencesParts": STATE / "empty",
                "Dir::State::Lists": STATE / "lists",
                "Dir::Cache": STATE / "cache",
                "APT::Architecture": arch}
    return ["-c", f"{STATE}/apt.conf",
            *(f"-o{name}={value}" for name, value in settings.items())]


@functools.cache
def _candidates(security: bool) -> list[str]:
    """Return PVRDMA_MIRROR, and the addresses at which apt reads Debian."""
    suffix = "-security" if security else ""
    suites = [suite + suffix for suite in HOSTS_SUITES]
    uris = [] if security else [os.environ.get("PVRDMA_MIRROR", "")]
    targets = run(["apt-get", "indextargets", "--no-release-info", "--format",
                   "$(RELEASE) $(REPO_URI)", "Component: main"])
    for line in targets.splitlines():
        suite, _, uri = line.partition(" ")
        # A disc holds too little, and apt would ask for it to be put in.
        if suite in suites and not uri.startswith("cdrom:"):
            uris.append(uri)
    return list(dict.fromkeys(re.sub(r"\s", "%20", uri.strip())
                              for uri in uris if uri.strip()))


def _write_sources(mirrors: dict[_Index, str]) -> None:
    (STATE / "sources.list").write_text("".join(
        f"{index.kind} [signed-by={KEYRING} arch={index.arch}] {uri} "
        f"{index.suite} main\n" for index, uri in mirrors.items()))


def _fetch(uri: str, index: _Index) -> tuple[bool, str]:
    """Return whether apt has that index with Debian's key, and its errors."""
    _write_sources({index: uri})
    errors = ""
    try:
        run(["apt-get", *_options(index.arch), "-qq", "--error-on=any",
             "update"])
    except CommandFailed as error:
        errors = error.output
    present = run(["apt-get", *_options(index.arch), "indextargets"])
    return bool(present.strip()), errors


@functools.cache
def _mirror_of(index: _Index) -> tuple[str | None, str]:
    """Return the first mirror that has the index, and apt's errors."""
    for folder in ("lists/partial", "cache/archives/partial", "empty"):
        (STATE / folder).mkdir(parents=True, exist_ok=True)
    (STATE / "apt.conf").write_text(CONFIG)
    chosen, all_errors = None, ""
    # A vendor may call its suite "bookworm" too. Only the key tells them apart.
    for uri in _candidates(index.suite.endswith("-security")):
        present, errors = _fetch(uri, index)
        all_errors += errors
        if present and not errors:
            chosen = uri
            break
        # apt keeps the lists of a mirror that has died. They are a last resort.
        if present:
            chosen = chosen or uri
    return chosen, all_errors


@dataclass(frozen=True)
class Suite:
    """One suite of Debian, with those that its packages build on.

    No other suite is read, so one that has vanished stops only its own users.
    """
    name: str
    arch: str = HOST.name

    @property
    def release(self) -> str:
        return self.name.partition("-")[0]

    def _mirrors(self, kind: str) -> dict[_Index, str]:
        mirrors = {}
        for suite in dict.fromkeys([self.name, self.release]):
            index = _Index(kind, suite, self.arch)
            uri, errors = _mirror_of(index)
            if not uri:
                raise LabError(
                    f"{errors}no mirror that answers has Debian's {suite} "
                    f"({kind}), so there is nowhere to download from: name one "
                    "in PVRDMA_MIRROR")
            mirrors[index] = uri
        security = _Index("deb", f"{self.release}-security", self.arch)
        if kind == "deb" and (uri := _mirror_of(security)[0]):
            mirrors[security] = uri
        return mirrors

    def check(self, kind: str = "deb") -> None:
        with locked("apt"):
            self._mirrors(kind)

    def apt(self, tool: str, *words: str, cwd: Path | None = None) -> str:
        """Run one of apt's tools on our own state, and return its output."""
        kind = "deb-src" if words[0] == "source" else "deb"
        with locked("apt"):
            _write_sources(self._mirrors(kind))
            # apt takes a backport only if it is told to prefer it.
            target = ["-t", self.name] if self.name != self.release else []
            return run([tool, *_options(self.arch), *target, *words], cwd=cwd)

    def field(self, package: str, name: str) -> str:
        """Return one field of the version that apt would choose."""
        record = self.apt("apt-cache", "show", "--no-all-versions", package)
        found = re.search(rf"^{name}: (.*)", record, re.M)
        if not found:
            raise LabError(f"Debian's {self.name} offers no {package}")
        return found[1]

    def versions(self, package: str) -> list[str]:
        return re.findall(r"\| +(\S+) \|.*Packages$",
                          self.apt("apt-cache", "madison", package), re.M)

    def with_dependencies(self, packages: Sequence[str],
                          installed: str = "/dev/null") -> list[str]:
        """Return what apt would add to the packages in that file of dpkg's."""
        plan = self.apt("apt-get", f"-oDir::State::status={installed}",
                        "--simulate", "--no-install-recommends", "install",
                        *packages)
        added = re.findall(r"^Inst (\S+) (?:\[\S+\] )?\((\S+)", plan, re.M)
        return [f"{name}={version}" for name, version in added]

    def unpack(self, packages: Sequence[str], into: Path) -> None:
        """Unpack binary packages without installing them."""
        say("Downloading " + " ".join(name.split("=")[0] for name in packages))
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            self.apt("apt-get", "download", *packages, cwd=Path(scratch))
            into.mkdir(parents=True, exist_ok=True)
            for archive in Path(scratch).glob("*.deb"):
                run(["bash", "-o", "pipefail", "-c",
                     'dpkg-deb --fsys-tarfile "$0" | '
                     'tar -xC "$1" --keep-directory-symlink', archive, into])


def merged_usr(root: Path) -> None:
    """Make bin, sbin and lib links into usr, as they are in Debian."""
    for folder in ("bin", "sbin", "lib"):
        (root / "usr" / folder).mkdir(parents=True)
        (root / folder).symlink_to(f"usr/{folder}")
