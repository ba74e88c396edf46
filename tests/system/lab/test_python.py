# SPDX-License-Identifier: GPL-2.0-or-later
"""The lab as a project has it that installs it with pip."""

import os
import shutil
import subprocess
import sys

import pytest
from pvrdma_lab.host import BUILD, CHECKOUT, run

TESTS_THAT_SHARE = '''
import pytest

pytestmark = pytest.mark.lab(1)
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
seen = []


def test_leaves_a_mess(lab):
    seen.append(lab[0].run(BOOT_ID))
    lab[0].run("timeout 600 sleep 600 & lab-rsh node0 sleep 600 &")
    lab[0].until("[ $(pidof sleep | wc -w) = 2 ]")
    lab[0].device.fault(drop=1)
    lab[0].device.aim("drop")
    lab[0].device.link(up=False)
    lab[0].pause()


def test_finds_it_gone(lab):
    assert lab[0].run(BOOT_ID) in seen
    lab[0].run("! pidof sleep; ibv_devinfo | grep PORT_ACTIVE")
    assert lab[0].device.get("fault-drop") == 0
    assert not lab[0].device.describe()["faults"]


def test_fails(lab):
    lab[0].run(["sh", "-c", "echo '<2>last' $0 >/dev/kmsg", "words"])
    lab[0].device.link(up=False)
    assert False


def test_gets_a_new_guest(lab):
    assert lab[0].run(BOOT_ID) not in seen


def test_whose_kernel_warns(lab):
    lab[0].run("echo '<4>WARNING: of this test' >/dev/kmsg")


def test_is_not_blamed_for_that(lab):
    lab[0].run("true")
'''


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """pip leaves files where it builds, so it is given a copy of the source."""
    folder = tmp_path_factory.mktemp("pip")
    source = folder / "checkout"
    shutil.copytree(CHECKOUT / "tools", source / "tools")
    for name in "pyproject.toml", "meson.build":
        shutil.copy(CHECKOUT / name, source)
    (source / "build").mkdir()
    for name in ("qemu-system-x86_64", "libpvrdma-guest.so", "pvrdma-files",
                 "pvrdma-agent-amd64"):
        (source / "build" / name).symlink_to(BUILD / name)
    run([sys.executable, "-m", "venv", "--system-site-packages",
         "--without-pip", folder / "venv"])
    program = folder / "venv/bin/python"
    run([program, "-m", "pip", "install", "--no-index", "--no-build-isolation",
         "."], cwd=source, env={"PYTHONPATH": ""})
    shutil.rmtree(source / "tools")
    return program


def run_pytest(python, folder):
    return subprocess.run(
        [python, "-B", "-m", "pytest", "-p", "no:cacheprovider"], cwd=folder,
        env={**os.environ, "PYTHONPATH": ""}, text=True, timeout=600,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def test_the_examples(python, lab_keeper):
    lab_keeper.close()
    said = run_pytest(python, CHECKOUT / "examples")
    assert "= 3 passed in" in said, said


def test_the_fixture_shares_restores_and_explains(python, lab_keeper, tmp_path):
    lab_keeper.close()
    (tmp_path / "test_some.py").write_text(TESTS_THAT_SHARE)
    said = run_pytest(python, tmp_path)
    assert "= 2 failed, 4 passed in" in said, said
    assert "FAILED test_some.py::test_whose_kernel_warns" in said
    known, log, _ = said.split("Log of node0")
    assert "link net is down" in known and "last words" in log


def test_the_command_comes_with_it(python):
    assert "ok       QEMU" in run([python.with_name("pvrdma-lab"), "doctor"],
                                  env={"PYTHONPATH": ""})


def test_the_package_alone_is_not_taken_for_a_bundle(tmp_path):
    shutil.copytree(CHECKOUT / "tools/pvrdma_lab", tmp_path / "pvrdma_lab")
    said = run([sys.executable, "-B", "-c", "from pvrdma_lab import host; "
                "print(host.INSTALLED, host.BUNDLED)"], cwd=tmp_path,
               env={"PYTHONPATH": "", "PVRDMA_QEMU": ""})
    assert said.split() == ["True", "False"]
