# SPDX-License-Identifier: GPL-2.0-or-later

pvrdma_driver = static_library('pvrdma-driver', genh, files(
  'driver.c',
  'end.c',
  'machine.c',
  'pair.c',
  'wire.c',
), dependencies: [pvrdma_include, glib, zlib], build_by_default: false)
pvrdma_driver = declare_dependency(
  link_with: pvrdma_driver, sources: genh,
  dependencies: [pvrdma_include, qemuutil, qos, zlib])

executable('pvrdma-test', files(
  'main.c',
  'memory-test.c',
  'queue-test.c',
  'transfer-test.c',
), dependencies: pvrdma_driver, build_by_default: false)
