# SPDX-License-Identifier: GPL-2.0-or-later
"""The Debian packages that each kind of work needs, and installing them."""

import os
import shutil

from pvrdma_lab.host import GUEST_PACKAGES, LabError, lacking, require, run, say

PACKAGES = {
    "build": """
        bzip2 debian-archive-keyring dpkg-dev gcc ipxe-qemu libaio-dev
        libattr1-dev libc6-dev libglib2.0-dev libgnutls28-dev libibverbs-dev
        libisal-dev libpixman-1-dev libseccomp-dev libslirp-dev libzstd-dev
        ninja-build pkgconf python3-pip python3-setuptools python3-venv
        python3-wheel qemu-system-data seabios xz-utils zlib1g-dev""",
    "guest": " ".join(GUEST_PACKAGES),
    "test": """
        automake gdb git gpg gpg-agent librdmacm-dev python3-pytest qemu-utils
        tshark""",
    "kernel": "bc bison flex libelf-dev",
    "nested": "faketime",
    "fuzz": "clang libclang-rt-dev",
    "coverage": "gcovr",
    "bench": "gnuplot-nox",
    "libvirt": "libvirt-clients libvirt-daemon libvirt-daemon-driver-qemu",
    "patches": "git",
    "manual": "python3-docutils",
    "lint": "flake8 git mypy perl python3-docutils python3-pytest shellcheck",
}


def install(*groups: str) -> None:
    """Install what the host lacks. No other step of a build needs root."""
    wanted = [name for group in groups for name in PACKAGES[group].split()]
    missing = lacking(wanted)
    if not missing:
        return
    is_root = os.geteuid() == 0
    if not is_root and not shutil.which("sudo"):
        require(wanted)
    say("Installing " + " ".join(missing))
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]
    if not is_root:
        apt.insert(0, "sudo")
    try:
        run([*apt, "update"], show=True)
    except LabError:
        say("Going on, since the sources that failed may not be needed")
    run([*apt, "install", "-y", "--no-install-recommends", *missing],
        show=True)
