# SPDX-License-Identifier: GPL-2.0-or-later
"""The virtual machine that every guest runs in, and its accelerator."""

import functools
import os
import tempfile
from pathlib import Path

from . import boot_files
from .agent import BOOT, Agent
from .host import CACHE, LabError, locked, say
from .qemu import Qemu, option

CHANNELS = ("agent", "output")
KVM_BOOT_SECONDS = 8
KERNEL_ARGUMENTS = ("console=ttyS0 loglevel=5 mitigations=off no_timer_check "
                    "cryptomgr.notests nokaslr tsc=reliable panic=-1")


def share(tag: str, folder: Path, *, writable: bool = False) -> list[str]:
    return ["-fsdev", f"local,id={tag},path={option(folder)},multidevs=remap,"
            f"security_model=none,readonly={'off' if writable else 'on'}",
            "-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag}"]


def _ram_backend() -> str:
    """Use a memfd for RAM, or a file in PVRDMA_RAM_DIR to get huge pages.

    QEMU does not align a memfd, so KVM maps one in small pages only.
    """
    if folder := os.environ.get("PVRDMA_RAM_DIR"):
        return (f"memory-backend-file,mem-path={option(folder)},share=on,"
                "align=2M")
    return "memory-backend-memfd"


def arguments(boot: boot_files.BootFiles, accel: str, memory_mib: int,
              standalone: boot_files.Standalone | None = None) -> list[str]:
    """Return QEMU's options for a guest, apart from its network and RDMA.

    A standalone guest gets no 9p share, since a mounted one blocks migration.
    """
    initramfs = boot.initramfs
    if standalone:
        initramfs = boot_files.pack(boot, standalone)
    words = [
        "-accel", accel, "-cpu", "max", "-m", str(memory_mib),
        "-object", f"{_ram_backend()},id=ram,size={memory_mib}M",
        "-machine", "memory-backend=ram,hpet=off",
        # Making up for lost ticks can take all of a nested guest's time.
        "-global", "kvm-pit.lost_tick_policy=discard",
        "-kernel", str(boot.kernel),
        "-initrd", str(initramfs),
        "-append", KERNEL_ARGUMENTS,
        "-chardev", "stdio,id=console,signal=off",
        "-serial", "chardev:console",
        "-device", "virtio-serial-pci,max_ports=4"]
    for name in CHANNELS:
        words += ["-device", f"virtserialport,chardev={name},name={name}"]
    if not standalone:
        # The guest mounts the host's root and the boot files by these tags.
        words += share("root", Path("/")) + share("kit", boot.root)
    return words


def _boots_on_kvm() -> bool:
    words = arguments(boot_files.get(), "kvm", 256)
    say("Trying whether a guest boots on KVM")
    with tempfile.TemporaryDirectory() as folder:
        qemu = Qemu("probe", Path(folder), words, CHANNELS)
        try:
            return bool(Agent(qemu).result(BOOT, KVM_BOOT_SECONDS))
        except LabError:
            return False
        finally:
            qemu.stop()


@functools.cache
def accelerator() -> str:
    """Return "kvm" if a guest boots on it, and otherwise "tcg".

    Some hosts have a /dev/kvm on which no ordinary kernel boots, so this tries
    it, and remembers the result until the host reboots.
    """
    if os.environ.get("PVRDMA_ACCEL"):
        return os.environ["PVRDMA_ACCEL"]
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "tcg"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    verdict = CACHE / "accelerator"
    with locked(verdict.name):
        known = verdict.read_text(errors="replace") if verdict.exists() else ""
        if known not in (f"kvm {boot}", f"tcg {boot}"):
            accel = "kvm" if _boots_on_kvm() else "tcg"
            verdict.write_text(f"{accel} {boot}")
        return verdict.read_text().split()[0]
