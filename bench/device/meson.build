# SPDX-License-Identifier: GPL-2.0-or-later

executable('pvrdma-bench', files(
  'delay.c',
  'instructions.c',
  'machine.c',
  'main.c',
  'migration.c',
  'stall.c',
  'traffic.c',
), dependencies: pvrdma_driver, build_by_default: false)
