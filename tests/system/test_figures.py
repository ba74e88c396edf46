# SPDX-License-Identifier: GPL-2.0-or-later
"""The benchmark's table does not present noise as a result."""

import pytest
from rig import figures

LOSS = "loss0.001.write_bw.1048576", "loss0.write_bw.1048576"
SCALE = "scale.local.many", "scale.local.few"
NESTED = "nested.write_bw.65536", "host.write_bw.65536"
RXE = "local.write_bw.64", "rxe.write_bw.64"


@pytest.mark.parametrize("names, values, verdict", [
    (LOSS, [105, 114, 120], "same as no loss, within noise"),
    (LOSS, [70, 80, 90], "same as no loss, within noise"),
    (LOSS, [70, 80, 89], "0.8 x no loss"),
    (SCALE, [50, 140, 200], "same as 10 QPs, within noise"),
    (SCALE, [111, 140, 200], "1.4 x 10 QPs"),
    (NESTED, [95, 98, 99], "same as the host, within noise"),
    (NESTED, [40, 42, 44], "0.42 x host"),
    (RXE, [105, 114, 120], "1.14 x rxe"),
])
def test_a_row_against_its_yardstick(names, values, verdict):
    name, yardstick = names
    table = figures.table({name: values, yardstick: [90, 100, 110]})
    _, row = table.splitlines()
    assert row.endswith(f" {verdict}")
