# SPDX-License-Identifier: GPL-2.0-or-later

pvrdma_ss.add(files(
  'callers.c',
  'discovery.c',
  'greeting.c',
  'net.c',
  'options.c',
  'path.c',
  'peers.c',
  'records.c',
  'tls-policy.c',
  'turn.c',
  'carrier/tcp-stream.c',
  'carrier/tcp.c',
  'carrier/tls.c',
))
if pvrdma_has_cm
  pvrdma_ss.add(files('carrier/rdma-queue.c', 'carrier/rdma.c'))
else
  pvrdma_ss.add(files('carrier/absent.c'))
endif
