# SPDX-License-Identifier: GPL-2.0-or-later
"""The benchmark, which make bench runs. It may import the rig and the lab.

From the bottom up:

  device/        pvrdma-bench, which measures the device without a guest
  nvme.py        NVMe over Fabrics between two guests
  kvm_counts.py  what a guest's work costs under KVM, with empty-polls.c
  figures.py     the samples as a table and as a plot
  parts.py       the measurements
"""
