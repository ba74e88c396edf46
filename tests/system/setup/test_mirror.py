# SPDX-License-Identifier: GPL-2.0-or-later
"""Finding Debian's mirror, among small repositories that the tests make."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from pvrdma_lab.host import CHECKOUT, LabError, run
from rig.prerequisites import install

ALL_SUITES = ("bookworm", "bookworm-backports", "trixie", "trixie-backports")
DISC = ("deb cdrom:[Debian GNU/Linux 12.5.0 _Bookworm_ - Official amd64 DVD "
        "Binary-1 20240210-11:28]/ bookworm main")
ASK = """
import sys
from pvrdma_lab import host
from pvrdma_lab.host import debian
debian.KEYRING = sys.argv[1]
try:
    print(debian.Suite(sys.argv[2]).field("probe", "Maintainer"))
except host.LabError as error:
    sys.exit(str(error))
"""


@pytest.fixture(scope="module")
def keys():
    """A GnuPG home, with one key that plays Debian's and one a vendor's."""
    with tempfile.TemporaryDirectory() as name:
        # apt verifies as another user.
        os.chmod(name, 0o755)
        gpg = ["gpg", "--homedir", name, "--batch"]
        try:
            for owner in "debian", "vendor":
                run([*gpg, "--passphrase=", "--quick-generate-key", owner,
                     "ed25519"])
            run([*gpg, "--output", f"{name}/debian.gpg", "--export", "debian"])
            yield Path(name)
        finally:
            run(["gpgconf", "--homedir", name, "--kill", "gpg-agent"])


class Host:
    """A host whose apt has the sources that a test gives it."""

    def __init__(self, folder, keys):
        self.folder = folder
        self.keys = keys

    def repository(self, name, owner, suites):
        """Each suite has a package "probe", which tells where it is from."""
        for version, suite in enumerate(suites):
            folder = self.folder / name / "dists" / suite
            files = {
                "main/binary-amd64/Packages":
                    f"Package: probe\nVersion: {version}\nArchitecture: all\n"
                    f"Maintainer: {name}\nFilename: {suite}.deb\nSize: 1\n",
                "main/source/Sources": "Package: probe\nVersion: 1\n"}
            release = (f"Codename: {suite}\nComponents: main\n"
                       "Date: Sat, 10 Jun 2023 00:00:00 UTC\n"
                       "Architectures: amd64\nSHA256:\n")
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True)
                (folder / path).write_text(text)
                digest = hashlib.sha256(text.encode()).hexdigest()
                release += f" {digest} {len(text)} {path}\n"
            (folder / "Release").write_text(release)
            run(["gpg", "--homedir", self.keys, "--local-user", owner,
                 "--output", "InRelease", "--clearsign", "Release"], cwd=folder)
        uri = (self.folder / name).as_uri().replace("file://", "copy:")
        return f"deb {uri} {suites[0]} main"

    def ask(self, suite, *sources, mirror=""):
        """Return the repository that the lab chooses, or its complaint."""
        (self.folder / "sources.list").write_text("\n".join(sources) + "\n")
        (self.folder / "apt.conf").write_text(f"""
            Dir::Etc::SourceList "{self.folder}/sources.list";
            Dir::Etc::SourceParts "/dev/null";""")
        done = subprocess.run(
            [sys.executable, "-B", "-c", ASK, self.keys / "debian.gpg",
             suite], capture_output=True, text=True, timeout=60,
            env={**os.environ, "PYTHONPATH": str(CHECKOUT / "tools"),
                 "PVRDMA_MIRROR": mirror,
                 "APT_CONFIG": str(self.folder / "apt.conf"),
                 "XDG_CACHE_HOME": str(self.folder / 'a "cache"')})
        assert "Traceback" not in done.stderr
        return done.stderr if done.returncode else done.stdout.strip()


@pytest.fixture
def host(tmp_path, keys):
    return Host(tmp_path, keys)


@pytest.mark.parametrize("suite", ["bookworm", "stable"])
def test_a_vendor_is_not_taken_for_debian(host, suite):
    vendor = host.repository("vendor", "vendor", [suite])
    mirror = host.repository("mirror", "debian", ALL_SUITES)
    renamed = mirror.replace("bookworm", "oldstable")
    assert host.ask("bookworm", vendor, renamed) == "mirror"


def test_a_disc_and_a_dead_mirror_are_passed_over(host):
    dead = f"deb copy:{host.folder}/gone bookworm main"
    mirror = host.repository("the mirror", "debian", ALL_SUITES)
    assert host.ask("bookworm", DISC, dead, mirror) == "the mirror"


def test_no_mirror_at_all(host):
    vendor = host.repository("vendor", "vendor", ["bookworm"])
    assert "nowhere to download from" in host.ask("bookworm", DISC, vendor)


def test_a_host_with_no_mirror_is_given_one(host):
    ubuntu = host.repository("ubuntu", "vendor", ["noble"])
    uri = host.repository("a mirror", "debian", ALL_SUITES).split()[1]
    assert "name one in PVRDMA_MIRROR" in host.ask("trixie", ubuntu)
    assert host.ask("trixie", ubuntu, mirror=uri) == "a mirror"


def test_debian_13_has_a_mirror_of_debian_12(host):
    mirror = host.repository("mirror", "debian", ["trixie", "bookworm"])
    assert host.ask("bookworm", mirror) == "mirror"


def test_a_missing_suite_stops_only_what_needs_it(host):
    partial = host.repository("partial", "debian", ["bookworm"])
    security = f"deb copy:{host.folder}/gone bookworm-security main"
    assert host.ask("bookworm", partial, security) == "partial"
    backport = "bookworm-backports"
    assert "has Debian's bookworm-backports" in host.ask(
        backport, partial)
    full = host.repository("full", "debian", ALL_SUITES)
    assert host.ask(backport, partial, full) == "full"


def test_installing_outlives_a_source_that_fails(monkeypatch):
    commands = []

    def pretend(command, **how):
        commands.append(command)
        if "update" in command:
            raise LabError("failed with status 100")

    monkeypatch.setattr("rig.prerequisites.run", pretend)
    monkeypatch.setattr("rig.prerequisites.lacking", lambda names: ["probe"])
    monkeypatch.setattr("os.geteuid", lambda: 0)
    install("guest")
    assert "install" in commands[-1] and commands[-1][-1] == "probe"
