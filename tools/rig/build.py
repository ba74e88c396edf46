# SPDX-License-Identifier: GPL-2.0-or-later
"""Links this repository into a QEMU tree, and builds that."""

import hashlib
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pvrdma_lab import cache, debian
from pvrdma_lab.host import (BUILD, CACHE, CHECKOUT, GUEST_LIBRARY, LabError,
                             locked, run, say, staged)

from . import downloads
from .prerequisites import install

SERIES = ("10.0", "11.1")
# These suites of Debian have those series of QEMU, in the same order.
SUITES = ("trixie", "trixie-backports")
QEMU = BUILD / "qemu-system-x86_64"
QTEST = BUILD / "pvrdma-test"
BENCH = BUILD / "pvrdma-bench"

# Each of our files or folders is linked into this folder of QEMU's tree.
LINKED = {
    "Kconfig": "pvrdma",
    "meson.build": "pvrdma",
    "trace-events": "pvrdma",
    "hw": "pvrdma",
    "include": "pvrdma",
    "tests": "pvrdma",
    "qapi/rdma.json": ".",
}

# These are all the edits to QEMU's own files. Each names a file, a line in it,
# and the text that goes before that line.
REGISTRATION = (
    ("Kconfig", "source hw/Kconfig", "source pvrdma/Kconfig"),
    ("meson.build", "subdir('trace')", "trace_events_subdirs += ['pvrdma']"),
    ("meson.build", "subdir('tests/qtest/fuzz')", "subdir('pvrdma')"),
    ("qapi/meson.build", "    'rocker',", "    'rdma',"),
    ("qapi/qapi-schema.json", "{ 'include': 'rocker.json' }",
     "{ 'include': 'rdma.json' }"),
    ("qapi/pragma.json", "        'UuidInfo',                 # query-uuid",
     """\
        'RdmaQpService',            # query-rdma
        'RdmaQpState',              # query-rdma"""),
    ("hmp-commands-info.hx", "    {", """\
    {
        .name       = "rdma",
        .args_type  = "detail:-d,id:s?",
        .params     = "[-d] [id]",
        .help       = "show RDMA devices (-d: with every object)",
    },

SRST
  ``info rdma [-d] [id]``
    Show RDMA devices, and with -d every object in them.
ERST
"""),
)

CONFIGURE = """
    --python=/usr/bin/python3 --target-list=x86_64-softmmu
    --without-default-features --enable-kvm --enable-tcg --enable-virtfs
    --enable-attr --enable-slirp --enable-vnc --enable-pixman --enable-seccomp
    --enable-vhost-kernel --enable-vhost-user --enable-vhost-net --enable-tpm
    --enable-linux-aio --enable-gnutls --enable-zstd
    --enable-vmdk --enable-vdi --enable-vhdx --enable-vpc
    --disable-download --disable-install-blobs --disable-docs
    --disable-debug-info --disable-werror
    --firmwarepath=/usr/share/qemu:/usr/share/seabios:/usr/lib/ipxe/qemu
""".split()


def check_version(tree: Path) -> str:
    """Return the tree's series, if the device builds there."""
    if not (tree / "VERSION").is_file() or not (tree / "qapi").is_dir():
        raise LabError(f"{tree} is not a QEMU source tree")
    version = (tree / "VERSION").read_text().strip()
    series = ".".join(version.split(".")[:2])
    if series not in SERIES:
        raise LabError(f"{tree} is QEMU {version}, but pvrdma builds in "
                       f"{' and '.join(SERIES)} only: point QEMU_SRC at one "
                       "of those, or leave it unset to get 10.0")
    return series


def register(tree: Path) -> None:
    for name, anchor, addition in REGISTRATION:
        text = (tree / name).read_text()
        if f"\n{addition}\n" in text:
            continue
        lines = text.split("\n")
        if anchor not in lines:
            raise LabError(f"{tree / name} lacks the line \"{anchor}\", "
                           "before which pvrdma is registered")
        lines.insert(lines.index(anchor), addition)
        (tree / name).write_text("\n".join(lines))


def link(tree: Path) -> None:
    """Add us to the tree as pvrdma/. Doing so again changes nothing."""
    register(tree)
    (tree / "pvrdma").mkdir(exist_ok=True)
    for name, folder in LINKED.items():
        entry = tree / folder / name
        if entry.resolve() != CHECKOUT / name:
            entry.unlink(missing_ok=True)
            entry.symlink_to(CHECKOUT / name)


def _python_path(series: str) -> Path:
    """Return a folder of the Python packages that Debian 12 lacks for QEMU."""
    packages = ["meson/bookworm-backports",
                "python3-pycotap/bookworm-backports"]
    if series != "10.0":
        packages.append("python3-qemu-qmp/trixie-backports")
    root = CACHE / f"python-{series}"
    with locked(root.name):
        cache.Entry(root).ensure(lambda folder: debian.unpack(packages, folder))
    return root / "usr/lib/python3/dist-packages"


def source_tree(suite: str = "") -> Path:
    if os.environ.get("QEMU_SRC") and not suite:
        return Path(os.environ["QEMU_SRC"]).expanduser().resolve()
    suite = suite or os.environ.get("QEMU_SUITE") or SUITES[0]
    tree = BUILD / f"qemu-{suite}"
    if not tree.exists():
        install("build")
        downloads.unpack_source("qemu", suite, tree)
    return tree


@dataclass(frozen=True)
class Objects:
    """A configured build folder."""
    tree: Path
    folder: Path
    env: Mapping[str, str]

    def ninja(self, *words: str, show: bool = True) -> str:
        return run(["ninja", "-C", self.folder, *words], env=self.env,
                   show=show)


def configure(tree: Path, flags: Sequence[str] = (),
              within: Path = BUILD) -> Objects:
    series = check_version(tree)
    install("build")
    command = [str(tree / "configure"), *CONFIGURE, *flags,
               *shlex.split(os.environ.get("CONFIGURE_FLAGS", ""))]
    digest = hashlib.sha256(repr(command).encode()).hexdigest()[:8]
    objects = Objects(tree, within / f"obj-{series}-{digest}",
                      {"PYTHONPATH": str(_python_path(series))})
    if not (objects.folder / "build.ninja").exists():
        say(f"Configuring QEMU {series} in {objects.folder}")
        objects.folder.mkdir(parents=True, exist_ok=True)
        run(command, cwd=objects.folder, env=objects.env)
    return objects


def guest_library() -> None:
    """Build guest/. It is for guests, so QEMU's build has no part in it."""
    sources = sorted((CHECKOUT / "guest").glob("*.c"))
    versions = CHECKOUT / "guest/versions.map"
    inputs = [*sources, versions, CHECKOUT / "guest/library.h",
              CHECKOUT / "hw/rdma/vmw/extension-abi.h"]
    newest = max(path.stat().st_mtime for path in inputs)
    if GUEST_LIBRARY.exists() and GUEST_LIBRARY.stat().st_mtime >= newest:
        return
    say("Building the guest library")
    with staged(GUEST_LIBRARY) as library:
        run(["gcc", "-O2", "-Wall", "-Werror", "-D_GNU_SOURCE", "-fPIC",
             "-fvisibility=hidden", "-shared", "-Wl,-z,defs", *sources,
             "-Xlinker", f"--version-script={versions}", "-o", library])


def build(*, tests: bool = False) -> Objects:
    tree = source_tree()
    series = check_version(tree)
    link(tree)
    objects = configure(tree)
    products = {QEMU: QEMU.name}
    if tests:
        products |= {program: f"pvrdma/tests/qtest/{program.name}"
                     for program in (QTEST, BENCH)}
    say(f"Building QEMU {series}")
    objects.ninja("-k0", *products.values())
    # These are hard links, since a QEMU that runs from its object folder does
    # not look for the host's firmware.
    for product, target in products.items():
        product.unlink(missing_ok=True)
        product.hardlink_to(objects.folder / target)
    guest_library()
    return objects
