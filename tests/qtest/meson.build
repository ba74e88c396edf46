# SPDX-License-Identifier: GPL-2.0-or-later

pvrdma_driver = static_library('pvrdma-driver', genh, files(
  'busy.c',
  'crowd.c',
  'driver.c',
  'endpoint.c',
  'far-host.c',
  'incast.c',
  'library.c',
  'machine.c',
  'migrate.c',
  'pair.c',
  'peer.c',
  'vcpu.c',
  'wire.c',
  'workload.c',
), dependencies: [pvrdma_include, glib, zlib], build_by_default: false)
pvrdma_driver = declare_dependency(
  link_with: pvrdma_driver, sources: genh,
  dependencies: [pvrdma_include, qemuutil, qos, zlib])

pvrdma_quirks = []
pvrdma_quirks_path = ''
if pvrdma_ibverbs.found()
  pvrdma_quirks = shared_module('pvrdma-quirks', files('quirks.c'),
                                dependencies: glib, build_by_default: false)
  pvrdma_quirks_path = pvrdma_quirks.full_path()
endif

executable('pvrdma-test', files(
  'adapter-test.c',
  'aim-test.c',
  'alike-test.c',
  'any-state-test.c',
  'bounds-test.c',
  'cleaning-test.c',
  'cm-test.c',
  'code-test.c',
  'command-test.c',
  'congestion-test.c',
  'derived-test.c',
  'direct-test.c',
  'error-test.c',
  'extension-test.c',
  'far-host-test.c',
  'fault-test.c',
  'frames-test.c',
  'host-link-test.c',
  'hostile-test.c',
  'inline-test.c',
  'local-test.c',
  'main.c',
  'memory-test.c',
  'migration-test.c',
  'monitor-test.c',
  'neighbour-test.c',
  'plug-test.c',
  'port-test.c',
  'queue-test.c',
  'quirk-test.c',
  'quirk.c',
  'rollback-test.c',
  'sharing-test.c',
  'stall-test.c',
  'stream-test.c',
  'tls-test.c',
  'transfer-test.c',
  'wire-test.c',
), c_args: '-DQUIRKS_LIBRARY="@0@"'.format(pvrdma_quirks_path),
  link_depends: pvrdma_quirks, dependencies: pvrdma_driver,
  build_by_default: false)

executable('pvrdma-bench', files(
  'bench/delay.c',
  'bench/instructions.c',
  'bench/machine.c',
  'bench/main.c',
  'bench/migration.c',
  'bench/stall.c',
  'bench/traffic.c',
), dependencies: pvrdma_driver, build_by_default: false)

# tools/rig/variants.py links these with QEMU, in place of its main().
static_library('pvrdma-fuzz', files(
  'fuzz/cm-steps.c',
  'fuzz/host-steps.c',
  'fuzz/input.c',
  'fuzz/inside.c',
  'fuzz/main.c',
  'fuzz/steps.c',
), dependencies: pvrdma_driver, build_by_default: false)
