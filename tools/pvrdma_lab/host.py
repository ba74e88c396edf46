# SPDX-License-Identifier: GPL-2.0-or-later
"""The host: where things are kept, running its programs, its packages."""

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = CHECKOUT / "build"
INSTALLED = not (CHECKOUT / "meson.build").exists()
QEMU = Path(os.environ.get("PVRDMA_QEMU")
            or (CHECKOUT / "bin" if INSTALLED else BUILD)
            / "qemu-system-x86_64").absolute()
CACHE = Path(os.environ.get("XDG_CACHE_HOME")
             or Path.home() / ".cache").resolve() / "pvrdma"

PACKAGES = {
    "build": """
        bzip2 debian-archive-keyring dpkg-dev gcc ipxe-qemu libaio-dev
        libattr1-dev libc6-dev libglib2.0-dev libgnutls28-dev libibverbs-dev
        libisal-dev libpixman-1-dev libseccomp-dev libslirp-dev libzstd-dev
        ninja-build pkgconf python3-pip python3-setuptools python3-venv
        python3-wheel qemu-system-data seabios xz-utils zlib1g-dev""",
    "guest": """
        cpio debian-archive-keyring gcc ibverbs-providers ibverbs-utils
        iproute2 kmod libc6-dev libelf1 make perftest procps rdmacm-utils
        xz-utils zstd""",
    "test": """
        automake git gpg gpg-agent librdmacm-dev python3-pytest qemu-utils
        tshark""",
    "nested": "faketime",
    "fuzz": "clang libclang-rt-dev",
    "coverage": "gcovr",
    "bench": "gnuplot-nox",
    "libvirt": "libvirt-clients libvirt-daemon libvirt-daemon-driver-qemu",
    "patches": "git",
    "manual": "python3-docutils",
    "lint": "flake8 git mypy perl python3-docutils shellcheck",
}

PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"

Command = Sequence[str | Path]


class RigError(Exception):
    """A failure whose text is all that the user needs."""


def say(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


def run(command: Command, *, cwd: Path | None = None, show: bool = False,
        env: Mapping[str, str] | None = None) -> str:
    """Return the command's output, or with `show` let the user watch it."""
    pipe = None if show else subprocess.PIPE
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, cwd=cwd, stdout=pipe, stderr=pipe,
                              env={**os.environ, "PATH": PATH, **(env or {})},
                              text=True, errors="replace")
    except FileNotFoundError:
        raise RigError(f"{words[0]} is not installed") from None
    if done.returncode:
        raise RigError(f"{done.stdout or ''}{done.stderr or ''}"
                       f"failed with status {done.returncode}: "
                       f"{shlex.join(words)}")
    return done.stdout or ""


def chosen(variable: str, choices: Iterable[str]) -> list[str]:
    """The choices that the variable names, or all of them."""
    names = os.environ.get(variable, "").split()
    if set(names) - set(choices):
        raise RigError(f"{variable} can have: {' '.join(choices)}")
    return names or list(choices)


def which(program: str) -> Path:
    path = shutil.which(program, path=PATH)
    if not path:
        raise RigError(f"{program} is not installed")
    return Path(path)


def lacking(*groups: str) -> list[str]:
    listing = run(["dpkg-query", "-Wf",
                   "${db:Status-Status} ${Package}\n"]).splitlines()
    return sorted({name for group in groups
                   for name in PACKAGES[group].split()
                   if f"installed {name}" not in listing})


def require(*groups: str) -> None:
    missing = lacking(*groups)
    if missing:
        raise RigError("packages are missing; as root, run: apt-get install "
                       + " ".join(missing))


def install(*groups: str) -> None:
    """Install what the host lacks. Nothing else in the rig needs root."""
    missing = lacking(*groups)
    if not missing:
        return
    if os.geteuid() and not shutil.which("sudo"):
        require(*groups)
    say("Installing " + " ".join(missing))
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]
    if os.geteuid():
        apt.insert(0, "sudo")
    try:
        run([*apt, "update"], show=True)
    except RigError:
        say("Going on, since the sources that failed may not be needed")
    run([*apt, "install", "-y", "--no-install-recommends", *missing],
        show=True)


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other checkouts away from one part of the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path that becomes `target` only if the work on it finishes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        yield Path(scratch) / target.name
        (Path(scratch) / target.name).rename(target)
