# SPDX-License-Identifier: GPL-2.0-or-later
"""The product has one version number."""

import re

from pvrdma_lab.host import CHECKOUT, run
from pvrdma_lab.machine.qemu import Qemu
from support import LAB


def newest_release():
    return re.search(r"^## (\S+)$", (CHECKOUT / "CHANGELOG.md").read_text(),
                     re.M)[1]


def test_the_lab():
    assert run([LAB, "--version"]) == f"pvrdma-lab {newest_release()}\n"


def test_the_device(tmp_path):
    words = ["-S", "-device", "vmxnet3,addr=10.0,multifunction=on,romfile=",
             "-device", "pvrdma,addr=10.1"]
    with Qemu("qemu", tmp_path, words) as qemu:
        assert qemu.qmp("query-rdma")[0]["version"] == newest_release()
        assert f"version: {newest_release()}" in qemu.hmp("info rdma")
