# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache has only whole entries, and only those that were needed."""

import sys

import pytest
from pvrdma_lab.host import CHECKOUT, cache, run


def test_an_entry_that_was_cut_short_is_made_again(tmp_path, monkeypatch):
    def interrupted(path):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "CACHE", tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cache.get("entry", interrupted)
    cache.get("entry", lambda path: path.write_text("whole"))
    entry = cache.get("entry", lambda path: pytest.fail("it was made again"))
    assert entry.read_text() == "whole"


def test_a_test_without_guests_leaves_the_cache_empty(tmp_path):
    """With no mirror, an attempt to prepare a kernel would fail at once."""
    said = run([sys.executable, "-B", "-m", "pytest", "tests/system", "-k",
                "test_version.py"], cwd=CHECKOUT,
               env={"XDG_CACHE_HOME": str(tmp_path),
                    "PVRDMA_MIRROR": f"file:{tmp_path}/none"})
    assert " 2 passed" in said
    assert not list(tmp_path.iterdir())
