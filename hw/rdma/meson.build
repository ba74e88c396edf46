# SPDX-License-Identifier: GPL-2.0-or-later

# QAPI needs the monitor's commands even in a build that has no RDMA device.
system_ss.add(pvrdma_include, files(
  'inspect/monitor.c',
  'inspect/partition.c',
  'inspect/print.c',
))

pvrdma_ss.add(files(
  'adapter-node.c',
  'buffer.c',
  'complete.c',
  'cq.c',
  'derived.c',
  'device.c',
  'dma.c',
  'gid.c',
  'inline.c',
  'mr.c',
  'multicast.c',
  'pd.c',
  'port.c',
  'prefix.c',
  'qp-attr.c',
  'qp-state.c',
  'qp.c',
  'queue.c',
  'ram.c',
  'report.c',
  'share.c',
  'slice.c',
  'socket-address.c',
  'srq.c',
  'store.c',
  'table.c',
  'teardown.c',
  'turn.c',
  'wake.c',
  'work.c',
  'inspect/describe.c',
  'migration/device.c',
  'migration/fields.c',
  'migration/parts.c',
  'migration/qp.c',
  'migration/relations.c',
  'migration/stream.c',
))

pvrdma_ss.add(pvrdma_isal, files(
  'roce/aim-commands.c',
  'roce/aim.c',
  'roce/backend.c',
  'roce/completer.c',
  'roce/datagram.c',
  'roce/fault-properties.c',
  'roce/fault.c',
  'roce/mad.c',
  'roce/migration.c',
  'roce/payload.c',
  'roce/rate.c',
  'roce/receive.c',
  'roce/requester.c',
  'roce/responder.c',
  'roce/response.c',
  'roce/rollback.c',
  'roce/run.c',
  'roce/schedule.c',
  'roce/transmit.c',
  'roce/unreliable.c',
  'roce/window.c',
  'roce/link/describe.c',
  'roce/link/ether.c',
  'roce/link/links.c',
  'roce/link/local-borrow.c',
  'roce/link/local-channel.c',
  'roce/link/local-dir.c',
  'roce/link/local-files.c',
  'roce/link/local-lend.c',
  'roce/link/local-receive.c',
  'roce/link/local-send.c',
  'roce/link/local.c',
  'roce/link/loopback.c',
  'roce/link/port.c',
  'roce/link/record.c',
  'roce/link/tx-queue.c',
  'roce/wire/frame.c',
  'roce/wire/packet.c',
))

pvrdma_ss.add(files(
  'roce/host/greeting.c',
  'roce/host/host.c',
  'roce/host/options.c',
  'roce/host/path.c',
  'roce/host/peers.c',
  'roce/host/records.c',
  'roce/host/search.c',
  'roce/host/secrecy.c',
  'roce/host/strangers.c',
  'roce/host/tcp-stream.c',
  'roce/host/tcp.c',
  'roce/host/tls.c',
  'roce/host/turn.c',
))
if pvrdma_ibverbs.found() and pvrdma_rdmacm.found()
  pvrdma_ss.add(pvrdma_rdmacm,
                files('cm-thread.c', 'roce/host/rdma-queue.c',
                                     'roce/host/rdma.c'))
else
  pvrdma_ss.add(files('roce/host/absent.c'))
endif

pvrdma_verbs = files(
  'verbs/address.c',
  'verbs/ah.c',
  'verbs/backend.c',
  'verbs/complete.c',
  'verbs/events.c',
  'verbs/host.c',
  'verbs/mr.c',
  'verbs/port.c',
  'verbs/post.c',
  'verbs/probe.c',
  'verbs/provider.c',
  'verbs/qp.c',
  'verbs/ram.c',
  'verbs/receive.c',
  'verbs/region.c',
  'verbs/run.c',
  'verbs/schedule.c',
  'verbs/srq.c',
  'verbs/window.c',
)
if pvrdma_rdmacm.found()
  pvrdma_verbs += files(
    'verbs/cm/cm.c',
    'verbs/cm/connection.c',
    'verbs/cm/from-guest.c',
    'verbs/cm/from-host.c',
    'verbs/cm/listen.c',
    'verbs/cm/peers.c',
  )
else
  pvrdma_verbs += files('verbs/cm/absent.c')
endif
if not pvrdma_ibverbs.found()
  pvrdma_verbs = files('verbs/absent.c')
endif
pvrdma_ss.add(pvrdma_verbs, files('verbs/cm/message.c', 'verbs/gid-map.c'))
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
