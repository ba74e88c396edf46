# SPDX-License-Identifier: GPL-2.0-or-later

pvrdma_ss.add(files(
  'cq.c',
  'device.c',
  'dma.c',
  'mr.c',
  'pd.c',
  'qp-attr.c',
  'qp.c',
  'queue.c',
  'srq.c',
  'table.c',
  'work.c',
))

pvrdma_ss.add(pvrdma_deflate, files(
  'roce/backend.c',
  'roce/completer.c',
  'roce/datagram.c',
  'roce/ether.c',
  'roce/frame.c',
  'roce/link.c',
  'roce/packet.c',
  'roce/payload.c',
  'roce/reply.c',
  'roce/requester.c',
  'roce/responder.c',
  'roce/schedule.c',
))

pvrdma_ss.add(files(
  'vmw/caps.c',
  'vmw/cmd-queue.c',
  'vmw/cmd.c',
  'vmw/doorbell.c',
  'vmw/events.c',
  'vmw/pci.c',
  'vmw/regs.c',
  'vmw/ring.c',
  'vmw/sibling.c',
  'vmw/wqe.c',
))
