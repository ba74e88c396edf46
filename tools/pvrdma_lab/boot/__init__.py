# SPDX-License-Identifier: GPL-2.0-or-later
"""The files from which a guest boots. From the bottom up:

  toolchain.py   the compiler of one of Debian's kernels
  guest_root.py  the root for another architecture
  modules.py     building the modules that Debian leaves out
  ramdisk.py     the initramfs, whose scripts are in initramfs/
  boot_files.py  Debian's kernels
  own_kernel.py  a kernel of the user's own
  standalone.py  a root in the initramfs, with none of the host's files
"""
