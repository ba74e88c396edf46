# SPDX-License-Identifier: GPL-2.0-or-later
"""Programs of our own, which check every byte that the device delivers."""

import pytest
from programs import finish_ends, mixed_load, start_ends
from support import EVERY_FAULT, datapaths, faults


@datapaths("ethernet local tcp", long="to-rxe from-rxe")
def test_mixed_load(smp_pair):
    mixed_load(smp_pair, seed=1, rounds=20, clean=True)


@datapaths("", long="ibverbs")
def test_mixed_load_on_an_adapter(pair):
    """The guest that plays the host has one vCPU, so these have one too."""
    mixed_load(pair, seed=1, rounds=10, clean=True)


@datapaths("ethernet", long="local tcp")
def test_mixed_load_with_faults(smp_pair):
    """Soft-RoCE 6.1 stalls under this load, even between two of its own."""
    with faults(smp_pair, EVERY_FAULT):
        mixed_load(smp_pair, seed=2, rounds=10, clean=False)


@datapaths("", long="ethernet local tcp")
@pytest.mark.parametrize("seed", [3, 4])
def test_mixed_load_at_length(smp_pair, seed):
    mixed_load(smp_pair, seed=seed, rounds=1000, clean=True, seconds=600)
    with faults(smp_pair, EVERY_FAULT):
        mixed_load(smp_pair, seed=seed, rounds=100, clean=False, seconds=600)


def inline_sends(pair, receives):
    served, _ = finish_ends(start_ends(pair, "inline-sends", receives))
    assert served == "100 of 100 intact\n"


@datapaths("ethernet local to-rxe", long="ibverbs")
def test_inline_sends_that_wait_for_receives(pair):
    inline_sends(pair, "late")


@datapaths("ethernet local", long="to-rxe")
def test_inline_sends_under_loss(pair):
    with faults(pair[1:], {"drop": 0.1}):
        inline_sends(pair, "early")


def poll_bytes(pair, count):
    """This can find a fault only while the host runs two threads at once."""
    awaited = 0
    for _ in range(10):
        served, _ = finish_ends(start_ends(pair, "polled-byte", count), 120)
        assert served.startswith(f"0 of {count} came back, ")
        awaited += int(served.split()[-2])
        if awaited >= count // 4:
            return
    pytest.fail(f"the server was in time for only {awaited} bytes")


@datapaths("ethernet local")
def test_a_byte_polled_for_the_peer_stays_clear(smp_pair):
    poll_bytes(smp_pair, 4000)


@datapaths("ethernet")
def test_a_byte_polled_within_one_guest_stays_clear(smp_pair):
    poll_bytes([smp_pair[0]] * 2, 10000)
