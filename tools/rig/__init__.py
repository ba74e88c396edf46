# SPDX-License-Identifier: GPL-2.0-or-later
"""The developers' tools behind the Makefile: building, testing and packaging.

They may import pvrdma_lab, and they are never installed.
"""
