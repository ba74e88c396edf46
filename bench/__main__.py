# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs the benchmark, or one part of it inside a guest or a namespace."""

from __future__ import annotations

import sys

from pvrdma_lab import LabError

from . import parts

INNER_PARTS = {"adapter": parts.adapter, "kvm": parts.kvm, "taps": parts.taps}

try:
    if sys.argv[1:]:
        INNER_PARTS[sys.argv[1]]()
    else:
        parts.bench()
except (LabError, OSError) as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(130)
