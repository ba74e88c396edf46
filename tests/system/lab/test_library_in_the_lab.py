# SPDX-License-Identifier: GPL-2.0-or-later
"""The lab gives programs the guest library, and tells of one without it."""

from pvrdma_lab import Node
from pvrdma_lab.host import HOST_RELEASE, debian
from support import finish


def test_it_outlasts_the_environment(start_lab, tmp_path):
    debian.merged_usr(root := tmp_path / "root")
    debian.Suite(HOST_RELEASE).unpack(["sudo"], root)
    guest, = start_lab([Node(overlay=root)])
    for way in "env -i", "su - nobody -s /bin/sh -c '\"$@\"' -- sh", "sudo":
        assert "libpvrdma-guest" in guest.run(f"{way} /bin/cat /proc/self/maps")


def test_the_report_tells_of_a_stock_limit(start):
    output = finish(start("run", "-n1", "--stock", "--",
                          "ibv_uc_pingpong", "-g", "1"), 1)
    assert ("node0: a program without the guest library has been refused a UC "
            "QP") in output
    assert "a program has run without the guest library" in output


def test_the_report_does_not_blame_a_program_that_has_it(start):
    output = finish(start("run", "-n1", "--", "sh", "-c",
                          "timeout 2 ibv_uc_pingpong -g 1"), 124)
    assert "guest library" not in output
