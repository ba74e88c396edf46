# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache's entries, each of which is made again if it is damaged."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import BOOT_ID, CACHE, say, staged

# A lab that runs inside a guest reads files slowly and cannot download, so it
# relies on the check that the real host has just made.
TRUSTED = bool(os.environ.get("PVRDMA_TRUST_CACHE"))
# An initramfs lies in the folder of its boot files, but is a separate entry.
INNER = "initramfs-"
# A file that is newer than this could change again and keep its times.
SETTLED_NS = 2 * 10**9


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _fingerprint(path: Path) -> str:
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return f"link-{zlib.crc32(bytes(path.readlink())):08x}"
        kind = "program" if mode & stat.S_IXUSR else "file"
        return f"{kind}-{_checksum(path):08x}"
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

    @property
    def _checked(self) -> Path:
        """This file has the entry's stamp from when it was last found sound."""
        return self.sums.with_suffix(".checked")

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

    def _stamp(self) -> str:
        """Sum up the files' sizes and times, or return "" if that says little.

        It changes with each boot too, as a power cut can spoil a file unseen.
        """
        stamp = hashlib.sha256(BOOT_ID.read_bytes())
        settled = time.time_ns() - SETTLED_NS
        try:
            lines = self.sums.read_text(errors="surrogateescape").splitlines()
            paths = [os.path.join(self.path, line.partition(" ")[2])
                     for line in lines]
            for path in str(self.sums), *paths:
                facts = os.lstat(os.path.normpath(path))
                if facts.st_ctime_ns > settled:
                    return ""
                stamp.update(b"%d %d %d " % (facts.st_ino, facts.st_size,
                                             facts.st_ctime_ns))
        except (OSError, ValueError):
            return ""
        return stamp.hexdigest()

    def discard(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)
        self.sums.unlink(missing_ok=True)
        self._checked.unlink(missing_ok=True)

    def discard_if_damaged(self) -> None:
        """Reading every file is slow, so skip that if none has been touched."""
        if TRUSTED or not self.path.exists():
            return
        record = self._checked
        stamp = self._stamp().encode()
        if stamp and record.exists() and record.read_bytes() == stamp:
            return
        if damage := self.damage():
            say(f"Repairing the cache, since {damage}")
            self.discard()
        elif stamp:
            record.write_bytes(stamp)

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
