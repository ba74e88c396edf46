# SPDX-License-Identifier: GPL-2.0-or-later
"""The lab passes nothing that has failed, or that has not run."""

import shutil
import subprocess

import pytest
from programs import SOURCES
from pvrdma_lab import KernelFailure, Lab, LabError, NoRdma, Node
from pvrdma_lab.boot import boot_files, modules
from pvrdma_lab.machine import agent, kernel_log
from pvrdma_lab.machine.qemu import wait_until
from support import finish, pingpong, ports


@pytest.fixture(scope="module")
def mishap(tmp_path_factory):
    """The command that makes the kernel go wrong, less the kind of mishap."""
    folder = tmp_path_factory.mktemp("mishap")
    shutil.copy(SOURCES / "mishap.c", folder)
    (folder / "Kbuild").write_text("obj-m = mishap.o\n")
    module, = modules.build(boot_files.get().release,
                            [modules.Source((str(folder),), ())])
    return f"insmod {module} 2>/dev/null kind"


@pytest.fixture
def alone(lab_keeper):
    lab_keeper.close()


def test_an_oops_is_printed_whole(start, mishap):
    script = f"dmesg -n 1; {mishap}=warning; {mishap}=oops; true"
    output = finish(start("run", "-n1", "--allow-kernel-warning=known mishap",
                          "--logs=.", "--", "sh", "-c", script), 123)
    for part in ("node0 reports:", "BUG: kernel NULL pointer", "Call Trace",
                 "mishap_begin", "do_init_module", "end trace"):
        assert part in output
    assert "WARNING" not in output
    log = (start.folder / "node0.log").read_text()
    assert "Linux version" in log and log.count("Call Trace") == 2


def test_only_the_named_warning_is_allowed(alone, mishap):
    with Lab(1, allow_kernel_warnings=["known mishap"]) as lab:
        lab[0].run(f"! {mishap}=warning")
        lab.check()
        lab[0].run(f"! {mishap}=other")
        lab[0].restart()
        with pytest.raises(KernelFailure, match="(?s)cut here.*another mishap"):
            lab.check()


@pytest.mark.long
def test_a_hung_task_ends_the_run(start):
    script = """
        echo 1 >/proc/sys/kernel/hung_task_timeout_secs
        /.lab/busybox mke2fs /dev/vda >/dev/null
        mount /dev/vda /mnt
        fsfreeze -f /mnt
        touch /mnt/file"""
    output = finish(start("run", "-n1", "--disk=8M", "--", "sh", "-ec", script),
                    123)
    assert "blocked for more than" in output and "Call Trace" in output


def test_a_guest_that_is_not_used_again(alone):
    with pytest.raises(KernelFailure, match="Kernel panic"):
        with Lab(3, allow_kernel_warnings=["panic"]) as lab:
            lab[2].start("echo b >/proc/sysrq-trigger")
            wait_until(lambda: lab[2].state == "ended", "the reset")
            with pytest.raises(LabError, match="has reset itself"):
                lab.check()
            lab[1].qemu.process.kill()
            lab[1].qemu.process.wait()
            with pytest.raises(LabError, match="QEMU has ended with status -9"):
                lab.check()
            lab[0].start("echo c >/proc/sysrq-trigger")
            wait_until(lambda: lab[0].state == "ended", "the panic")


@pytest.mark.parametrize("first, is_report", [
    ("BUG: KASAN: slab-use-after-free in f+0x1/0x2", True),
    ("WARNING: possible circular locking dependency detected", True),
    ("WARNING: mm/slub.c:12 at f+0x1/0x2, CPU#0: sh/1", True),
    ("INFO: trying to register non-static key.", True),
    ("INFO: task touch:95 blocked for more than 120 seconds.", True),
    ("BUG kmalloc-64 (Not tainted): Poison overwritten", True),
    ("UBSAN: shift-out-of-bounds in a.c:1:2", True),
    ("kernel BUG at mm/slub.c:12!", True),
    ("watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [sh:1]", True),
    ("general protection fault, maybe for address 0x1: 0000 [#1] SMP", True),
    ("Internal error: Oops: 0000000096000004 [#1] SMP", True),
    ("Spectre V2 : WARNING: Unprivileged eBPF is enabled", False),
    ("nvme nvme0: DEBUG: queue 1", False),
])
def test_kinds_of_report(first, is_report):
    log = kernel_log.KernelLog()
    lines = [f"[    5.000001][   T12] {first}", "[    5.200000] more of it"]
    for line in "WARNING: a program's", *lines, "[    9.000000] later news":
        log.take_line(line)
    assert log.take_reports() == "\n".join(lines * is_report)


@pytest.mark.parametrize("lines, unknown", [
    (["BUG: KASAN: in f", "------------[ cut here ]------------", "known",
      "WARNING: CPU: 0"], "BUG: KASAN"),
    (["BUG: sleeping function that is known", "general protection fault: 0000 "
      "[#1]"], "general protection")])
def test_an_allowed_report_hides_no_other(lines, unknown):
    log = kernel_log.KernelLog(kernel_log.patterns(["known"]))
    for line in lines:
        log.take_line(f"[    5.000000] {line}")
    assert log.take_reports().startswith(f"[    5.000000] {unknown}")


@pytest.mark.parametrize("pattern, advice", [
    ("", "would allow every report"), ("f(", "is no regular expression")])
def test_bad_patterns(start, pattern, advice):
    assert advice in finish(start("run", "--allow-kernel-warning", pattern,
                                  "--", "true"), 125)


def test_commands_in_a_guest_that_is_full(boot, monkeypatch):
    guest, = boot([Node(memory_mib=256)])
    chatty = guest.start("cat /dev/zero &")
    chatty.wait()
    # That is more than a file system in its memory could hold.
    guest.until("[ $(awk '/^wchar/ { print int($2 / 1e6) }' "
                "/proc/$(pidof -s cat)/io) -gt 150 ]")
    chatty.kill()
    guest.run("! cat /dev/zero >/tmp/full")
    result = guest.start("echo ran; exit 3").result()
    assert (result.status, result.stdout) == (3, "ran\n")
    with pytest.raises(LabError, match="nothing listens"):
        guest.wait_listen(9, seconds=0.2)
    assert guest.start("kill -KILL -1; kill -KILL $$").result().status == 137

    monkeypatch.setattr(agent, "MAX_OUTPUT_BYTES", 1 << 20)
    with pytest.raises(LabError, match="more than 1 MiB of output"):
        guest.run("head -c 2M /dev/zero")


def test_a_long_line_and_a_reader_that_leaves(start):
    process = start("run", "-qn1", "--", "sh", "-c",
                    "head -c 50000000 /dev/zero; echo; yes",
                    stderr=subprocess.PIPE)
    assert process.stdout.readline() == f"[node0] {chr(0) * 50000000}\n"
    process.stdout.close()
    assert process.wait(120) == 141
    assert process.stderr.read() == ""


@pytest.mark.parametrize("script, words", [
    ("lab-ctl pause node0", "Stopping node0, which is paused,"),
    ("lab-ctl crash node0", "no command has finished")])
def test_a_command_that_never_finished(start, script, words):
    assert words in finish(start("run", "-n1", "--", *script.split()), 1)


def test_a_run_with_no_rdma(start):
    """A refused call by rdma_cm sends packets, but moves nothing."""
    script = "[ $PVRDMA_RANK = 0 ] || ! rping -c -C 1 -a node0 2>/dev/null"
    output = finish(start("run", "--require-rdma", "--", "sh", "-c", script),
                    122)
    assert "==> RDMA carried nothing; the devices saw no errors\n" in output


def test_the_last_line(alone, capsys):
    with Lab(2, require_rdma=True) as lab:
        with pytest.raises(NoRdma):
            lab.check()
        pingpong(lab, flags="-s 1000")
        lab.check()
        lab.restore()
        with pytest.raises(NoRdma):
            lab.check()
        lab[0].device.aim("nak", nak="operation")
        command = f"ibv_rc_pingpong -g 1 -p {(port := next(ports))}"
        serving = lab[0].start(command)
        lab[0].wait_listen(port)
        lab[1].run(f"! {command} node0")
        serving.result()
    assert capsys.readouterr().err == (
        "==> RDMA carried 200 requests with 200000 bytes; the devices saw 2 "
        "failed requests\n")
