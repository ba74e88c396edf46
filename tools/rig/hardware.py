# SPDX-License-Identifier: GPL-2.0-or-later
"""make check-adapter: the tests on a real adapter, and a report of them."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

from pvrdma_lab.cli import doctor
from pvrdma_lab.cli.adapter import Adapter
from pvrdma_lab.host import CHECKOUT, LabError, run
from pvrdma_lab.machine.qemu import checked_version

from .suites import Tally, chosen, failures, qtests, summary, system_tests

# The other qtests change the host's network, or need rxe or its addresses.
QTESTS = r"/pvrdma/mapped/(?!host-carries-it$|gid-map$)"
SYSTEM_TESTS = ("-m", "datapaths and not long", "tests/system")


def chosen_adapter() -> Adapter:
    if not os.environ.get("IBDEV"):
        raise LabError("name the adapter, as in make check-adapter "
                       "IBDEV=mlx5_0")
    return Adapter(os.environ["IBDEV"])


def _driver(adapter: Adapter) -> str:
    """A software adapter is on no bus, and names its driver in its text."""
    link = adapter.folder / "device/driver"
    return link.resolve().name if link.exists() else adapter.fact("node_desc")


def _provider(adapter: Adapter) -> str:
    """libibverbs loads a provider by the name of the adapter's driver."""
    driver = _driver(adapter)
    stem = "irdma" if driver in ("ice", "i40e") else driver.split("_")[0]
    said = run(["sh", "-c", 'LD_DEBUG=libs ibv_devinfo -d "$0" 2>&1',
                adapter.name])
    loaded = re.findall(r"calling init: (\S+-rdmav\d+\.so)", said)
    return " ".join(Path(path).resolve().name for path in loaded
                    if stem in path or len(loaded) == 1) or "unknown"


def _facts(adapter: Adapter) -> dict[str, str]:
    facts = {
        "adapter": adapter.name,
        "driver": _driver(adapter),
        "model": " ".join(filter(None, map(adapter.fact, (
            "device/vendor", "device/device", "board_id")))),
        "firmware": adapter.fact("fw_ver"),
        "provider": _provider(adapter),
        "rdma-core": run(["dpkg-query", "-Wf", "${Version}", "libibverbs1"]),
        "kernel": f"{platform.release()} on {platform.machine()}",
        "QEMU": checked_version(),
        "device": adapter.checks()["device"](),
    }
    if (CHECKOUT / ".git").exists():
        facts["pvrdma"] = run(["git", "describe", "--always", "--dirty"],
                              cwd=CHECKOUT).strip()
    return {name: fact for name, fact in facts.items() if fact}


def test_and_report() -> Tally:
    """All has been built by now."""
    adapter = chosen_adapter()
    if doctor.report(adapter.name):
        raise LabError("mend what is missing, and run make check-adapter again")
    sys.stdout.flush()
    env = {"PVRDMA_IBDEV": adapter.name}
    if adapter.refusal("memory-windows=on"):
        env["PVRDMA_MEMORY_WINDOWS"] = "off"
    suites: dict[str, Callable[[], Tally]] = {
        "qtest": lambda: qtests(env=env, matching=QTESTS),
        "system": lambda: system_tests(SYSTEM_TESTS, env)}
    tallies = {name: suites[name]() for name in chosen("SUITES", suites)}

    print("\n--- report of make check-adapter")
    for name, fact in _facts(adapter).items():
        print(f"{name:10} {fact}")
    for name, tally in tallies.items():
        print(f"{name:10} {summary(tally)}")
        for test in failures(tally):
            print(f"  failed   {test}")
    print("---")
    return sum(tallies.values(), Tally())
