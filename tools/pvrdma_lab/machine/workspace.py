# SPDX-License-Identifier: GPL-2.0-or-later
"""What a command finds in a guest: folders, variables and its peers' names."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..boot import ramdisk
from ..host import BUILD, CACHE, CHECKOUT, QEMU, LabError, library_for, say
from ..host.architecture import HOST
from . import addresses, mpi, toolbox
from .file_server import Share
from .node import Node

# The loader cannot preload a path with a space, so a guest has a copy here.
LIBRARY_COPY = "/.lab/libpvrdma-guest.so"
# The guest has file systems of its own here, and does not see the host's.
COVERED = ("/run", "/dev/shm")
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The guest's own files are here, and no folder of the host may hide them.
RESERVED = ("/.lab", "/proc", "/sys")
# The status with which a guest says that its root cannot load the library
NO_LIBRARY = "no library"
MAX_LINKS = 40


def _has_hosts_root(node: Node) -> bool:
    return not node.root and node.architecture == HOST


def _covered_folders() -> list[Path]:
    """Return those of our own folders that a guest's root does not show."""
    folders = {path.resolve() for path in (CHECKOUT, BUILD, CACHE,
                                           QEMU.resolve().parent)}
    covered = {folder for folder in folders if folder.exists()
               and any(Path(top) in folder.parents for top in COVERED)}
    return sorted(folder for folder in covered
                  if not covered.intersection(folder.parents))


def _check_writable(in_guest: Path, on_host: Path) -> None:
    if not on_host.is_dir():
        raise LabError(f"{on_host} is no folder")
    if not in_guest.is_absolute() or ".." in in_guest.parts:
        raise LabError(f"a guest's path starts at /, unlike {in_guest}")
    if in_guest == in_guest.parent or any(map(in_guest.is_relative_to,
                                              RESERVED)):
        raise LabError(f"a writable folder cannot be {in_guest} in a guest")


class Workspace:
    def __init__(self, nodes: Sequence[Node], folder: Path | None,
                 writable: Mapping[Path, Path], environment: Mapping[str, str],
                 library: bool, host_path: str | None) -> None:
        """`writable` maps a path in the guests to a folder of the host."""
        self._host_path = host_path
        self._nodes = nodes
        self._folder = Path(folder).resolve() if folder else None
        self._environment = environment
        for name in environment:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise LabError(f"'{name}' is no variable's name")

        shared = {Path(in_guest): Path(on_host).resolve()
                  for in_guest, on_host in writable.items()}
        for in_guest, on_host in shared.items():
            _check_writable(in_guest, on_host)
        if self._folder == Path("/"):
            say("The current folder is /, so nothing that a guest writes is "
                "kept")
        elif self._folder:
            shared.setdefault(self._folder, self._folder)
        self.writable = shared
        for on_host in writable.values():
            self.check_path(on_host)

        self._library = library and not all(node.rxe for node in nodes)
        for arch in {node.architecture for node in nodes}:
            if self._library and not library_for(arch).exists():
                say("Going on as with --stock, since there is no "
                    f"{library_for(arch)}: run make")
                self._library = False

    def check_path(self, path: Path, links: int = 0) -> None:
        """Fail if a link that a guest could have left leads the path away."""
        path = Path(path).absolute()
        for step in (*reversed(path.parents), path):
            if not step.is_symlink():
                continue
            if links == MAX_LINKS:
                raise LabError(f"the links at {step} go in a circle")
            place, target = step.parent.resolve(), Path(os.path.realpath(step))
            for folder in self.writable.values():
                if (place.is_relative_to(folder)
                        and not target.is_relative_to(folder)):
                    raise LabError(
                        f"{step} is a link to {target}, which a guest could "
                        "have left: remove it, or give that path itself")
            self.check_path(place / step.readlink(), links + 1)

    def _mounts(self, node: Node) -> dict[Path, Share]:
        """Return the shares by their places, each before those within it."""
        mounts = {}
        if _has_hosts_root(node):
            for number, folder in enumerate(_covered_folders()):
                mounts[folder] = Share(f"own{number}", folder)
        for number, (in_guest, on_host) in enumerate(self.writable.items()):
            mounts[in_guest] = Share(f"work{number}", on_host, writable=True)
        return dict(sorted(mounts.items()))

    def shares(self, node: Node) -> list[Share]:
        """Return the writable folders, and that of the library."""
        shares = list(self._mounts(node).values())
        if self._library:
            folder = library_for(node.architecture).resolve().parent
            shares.append(Share("library", folder))
        return shares

    def _variables(self, rank: int) -> dict[str, str]:
        node = self._nodes[rank]
        kind = "rxe" if node.rxe else "vmw_pvrdma"
        ranks = range(len(self._nodes))
        variables = {
            "PVRDMA_RANK": str(rank),
            "PVRDMA_NODES": str(len(ranks)),
            "PVRDMA_ADDRESS": addresses.ipv4(rank, 0),
            "PVRDMA_ADDRESSES": " ".join(addresses.ipv4(peer, 0)
                                         for peer in ranks),
            "PVRDMA_DEVICE": f"{kind}0",
            "PVRDMA_DEVICES": " ".join(f"{kind}{rail}"
                                       for rail in range(node.devices)),
            "PVRDMA_GID_INDEX": str(addresses.IPV4_GID),
            **mpi.VARIABLES}
        path = self._host_path if _has_hosts_root(node) else None
        tools = f"{toolbox.IN_GUEST}:" if toolbox.is_needed(node) else ""
        variables["PATH"] = f"{path or USUAL_PATH}:{tools}/.lab/bin"
        return {**variables, **self._environment}

    def _etc_hosts(self) -> str:
        lines = ["127.0.0.1 localhost\n"]
        for rank, node in enumerate(self._nodes):
            lines += [f"{addresses.ipv4(rank, rail)} "
                      f"{addresses.node_name(rank, rail)}\n"
                      for rail in range(node.devices)]
        return "".join(lines)

    def _mounting(self, node: Node) -> str:
        script = ""
        for in_guest, share in self._mounts(node).items():
            place = shlex.quote(str(in_guest))
            source = f"{ramdisk.SHARES}/{share.name}"
            script += f"\n[ -d {place} ] || mkdir -p {place}"
            if share.writable:
                script += f"\nmount --bind {source} {place}"
                continue
            # As in the root, writes stay in the guest. A link has a name that
            # cannot be taken for options.
            upper = f"/.lab/scratch/{share.name}"
            script += f"""
                mkdir -p /.lab/scratch/upper-too{place} {upper}.work
                ln -s upper-too{place} {upper}
                mount -t overlay own {place} \\
                    -o lowerdir={source},upperdir={upper} \\
                    -o workdir={upper}.work"""
        return script

    def _preloading(self, node: Node) -> str:
        """Add the guest library to the loader's lists, after the user's own.

        The file outlasts env -i, su and sudo, and the variable another /etc.
        """
        users_own = self._environment.get("LD_PRELOAD", "")
        preload = shlex.quote(f"{users_own} {LIBRARY_COPY}".lstrip())
        add = f"""
            echo {shlex.quote(f'export LD_PRELOAD={preload}')} \\
                >>/.lab/environment
            printf '\\n%s\\n' {LIBRARY_COPY} >>/etc/ld.so.preload"""
        name = shlex.quote(library_for(node.architecture).resolve().name)
        copy = (f"\ncp {ramdisk.SHARES}/library/{name} {LIBRARY_COPY}"
                f"\nchmod a+rx {LIBRARY_COPY}")
        if not toolbox.is_needed(node):
            return f"{copy}\n{add}"
        # The library needs glibc, which another root may not have.
        return f"""{copy}
            if said=$(LD_PRELOAD={LIBRARY_COPY} /bin/sh -c : 2>&1) &&
               [ -z "$said" ]; then
                {add}
            else
                echo {NO_LIBRARY}
            fi"""

    def furnishing(self, rank: int) -> str:
        """Return the script that makes a guest ready for commands."""
        node = self._nodes[rank]
        lines = [f"export {name}={shlex.quote(value)}\n"
                 for name, value in self._variables(rank).items()]
        if self._folder and not node.standalone:
            lines.append(f"cd {shlex.quote(str(self._folder))}\n")
        names = " ".join(map(addresses.node_name, range(len(self._nodes))))
        script = f"""
            printf %s {shlex.quote("".join(lines))} >/.lab/environment
            printf '%s\\n' {names} >{mpi.NODE_FILE}
            rm -f /etc/hosts
            printf %s {shlex.quote(self._etc_hosts())} >/etc/hosts"""
        if node.standalone:
            return script
        if len(self._nodes) > 1:
            # tools/agent/folder-locks.c looks for this.
            script += "\n: >/.lab/has-peers"
        if toolbox.is_needed(node):
            modprobe = toolbox.path_of("modprobe", node)
            script += f"\necho {modprobe} >/proc/sys/kernel/modprobe || true"
        if self._library:
            script += self._preloading(node)
        return script + self._mounting(node) + """
            (. /.lab/environment; exec nc -ll -p 514 -e /.lab/lab-rshd) \\
                >/dev/null 2>&1 &"""
