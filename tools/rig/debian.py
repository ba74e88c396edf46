# SPDX-License-Identifier: GPL-2.0-or-later
"""Downloads from the host's Debian mirror, through apt state of our own."""

import functools
import re
import tempfile
from pathlib import Path

from . import cache
from .host import CACHE, RigError, locked, run, say, staged

STATE = CACHE / "apt"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
DEBIAN_12 = ("bookworm", "stable", "oldstable")


def sources() -> str:
    targets = run(["apt-get", "indextargets", "--no-release-info", "--format",
                   "$(RELEASE) $(REPO_URI)", "Component: main"])
    mirrors: dict[str, str] = {}
    for line in reversed(targets.splitlines()):
        release, uri = line.split()
        mirrors[release] = uri
    main = [mirrors[name] for name in DEBIAN_12 if name in mirrors]
    if not main:
        raise RigError("apt has no source for Debian 12 (bookworm) 'main', "
                       "so there is no mirror to download from")
    entries = [("deb", main[0], "bookworm"),
               ("deb", main[0], "bookworm-backports"),
               ("deb", main[0], "trixie-backports"),
               ("deb-src", main[0], "bookworm"),
               ("deb-src", main[0], "trixie"),
               ("deb-src", main[0], "trixie-backports")]
    entries += [("deb", mirrors[f"{name}-security"], "bookworm-security")
                for name in DEBIAN_12 if f"{name}-security" in mirrors][:1]
    return "".join(f"{kind} [signed-by={KEYRING}] {uri} {suite} main\n"
                   for kind, uri, suite in entries)


@functools.cache
def _config() -> Path:
    say("Reading Debian's package lists")
    for folder in ("lists/partial", "cache/archives/partial", "empty"):
        (STATE / folder).mkdir(parents=True, exist_ok=True)
    (STATE / "sources.list").write_text(sources())
    config = STATE / "apt.conf"
    # The host's hooks, pins and installed versions are not about this state.
    config.write_text(f"""
        #clear APT::Update;
        #clear APT::Default-Release;
        Dir::Etc::SourceList "{STATE}/sources.list";
        Dir::Etc::SourceParts "{STATE}/empty";
        Dir::Etc::Preferences "/dev/null";
        Dir::Etc::PreferencesParts "{STATE}/empty";
        Dir::State::Lists "{STATE}/lists";
        Dir::State::status "/dev/null";
        Dir::Cache "{STATE}/cache";
    """)
    run(["apt-get", "-c", config, "update"])
    return config


def _apt(tool: str, *words: str, cwd: Path | None = None) -> str:
    with locked("apt"):
        return run([tool, "-c", _config(), *words], cwd=cwd)


def field(package: str, name: str) -> str:
    """One field of the version of `package` that apt would choose."""
    record = _apt("apt-cache", "show", "--no-all-versions", package)
    return str(re.findall(rf"^{name}: (.*)", record, re.M)[0])


def versions(package: str) -> list[str]:
    return re.findall(r"\| +(\S+) \|.*Packages$",
                      _apt("apt-cache", "madison", package), re.M)


def with_dependencies(packages: list[str]) -> list[str]:
    """Those of the packages, and of all that they need, that the host lacks."""
    plan = _apt("apt-get", "-o", "Dir::State::status=/var/lib/dpkg/status",
                "--simulate", "--no-install-recommends", "install", *packages)
    return [f"{name}={version}" for name, version in re.findall(
        r"^Inst (\S+) (?:\[\S+\] )?\((\S+)", plan, re.M)]


def unpack(packages: list[str], into: Path) -> None:
    """Unpack binary packages without installing them."""
    say("Downloading " + " ".join(name.split("=")[0] for name in packages))
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        _apt("apt-get", "download", *packages, cwd=Path(scratch))
        into.mkdir(parents=True, exist_ok=True)
        for archive in Path(scratch).glob("*.deb"):
            run(["bash", "-o", "pipefail", "-c", 'dpkg-deb --fsys-tarfile "$0" '
                 '| tar -xC "$1" --keep-directory-symlink', archive, into])


def _has_every_part(download: Path) -> bool:
    """A source package's .dsc file gives the size of each of its parts."""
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
        _apt("apt-get", "source", "--download-only", f"{package}/{suite}",
             cwd=folder)

    with locked(download.name):
        cache.Entry(download, _has_every_part).ensure(fetch)
    say(f"Unpacking {package} into {into}")
    with staged(into) as tree:
        run(["dpkg-source", "--no-copy", "-x", *download.glob("*.dsc"), tree])


def unpack_upstream(package: str, into: Path) -> None:
    """Unpack the release that Debian 12's package is made from."""
    say(f"Downloading the source of {package}")
    into.mkdir()
    _apt("apt-get", "source", "--download-only", "--tar-only",
         f"{package}/bookworm", cwd=into)
    run(["tar", "--strip-components=1", "-xf", *into.glob("*.orig.tar.*z")],
        cwd=into)
