# SPDX-License-Identifier: GPL-2.0-or-later
"""Faults on demand, and the monitor's view of a real guest."""

from bench.nvme import nvme_disk, nvme_target
from storage import verify_disk
from support import (EVERY_FAULT, await_progress, datapaths, faults, rping,
                     start_rping)


@datapaths("ethernet local", long="tcp from-rxe")
def test_one_percent_of_each(pair):
    with faults(pair, EVERY_FAULT, at_least=11):
        rping(pair, 50)
        with nvme_target(pair[0]), nvme_disk(*pair) as disk:
            verify_disk(pair[1], disk, size="2m")


@datapaths("ethernet local ibverbs")
def test_forced_error(pair):
    server, client = pair
    jobs = start_rping(pair)
    await_progress(client)
    qp, = (qp for qp in client.device.qps() if qp.type == "RC")
    client.device.fail_qp(qp.qpn)
    qp, = (qp for qp in client.device.qps() if qp.type == "RC")
    assert qp.state == "ERR" and "forced" in qp.last_error
    for guest, job in zip(pair, jobs):
        guest.run("pkill -9 rping || true")
        job.result()
    rping(pair)
