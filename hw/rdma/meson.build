# SPDX-License-Identifier: GPL-2.0-or-later

# QAPI needs the monitor's commands even in a build that has no RDMA device.
system_ss.add(pvrdma_include, files(
  'monitor/monitor.c',
  'monitor/partition.c',
  'monitor/print.c',
))

pvrdma_ss.add(files(
  'core/buffer.c',
  'core/complete.c',
  'core/cq.c',
  'core/derived.c',
  'core/device.c',
  'core/inline.c',
  'core/mr.c',
  'core/multicast.c',
  'core/pd.c',
  'core/port.c',
  'core/qp-attr.c',
  'core/qp.c',
  'core/queue.c',
  'core/report.c',
  'core/share.c',
  'core/srq.c',
  'core/table.c',
  'core/teardown.c',
  'core/work.c',
  'mem/dma.c',
  'mem/ram.c',
  'mem/store.c',
  'migration/device.c',
  'migration/fields.c',
  'migration/parts.c',
  'migration/qp.c',
  'migration/relations.c',
  'migration/stream.c',
  'monitor/describe.c',
  'sched/turn.c',
  'sched/wake.c',
  'util/adapter-node.c',
  'util/prefix.c',
  'util/socket-address.c',
))

pvrdma_ss.add(pvrdma_isal, files(
  'link/describe.c',
  'link/eth/ether.c',
  'link/links.c',
  'link/loopback.c',
  'link/port.c',
  'link/record.c',
  'link/shm/borrow.c',
  'link/shm/channel.c',
  'link/shm/copy.c',
  'link/shm/dir.c',
  'link/shm/files.c',
  'link/shm/lend.c',
  'link/shm/local.c',
  'link/shm/receive.c',
  'link/shm/send.c',
  'link/tx-queue.c',
  'roce/backend.c',
  'roce/cc/cwnd.c',
  'roce/cc/dcqcn.c',
  'roce/completer.c',
  'roce/datagram.c',
  'roce/fault/aim.c',
  'roce/fault/commands.c',
  'roce/fault/properties.c',
  'roce/fault/send.c',
  'roce/mad.c',
  'roce/migration.c',
  'roce/payload.c',
  'roce/receive.c',
  'roce/requester.c',
  'roce/responder.c',
  'roce/response.c',
  'roce/rollback.c',
  'roce/run.c',
  'roce/schedule.c',
  'roce/transmit.c',
  'roce/unreliable.c',
  'roce/wire/frame.c',
  'roce/wire/packet.c',
))

pvrdma_ss.add(files(
  'link/net/callers.c',
  'link/net/carrier/tcp-stream.c',
  'link/net/carrier/tcp.c',
  'link/net/carrier/tls.c',
  'link/net/discovery.c',
  'link/net/greeting.c',
  'link/net/net.c',
  'link/net/options.c',
  'link/net/path.c',
  'link/net/peers.c',
  'link/net/records.c',
  'link/net/tls-policy.c',
  'link/net/turn.c',
))
if pvrdma_ibverbs.found() and pvrdma_rdmacm.found()
  pvrdma_ss.add(pvrdma_rdmacm,
                files('util/cma.c', 'link/net/carrier/rdma-queue.c',
                                     'link/net/carrier/rdma.c'))
else
  pvrdma_ss.add(files('link/net/carrier/absent.c'))
endif

pvrdma_verbs = files(
  'ibverbs/address.c',
  'ibverbs/ah.c',
  'ibverbs/backend.c',
  'ibverbs/complete.c',
  'ibverbs/events.c',
  'ibverbs/mr.c',
  'ibverbs/open.c',
  'ibverbs/port.c',
  'ibverbs/post.c',
  'ibverbs/probe.c',
  'ibverbs/provider.c',
  'ibverbs/qp.c',
  'ibverbs/ram.c',
  'ibverbs/receive.c',
  'ibverbs/region.c',
  'ibverbs/run.c',
  'ibverbs/srq.c',
  'ibverbs/window.c',
)
if pvrdma_rdmacm.found()
  pvrdma_verbs += files(
    'ibverbs/cm/cm.c',
    'ibverbs/cm/connection.c',
    'ibverbs/cm/from-guest.c',
    'ibverbs/cm/from-host.c',
    'ibverbs/cm/listen.c',
    'ibverbs/cm/peers.c',
  )
else
  pvrdma_verbs += files('ibverbs/cm/absent.c')
endif
if not pvrdma_ibverbs.found()
  pvrdma_verbs = files('ibverbs/absent.c')
endif
pvrdma_ss.add(pvrdma_verbs, files('ibverbs/cm/message.c', 'util/gid-map.c'))
pvrdma_ss.add(when: pvrdma_ibverbs)

pvrdma_ss.add(files(
  'vmw/abandoned.c',
  'vmw/bars.c',
  'vmw/caps.c',
  'vmw/cmd-queue.c',
  'vmw/cmd.c',
  'vmw/doorbell.c',
  'vmw/events.c',
  'vmw/extension.c',
  'vmw/migration.c',
  'vmw/options.c',
  'vmw/pci.c',
  'vmw/regs.c',
  'vmw/ring.c',
  'vmw/sibling.c',
  'vmw/wqe.c',
))
