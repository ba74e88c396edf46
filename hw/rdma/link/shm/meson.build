# SPDX-License-Identifier: GPL-2.0-or-later

pvrdma_ss.add(files(
  'borrow.c',
  'channel.c',
  'copy.c',
  'dir.c',
  'files.c',
  'lend.c',
  'local.c',
  'receive.c',
  'send.c',
))
