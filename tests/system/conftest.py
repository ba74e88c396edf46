# SPDX-License-Identifier: GPL-2.0-or-later
"""Gives tests their guests. Those that take `pair` share a booted one, and so
do those that take `smp_pair`."""

import contextlib

import pytest
from pvrdma_lab.lab import lab
from rig import workloads
from support import IBDEV, WAYS, assert_log_is_clean, nodes_for


def pytest_addoption(parser):
    parser.addoption("--way", choices=WAYS, help="take this way alone; rxe "
                     "shows whether a failure is the device's")


def pytest_sessionstart():
    if not IBDEV:
        workloads.prepare()


def pytest_generate_tests(metafunc):
    if "way" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("ways")
    ways = [pytest.param(way) for way in mark.args[0].split()]
    ways += [pytest.param(way, marks=pytest.mark.long)
             for way in mark.kwargs.get("long", "").split()]
    forced = metafunc.config.getoption("way")
    metafunc.parametrize("way", [forced] if forced else ways)


def way_of(item):
    return item.callspec.params.get("way") if hasattr(item, "callspec") else ""


def turn_of(item):
    """Tests that can share their guests run one after another."""
    for turn, fixture in enumerate(["pair", "smp_pair"]):
        if fixture in item.fixturenames:
            return turn, list(WAYS).index(way_of(item))
    return 2, 0


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if bool(IBDEV) == (
        way_of(item) == "ibverbs" or "adapter" in item.keywords)]
    items.sort(key=turn_of)


class SharedLab(contextlib.ExitStack):
    kind = None

    def get(self, way, cpus):
        if (way, cpus) != self.kind:
            self.close()
            self.guests = self.enter_context(lab(nodes_for(way, cpus=cpus)))
            self.kind = way, cpus
        return self.guests

    def close(self):
        self.kind = None
        super().close()


@pytest.fixture(scope="session")
def shared():
    with SharedLab() as shared_lab:
        yield shared_lab


def lend(request, shared, way, cpus):
    """After a failure, the next test gets new guests."""
    failures = request.session.testsfailed
    guests = shared.get(way, cpus)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(shared.close)
        yield guests
        if request.session.testsfailed == failures:
            for guest in guests:
                assert_log_is_clean(guest)
            on_failure.pop_all()


@pytest.fixture
def pair(request, shared, way):
    """A server and a client."""
    yield from lend(request, shared, way, cpus=1)


@pytest.fixture
def smp_pair(request, shared, way):
    """A server and a client with two vCPUs each."""
    yield from lend(request, shared, way, cpus=2)


@pytest.fixture
def boot(shared):
    """Boots guests for this test alone."""
    shared.close()
    with contextlib.ExitStack() as stack:
        yield lambda nodes, **how: stack.enter_context(lab(nodes, **how))
