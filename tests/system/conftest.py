# SPDX-License-Identifier: GPL-2.0-or-later
"""Gives tests their guests.

Tests that take `pair` share two booted guests, as do those that take
`smp_pair`. A test that takes `boot` starts its own.
"""

import contextlib

import pytest
from pvrdma_lab.lab import lab
from rig import workloads
from support import DATAPATHS, IBDEV, assert_log_is_clean, nodes_for


def pytest_addoption(parser):
    parser.addoption("--datapath", "--way", choices=DATAPATHS,
                     help="take this datapath alone; rxe shows whether a "
                     "failure is the device's")


def pytest_sessionstart():
    if not IBDEV:
        workloads.prepare()


def pytest_generate_tests(metafunc):
    if "datapath" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("datapaths")
    datapaths = [pytest.param(name) for name in mark.args[0].split()]
    datapaths += [pytest.param(name, marks=pytest.mark.long)
                  for name in mark.kwargs.get("long", "").split()]
    forced = metafunc.config.getoption("datapath")
    metafunc.parametrize("datapath", [forced] if forced else datapaths)


def datapath_of(item):
    if not hasattr(item, "callspec"):
        return ""
    return item.callspec.params.get("datapath")


def order_of(item):
    """Tests that can share their guests run one after another."""
    for group, fixture in enumerate(["pair", "smp_pair"]):
        if fixture in item.fixturenames:
            return group, list(DATAPATHS).index(datapath_of(item))
    return 2, 0


def needs_adapter(item):
    return datapath_of(item) == "ibverbs" or "adapter" in item.keywords


def pytest_collection_modifyitems(items):
    """A host with an adapter runs just the tests that need one."""
    has_adapter = bool(IBDEV)
    items[:] = [item for item in items if needs_adapter(item) == has_adapter]
    items.sort(key=order_of)


class SharedLab(contextlib.ExitStack):
    kind = None

    def get(self, datapath, cpus):
        if (datapath, cpus) != self.kind:
            self.close()
            nodes = nodes_for(datapath, cpus=cpus)
            self.guests = self.enter_context(lab(nodes))
            self.kind = datapath, cpus
        return self.guests

    def close(self):
        self.kind = None
        super().close()


@pytest.fixture(scope="session")
def shared():
    with SharedLab() as shared_lab:
        yield shared_lab


def lend(request, shared, datapath, cpus):
    """Lend the shared guests to a test. If it fails, the next gets new ones."""
    failures = request.session.testsfailed
    guests = shared.get(datapath, cpus)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(shared.close)
        yield guests
        if request.session.testsfailed == failures:
            for guest in guests:
                assert_log_is_clean(guest)
            on_failure.pop_all()


@pytest.fixture
def pair(request, shared, datapath):
    """A server and a client."""
    yield from lend(request, shared, datapath, cpus=1)


@pytest.fixture
def smp_pair(request, shared, datapath):
    """A server and a client with two vCPUs each."""
    yield from lend(request, shared, datapath, cpus=2)


@pytest.fixture
def boot(shared):
    """Boots guests for this test alone."""
    shared.close()
    with contextlib.ExitStack() as stack:
        yield lambda nodes, **how: stack.enter_context(lab(nodes, **how))
