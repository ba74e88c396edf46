# SPDX-License-Identifier: GPL-2.0-or-later
"""Builds QEMU with the device, and runs stock guests on it."""
