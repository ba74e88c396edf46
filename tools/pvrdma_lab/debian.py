# SPDX-License-Identifier: GPL-2.0-or-later
"""Downloads from the host's Debian mirror, through apt state of our own."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import cache
from .host import CACHE, LabError, locked, run, say

STATE = CACHE / "apt"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
DEBIAN_12 = ("bookworm", "stable", "oldstable")
DEBIAN_12_SECURITY = tuple(f"{name}-security" for name in DEBIAN_12)

# Our apt must ignore the host's hooks, pins and installed versions.
CONFIG = """
    #clear APT::Update;
    #clear APT::Default-Release;
    APT::Get::List-Cleanup "false";
    Acquire::AllowInsecureRepositories "false";
    Dir::Etc::Preferences "/dev/null";
    Dir::State::status "/dev/null";
"""
OPTIONS = ("-c", f"{STATE}/apt.conf",
           "-o", f"Dir::Etc::SourceList={STATE}/sources.list",
           "-o", f"Dir::Etc::SourceParts={STATE}/empty",
           "-o", f"Dir::Etc::PreferencesParts={STATE}/empty",
           "-o", f"Dir::State::Lists={STATE}/lists",
           "-o", f"Dir::Cache={STATE}/cache")


class Index(NamedTuple):
    """The list of one suite's binary packages, or of its source packages."""
    kind: str
    suite: str


# Its packages are newer than Debian 12's, so apt sees it only when it is named.
DEBIAN_13 = Index("deb", "trixie")
MAIN = (Index("deb", "bookworm"),
        Index("deb", "bookworm-backports"),
        DEBIAN_13,
        Index("deb", "trixie-backports"),
        Index("deb-src", "bookworm"),
        Index("deb-src", "trixie"),
        Index("deb-src", "trixie-backports"))
SECURITY = (Index("deb", "bookworm-security"),)


def _host_sources(suites: Sequence[str]) -> list[str]:
    """Return the addresses at which the host's apt reads any of the suites."""
    targets = run(["apt-get", "indextargets", "--no-release-info", "--format",
                   "$(RELEASE) $(REPO_URI)", "Component: main"])
    uris = []
    for line in targets.splitlines():
        suite, _, uri = line.partition(" ")
        # A disc holds too little, and apt would ask for it to be put in.
        if suite in suites and not uri.startswith("cdrom:"):
            uris.append(uri.replace(" ", "%20"))
    return list(dict.fromkeys(uris))


def _write_sources(mirrors: Mapping[Index, str]) -> None:
    (STATE / "sources.list").write_text("".join(
        f"{index.kind} [signed-by={KEYRING}] {uri} {index.suite} main\n"
        for index, uri in mirrors.items()))


def _fetch(uri: str, wanted: Sequence[Index]) -> tuple[list[Index], str]:
    """Return the indexes at `uri` that Debian has signed, and apt's errors."""
    _write_sources(dict.fromkeys(wanted, uri))
    errors = ""
    try:
        run(["apt-get", *OPTIONS, "-qq", "--error-on=any", "update"])
    except LabError as error:
        # Even if one index fails, apt has fetched the others.
        errors = str(error).rpartition("failed with status")[0]
    present = run(["apt-get", *OPTIONS, "indextargets", "--format",
                   "$(TARGET_OF) $(RELEASE)"]).splitlines()
    return [index for index in wanted if " ".join(index) in present], errors


@functools.cache
def _update() -> tuple[dict[Index, str], str]:
    """Return the mirror of each index that has one, and apt's errors."""
    say("Reading Debian's package lists")
    lists = cache.Entry(STATE / "lists")
    # apt never checks a list that it has fetched, so drop any that may be bad.
    if not lists.sums.exists():
        lists.discard()
    lists.discard_if_damaged()
    for folder in ("lists/partial", "cache/archives/partial", "empty"):
        (STATE / folder).mkdir(parents=True, exist_ok=True)
    (STATE / "apt.conf").write_text(CONFIG)
    mirrors: dict[Index, str] = {}
    # apt keeps the lists of a mirror that has died. They are a last resort.
    stale: dict[Index, str] = {}
    all_errors = ""
    # A vendor may call its suite "bookworm" too. Only the key tells them apart.
    for indexes, suites in (MAIN, DEBIAN_12), (SECURITY, DEBIAN_12_SECURITY):
        for uri in _host_sources(suites):
            wanted = [index for index in indexes if index not in mirrors]
            if not wanted:
                continue
            found, errors = _fetch(uri, wanted)
            words_in_errors = re.split(r"[/\s]", errors)
            for index in found:
                if index.suite in words_in_errors:
                    stale.setdefault(index, uri)
                else:
                    mirrors[index] = uri
            all_errors += errors
    mirrors = stale | mirrors
    if not mirrors.keys() & MAIN:
        raise LabError(f"{all_errors}none of apt's sources is a mirror of "
                       "Debian 12 (bookworm) 'main' that answers, so there is "
                       "nowhere to download from")
    lists.seal()
    if absent := [index for index in MAIN + SECURITY if index not in mirrors]:
        say("Going on without what no mirror has: "
            + ", ".join(" ".join(index) for index in absent))
    return mirrors, all_errors


def check_mirror() -> None:
    with locked("apt"):
        _update()


def apt(tool: str, *words: str, cwd: Path | None = None) -> str:
    """Run one of apt's tools on our own state, and return its output.

    A word such as "meson/bookworm-backports" fails if no mirror has the suite.
    """
    kind = "deb-src" if words[0] == "source" else "deb"
    with locked("apt"):
        mirrors, errors = _update()
        hidden = {DEBIAN_13}
        for word in words:
            package, _, suite = word.partition("/")
            index = Index(kind, suite)
            hidden.discard(index)
            if index in MAIN and index not in mirrors:
                raise LabError(f"{errors}{package} comes from Debian's "
                               f"{suite} ({kind}), which none of apt's "
                               "mirrors has")
        _write_sources({index: uri for index, uri in mirrors.items()
                        if index not in hidden})
        return run([tool, *OPTIONS, *words], cwd=cwd)


def field(package: str, name: str) -> str:
    """Return one field of the version of `package` that apt would choose."""
    record = apt("apt-cache", "show", "--no-all-versions", package)
    found = re.search(rf"^{name}: (.*)", record, re.M)
    if not found:
        raise LabError(f"Debian's mirror offers no {package}")
    return found[1]


def versions(package: str) -> list[str]:
    return re.findall(r"\| +(\S+) \|.*Packages$",
                      apt("apt-cache", "madison", package), re.M)


def unpack(packages: list[str], into: Path) -> None:
    """Unpack binary packages without installing them."""
    say("Downloading " + " ".join(name.split("=")[0] for name in packages))
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        apt("apt-get", "download", *packages, cwd=Path(scratch))
        into.mkdir(parents=True, exist_ok=True)
        for archive in Path(scratch).glob("*.deb"):
            run(["bash", "-o", "pipefail", "-c", 'dpkg-deb --fsys-tarfile "$0" '
                 '| tar -xC "$1" --keep-directory-symlink', archive, into])
