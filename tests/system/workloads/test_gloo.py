# SPDX-License-Identifier: GPL-2.0-or-later
"""Gloo's collectives, on its ibverbs transport."""

import shlex

import pytest
from programs import SOURCES, through_dlopen
from pvrdma_lab.host import run
from pvrdma_lab.host.architecture import HOST
from pvrdma_lab.machine.addresses import IPV4_GID
from rig import workloads
from support import datapaths, ports, run_both, with_library

ALGORITHMS = "ring", "chunked ring", "halving and doubling"
BYTES, ROUNDS = 1 << 20, 4


@pytest.fixture(scope="module")
def allreduce(tmp_path_factory):
    root = workloads.gloo() / "usr"
    program = tmp_path_factory.mktemp("gloo") / "gloo-allreduce"
    # Unlike the newer tag, RPATH also serves the libraries that Gloo needs.
    run(["g++", "-Wall", "-Werror", "-pthread", "-isystem", root / "include",
         SOURCES / "gloo-allreduce.cc", "-o", program, f"-L{root}/lib",
         "-lgloo", "-Wl,--disable-new-dtags",
         f"-Wl,-rpath,{root}/lib:{root}/lib/{HOST.triplet}"])
    return shlex.quote(str(program))


def assert_allreduce_works(pair, program):
    port = next(ports)
    command = f"{program} $PVRDMA_DEVICE {IPV4_GID} {BYTES} {ROUNDS} {port}"
    before = [guest.device.get("completed-bytes") for guest in pair]
    outputs = run_both(pair, command, f"{command} {pair[0].ip}", port, "tcp",
                       seconds=180)
    for guest, output, sent in zip(pair, outputs, before):
        assert output.splitlines() == [f"checked {name}" for name in ALGORITHMS]
        # Between two ranks, every algorithm sends as much as the array holds.
        assert (guest.device.get("completed-bytes") - sent
                >= len(ALGORITHMS) * ROUNDS * BYTES)


@datapaths("", long="local")
def test_gloo(pair, allreduce):
    assert_allreduce_works(with_library(pair), allreduce)


@datapaths("", long="local")
def test_gloo_through_dlopen(pair, allreduce):
    assert_allreduce_works(with_library(pair, through_dlopen()), allreduce)
