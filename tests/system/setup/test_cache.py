# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache has only whole entries."""

import pytest
from pvrdma_lab.host import cache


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
