# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether an adapter of the host can serve as ibdev, as doctor checks it."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import resource
import subprocess
from collections.abc import Callable
from pathlib import Path

from ..host import LabError, qemu_for
from ..host.architecture import HOST
from ..machine.node import Node
from ..machine.qemu import option

ADAPTERS = Path("/sys/class/infiniband")
NODES = Path("/dev/infiniband")
# Each contiguous run of registered pages takes one mapping.
USUAL_MAX_MAP_COUNT = 65530


def names() -> list[str]:
    return sorted(path.name for path in ADAPTERS.glob("*"))


def _usable(node: Path, advice: str) -> str:
    if not os.access(node, os.R_OK | os.W_OK):
        raise LabError(f"cannot read and write {node}: {advice}")
    return str(node)


class Adapter:
    """The lab uses port 1."""

    def __init__(self, name: str) -> None:
        if name not in names():
            raise LabError(f"the host has no RDMA adapter {name!r} (it has: "
                           f"{' '.join(names()) or 'none'})")
        self.name = name
        self.folder = ADAPTERS / name

    def fact(self, file: str) -> str:
        """Return a line from sysfs, or "" if the adapter does not give it."""
        with contextlib.suppress(OSError):
            return (self.folder / file).read_text().strip()
        return ""

    def _port(self) -> str:
        if self.fact("ports/1/link_layer") != "Ethernet":
            raise LabError("it is not RoCE: set the port to Ethernet")
        if "ACTIVE" not in self.fact("ports/1/state"):
            raise LabError("it is down: bring its interface up")
        return f"active, {self.fact('ports/1/rate')}"

    def _gids(self) -> str:
        found = []
        for path in (self.folder / "ports/1/gids").iterdir():
            if self.fact(f"ports/1/gid_attrs/types/{path.name}") == "RoCE v2":
                gid = ipaddress.IPv6Address(path.read_text().strip())
                if not gid.is_link_local:
                    found.append(f"{gid.ipv4_mapped or gid} at {path.name}")
        if not found:
            raise LabError("the port has no RoCEv2 GID beyond its link: give "
                           "its interface an IP address")
        return ", ".join(sorted(found))

    def _verbs_access(self) -> str:
        for path in Path("/sys/class/infiniband_verbs").glob("uverbs*"):
            if (path / "ibdev").read_text().strip() == self.name:
                return _usable(NODES / path.name,
                               "join its group, or install rdma-core's rules")
        raise LabError("it has no device node: load the module ib_uverbs")

    def _cm_access(self) -> str:
        return _usable(NODES / "rdma_cm", "load the module rdma_ucm, which "
                       "rdma_cm with real hosts needs")

    def _memlock(self) -> str:
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if limit == resource.RLIM_INFINITY or not os.geteuid():
            return "no limit"
        # Guest RAM is pinned whole, and again where it is registered.
        needed_mib = 2 * Node().memory_mib
        if limit >> 20 < needed_mib:
            raise LabError(f"{limit >> 20} MiB, but a guest needs "
                           f"{needed_mib}: raise it with ulimit -l")
        return f"{limit >> 20} MiB"

    def _mappings(self) -> str:
        count = int(Path("/proc/sys/vm/max_map_count").read_text())
        if count < USUAL_MAX_MAP_COUNT:
            raise LabError(f"{count} is too few: raise vm.max_map_count")
        return f"{count}, for {count >> 8} MiB of MRs even at worst"

    def refusal(self, properties: str) -> str:
        """Start the device, which tries the adapter. Return why it cannot."""
        done = subprocess.run(
            [qemu_for(HOST), "-nodefaults", "-display", "none", "-S",
             "-monitor", "stdio", "-m", "64M",
             "-object", "memory-backend-memfd,id=ram,size=64M",
             "-M", f"{'virt' if HOST.name == 'arm64' else 'pc'},"
                   "memory-backend=ram",
             "-device", "vmxnet3,addr=10.0,multifunction=on,romfile=",
             "-device",
             f"pvrdma,addr=10.1,ibdev={option(self.name)},{properties}"],
            input="quit\n", text=True, capture_output=True)
        if not done.returncode:
            return ""
        return done.stderr.strip().rpartition("\n")[2] or "QEMU has failed"

    def _device(self) -> str:
        if why := self.refusal("memory-windows=off"):
            raise LabError(why)
        if self.refusal("memory-windows=on"):
            return "starts, but has no memory windows for NVMe-oF and NFS"
        return "starts, and has memory windows"

    def checks(self) -> dict[str, Callable[[], str]]:
        """Each check returns its finding, or raises an error with advice."""
        return {"port 1": self._port, "GIDs": self._gids,
                "verbs": self._verbs_access, "rdma_cm": self._cm_access,
                "locked memory": self._memlock, "mappings": self._mappings,
                "device": self._device}
