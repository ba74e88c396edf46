# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache's entries, each of which is made again if it is damaged."""

import os
import shutil
import stat
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .host import CACHE, say, staged

# A lab that runs inside a guest reads files slowly and cannot download, so it
# relies on the check that the real host has just made.
TRUSTED = bool(os.environ.get("PVRDMA_TRUST_CACHE"))
# An initramfs lies in the folder of its boot files, but is a separate entry.
INNER = "initramfs-"


def _fingerprint(path: Path) -> str:
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return f"link-{zlib.crc32(bytes(path.readlink())):08x}"
        kind = "program" if mode & stat.S_IXUSR else "file"
        return f"{kind}-{zlib.crc32(path.read_bytes()):08x}"
    except OSError:
        return "unreadable"


@dataclass(frozen=True)
class Entry:
    """A file or a folder, with a list of its checksums beside it."""
    path: Path
    # This judges an entry that has no checksums yet.
    looks_whole: Callable[[Path], bool] = Path.exists

    @property
    def sums(self) -> Path:
        return self.path.with_name(f".{self.path.name}.sums")

    def _files(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        files = []
        for part in self.path.iterdir():
            if INNER not in part.name:
                files.append(part)
                if part.is_dir() and not part.is_symlink():
                    files += part.rglob("*")
        return [path for path in files if path.is_symlink() or path.is_file()]

    def seal(self) -> None:
        """Record what the entry holds now as its right contents."""
        lines = [f"{_fingerprint(path)} {path.relative_to(self.path)}\n"
                 for path in self._files()]
        with staged(self.sums) as sums:
            sums.write_text("".join(lines), errors="surrogateescape")

    def damage(self) -> str:
        """Say what is wrong with an existing entry, or return "" if nothing."""
        if TRUSTED:
            return ""
        if not self.sums.exists():
            if self.looks_whole(self.path):
                return ""
            return f"{self.path} is incomplete"
        lines = self.sums.read_text(errors="surrogateescape").splitlines()
        if not lines or "\0" in "".join(lines):
            return f"{self.sums} is no list of checksums"
        for line in lines:
            fingerprint, _, name = line.partition(" ")
            if _fingerprint(self.path / name) != fingerprint:
                return f"{self.path / name} is missing or has changed"
        return ""

    def discard(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)
        self.sums.unlink(missing_ok=True)

    def discard_if_damaged(self) -> None:
        if self.path.exists() and (damage := self.damage()):
            say(f"Repairing the cache, since {damage}")
            self.discard()

    def ensure(self, make: Callable[[Path], None]) -> None:
        """Have `make` write the entry if it is missing or damaged.

        The caller must hold the entry's lock.
        """
        self.discard_if_damaged()
        if not self.path.exists():
            self.sums.unlink(missing_ok=True)
            with staged(self.path) as path:
                make(path)
        if not self.sums.exists():
            self.seal()


def sealed() -> list[Entry]:
    """Return every entry that has checksums."""
    lists = [*CACHE.glob(".*.sums"), *CACHE.glob("*/.*.sums")]
    paths = [sums.with_name(sums.stem.removeprefix(".")) for sums in lists]
    return [Entry(path) for path in sorted(paths) if path.exists()]
