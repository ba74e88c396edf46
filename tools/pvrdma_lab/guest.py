# SPDX-License-Identifier: GPL-2.0-or-later
"""A stock Linux guest with one RDMA device."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import boot_files, machine
from .agent import Agent, Job
from .host import BUILD, CACHE, CHECKOUT, QEMU
from .qemu import Qemu, option, wait_until
from .recording import Recording

SLOT = "10"
DEVICE_ID = "rdma"
# bring_up() adds a guest's addresses so that their GIDs get these indices.
IPV4_GID = 1
IPV6_GID = 2
# The guest's init mounts file systems of its own over these.
COVERED = ("/run", "/dev/shm")


@dataclass(frozen=True)
class Node:
    """The description of a guest, from which a lab starts it."""
    rxe: bool = False           # Soft-RoCE on virtio-net, in place of pvrdma
    properties: Mapping[str, str] = field(default_factory=dict)
    memory_mib: int = 768
    cpus: int = 1
    mtu: int = 1500
    kernel: str = boot_files.USUAL_KERNEL
    arguments: tuple[str, ...] = ()
    standalone: boot_files.Standalone | None = None


class Guest:
    def __init__(self, rank: int, node: Node, folder: Path,
                 netdevs: Sequence[str], log: Recording | None = None) -> None:
        """Start QEMU on the first netdev. Each migration takes the next one."""
        self.rank = rank
        self.node = node
        self.name = f"node{rank}"
        self.mac = f"52:54:00:77:00:{rank + 1:02x}"
        self.ip = f"192.168.77.{rank + 1}"
        self.ip6 = f"fd77::{rank + 1:x}"
        self.device = "rxe0" if node.rxe else "vmw_pvrdma0"
        self.folder = folder
        self._log = log
        self._netdevs = itertools.cycle(netdevs)
        self.agent = Agent(self._launch())

    @property
    def qemu(self) -> Qemu:
        return self.agent.qemu

    def functions(self) -> list[str]:
        """Return the -device option of each PCI function in the slot."""
        nic = f"id=nic,netdev=net,mac={self.mac},romfile=,addr={SLOT}.0"
        if self.node.rxe:
            return [f"virtio-net-pci,{nic}"]
        rdma = f"pvrdma,id={DEVICE_ID},addr={SLOT}.1"
        for name, value in self.node.properties.items():
            rdma += f",{name}={option(value)}"
        return [f"vmxnet3,{nic},multifunction=on", rdma]

    def _launch(self, *extra: str) -> Qemu:
        node = self.node
        boot = boot_files.get(node.kernel)
        words = machine.arguments(boot, machine.accelerator(),
                                  node.memory_mib, node.standalone)
        words += ["-smp", str(node.cpus), "-d", "guest_errors",
                  "-netdev", f"{next(self._netdevs)},id=net"]
        for function in self.functions():
            words += ["-device", function]
        return Qemu(self.name, self.folder, [*node.arguments, *words, *extra],
                    machine.CHANNELS, self._log)

    @contextlib.contextmanager
    def ending_on_panic(self) -> Iterator[None]:
        """Make a panic end QEMU, since a reboot would hide the panic."""
        self.qemu.qmp("set-action", reboot="shutdown")
        yield
        if "-no-reboot" not in self.node.arguments:
            self.qemu.qmp("set-action", reboot="reset")

    def uncover_own_folders(self) -> None:
        """Let the guest see our folders, even where its mounts cover them."""
        for path in CHECKOUT, BUILD, CACHE, QEMU:
            folder = path.resolve()
            if folder.is_file():
                folder = folder.parent
            covered = any(folder.is_relative_to(top) for top in COVERED)
            if covered and folder.exists():
                place = shlex.quote(str(folder))
                # A bind mount of / leaves out all that is mounted on it.
                self.run(f"""
                    mkdir -p /rig/bare {place}
                    mount --bind / /rig/bare
                    mount --bind /rig/bare{place} {place}
                    umount /rig/bare""")

    def bring_up(self) -> Job:
        """Load the drivers, and give the guest its name and addresses."""
        # vmw_pvrdma binds only if vmxnet3 has been bound before it.
        nic, rdma = "vmxnet3", "modprobe vmw_pvrdma"
        if self.node.rxe:
            nic = "virtio_net crc32_generic rdma_rxe"
            rdma = "rdma link add rxe0 type rxe netdev eth0"
        gids = f"/sys/class/infiniband/{self.device}/ports/1/gids"
        return self.start(f"""
            echo {self.name} >/proc/sys/kernel/hostname
            modprobe -a {nic} rdma_ucm
            echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
            ip link set lo up
            ip link set eth0 mtu {self.node.mtu} up
            {rdma}
            await_gid() {{
                until grep -q "^$2" {gids}/$1; do sleep 0.05; done
            }}
            await_gid 0 fe80
            ip address add {self.ip}/24 dev eth0
            await_gid {IPV4_GID} .*ffff
            ip address add {self.ip6}/64 dev eth0
            await_gid {IPV6_GID} fd77""")

    def start(self, script: str) -> Job:
        return Job(self.agent, self.agent.submit(script), script)

    def run(self, script: str, seconds: float = 60) -> str:
        return self.start(script).wait(seconds)

    def until(self, script: str, seconds: float = 60) -> None:
        self.run(f"until {script}; do sleep 0.05; done", seconds)

    def get(self, name: str) -> Any:
        """Return one of the device's properties or counters."""
        return self.qemu.qmp("qom-get", path=DEVICE_ID, property=name)

    def set(self, name: str, value: object) -> None:
        self.qemu.qmp("qom-set", path=DEVICE_ID, property=name, value=value)

    def migrate(self, node: Node | None = None, *,
                postcopy: bool = False) -> dict[str, Any]:
        """Move to a new QEMU with jobs running, and return the statistics."""
        source = self.qemu
        self.node = node or self.node
        target = self._launch("-incoming", "defer")
        try:
            statistics = _migrate(source, target, postcopy)
            # Collect the results that the guest sent before it moved.
            while self.agent.read(0):
                pass
        except BaseException:
            target.stop()
            raise
        source.stop()
        self.agent.qemu = target
        wait_until(lambda: target.qmp("query-status")["running"], "the target")
        return statistics


def _migrate(source: Qemu, target: Qemu, postcopy: bool) -> dict[str, Any]:
    uri = f"unix:{source.name}.migration"
    for qemu in source, target:
        qemu.qmp("migrate-set-capabilities", capabilities=[
            {"capability": "postcopy-ram", "state": postcopy}])
    target.qmp("migrate-incoming", uri=uri)
    source.qmp("migrate-set-parameters", max_bandwidth=1 << 40)
    source.qmp("migrate", uri=uri)
    if postcopy:
        source.qmp("migrate-start-postcopy")

    def has_ended() -> bool:
        return source.qmp("query-migrate")["status"] in ("completed", "failed")

    wait_until(has_ended, "the migration", 120)
    statistics: dict[str, Any] = source.qmp("query-migrate")
    if statistics["status"] == "failed":
        raise source.failure(f"migration failed: {statistics}")
    return statistics
