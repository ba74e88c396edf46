# SPDX-License-Identifier: GPL-2.0-or-later
"""Stock Linux guests with working RDMA, which a test can command.

The names below are the API that the manual's page "The lab from Python"
describes. This package is installed without tools/rig, so it must never import
that.
"""

from .agent import Job, NodeCrashed, Result
from .device import AimedFault, Device, Qp
from .guest import Guest
from .host import LabError
from .kernel_log import KernelFailure
from .lab import Lab, NoRdma
from .node import Node

__all__ = ["AimedFault", "Device", "Guest", "Job", "KernelFailure", "Lab",
           "LabError", "NoRdma", "Node", "NodeCrashed", "Qp", "Result"]
