# SPDX-License-Identifier: GPL-2.0-or-later
"""The lab behind pvrdma-lab, which runs stock guests that have working RDMA.

This package is installed without tools/rig, so it must never import that.
"""
