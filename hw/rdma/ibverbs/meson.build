# SPDX-License-Identifier: GPL-2.0-or-later

pvrdma_ss.add(files('cm/message.c'))
if not pvrdma_ibverbs.found()
  pvrdma_ss.add(files('absent.c'))
  subdir_done()
endif

pvrdma_ss.add(pvrdma_ibverbs, files(
  'address.c',
  'ah.c',
  'backend.c',
  'complete.c',
  'events.c',
  'mr.c',
  'open.c',
  'port.c',
  'post.c',
  'probe.c',
  'provider.c',
  'qp.c',
  'ram.c',
  'receive.c',
  'region.c',
  'run.c',
  'srq.c',
  'window.c',
))
if pvrdma_has_cm
  pvrdma_ss.add(files(
    'cm/cm.c',
    'cm/connection.c',
    'cm/from-guest.c',
    'cm/from-host.c',
    'cm/listen.c',
    'cm/peers.c',
  ))
endif
