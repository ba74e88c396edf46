# SPDX-License-Identifier: GPL-2.0-or-later
"""Live migration from one QEMU to another."""

from __future__ import annotations

from typing import Any

from .qemu import Qemu, wait_until


def await_end(source: Qemu, what: str, seconds: float) -> dict[str, Any]:
    """Return the statistics, whether the migration completes or fails."""
    def has_ended() -> bool:
        return source.qmp("query-migrate")["status"] in ("completed", "failed")

    wait_until(has_ended, what, seconds)
    return dict(source.qmp("query-migrate"))


def migrate(source: Qemu, target: Qemu, postcopy: bool) -> dict[str, Any]:
    """Return the statistics. The target was started with -incoming defer."""
    uri = f"unix:{source.name}.migration"
    for qemu in source, target:
        qemu.qmp("migrate-set-capabilities", capabilities=[
            {"capability": "postcopy-ram", "state": postcopy},
            # A head start is in this format, which only a file can hold.
            {"capability": "mapped-ram", "state": False}])
    target.qmp("migrate-incoming", uri=uri)
    source.qmp("migrate-set-parameters", max_bandwidth=1 << 40)
    source.qmp("migrate", uri=uri)
    if postcopy:
        source.qmp("migrate-start-postcopy")
    statistics = await_end(source, "the migration", 120)
    if statistics["status"] == "failed":
        raise source.failure(f"migration failed: {statistics}")
    return statistics
