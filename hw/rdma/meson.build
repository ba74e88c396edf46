# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(pvrdma_include, files('monitor.c'))

pvrdma_ss.add(files(
  'complete.c',
  'cq.c',
  'describe.c',
  'device.c',
  'dma.c',
  'gid-map.c',
  'gid.c',
  'inline.c',
  'migration-qp.c',
  'migration.c',
  'mr.c',
  'pd.c',
  'qp-attr.c',
  'qp.c',
  'queue.c',
  'slice.c',
  'srq.c',
  'stream.c',
  'table.c',
  'teardown.c',
  'turn.c',
  'work.c',
))

pvrdma_ss.add(pvrdma_isal, files(
  'roce/backend.c',
  'roce/completer.c',
  'roce/datagram.c',
  'roce/ether.c',
  'roce/fault.c',
  'roce/frame.c',
  'roce/link.c',
  'roce/local-channel.c',
  'roce/local-receive.c',
  'roce/local-send.c',
  'roce/local.c',
  'roce/migration.c',
  'roce/packet.c',
  'roce/payload.c',
  'roce/reply.c',
  'roce/requester.c',
  'roce/responder.c',
  'roce/schedule.c',
))

pvrdma_verbs = files(
  'verbs/address.c',
  'verbs/backend.c',
  'verbs/events.c',
  'verbs/handle.c',
  'verbs/host.c',
  'verbs/mr.c',
  'verbs/poll.c',
  'verbs/port.c',
  'verbs/post.c',
  'verbs/probe.c',
  'verbs/qp.c',
  'verbs/ram.c',
  'verbs/receive.c',
  'verbs/region.c',
  'verbs/window.c',
)
if not pvrdma_ibverbs.found()
  pvrdma_verbs = files('verbs/absent.c')
endif
pvrdma_ss.add(pvrdma_verbs)
pvrdma_ss.add(when: pvrdma_ibverbs)

pvrdma_ss.add(files(
  'vmw/bars.c',
  'vmw/caps.c',
  'vmw/cmd-queue.c',
  'vmw/cmd.c',
  'vmw/doorbell.c',
  'vmw/events.c',
  'vmw/migration.c',
  'vmw/options.c',
  'vmw/pci.c',
  'vmw/regs.c',
  'vmw/ring.c',
  'vmw/sibling.c',
  'vmw/wqe.c',
))
