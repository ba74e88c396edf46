/*
 * The local link's protocol, between processes on one host
 *
 * A device listens on a SOCK_SEQPACKET socket that is named after its MAC. A
 * channel goes one way: its sender connects, and passes a sealed memfd that
 * holds a page of indices and a ring of records. After that, a byte in either
 * direction means "look at the ring".
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_LOCAL_ABI_H
#define HW_RDMA_ROCE_LOCAL_ABI_H

#include "record.h"

/* This is sent with the memfd. A new protocol takes a new greeting. */
#define ROCE_LOCAL_GREETING "pvrdma local link 1"

#define ROCE_LOCAL_LINE     64
#define ROCE_LOCAL_INDICES  (64 * KiB)  /* a whole page on any host */
#define ROCE_LOCAL_RING     (1 * MiB)

/* Indices count bytes, and are never reduced to the ring's size. */
typedef struct RoceLocalIndices {
    uint32_t tail QEMU_ALIGNED(ROCE_LOCAL_LINE);
    uint32_t head QEMU_ALIGNED(ROCE_LOCAL_LINE);
    /* The receiver's RdmaWakeState, from which the sender knows to signal */
    uint32_t receiver QEMU_ALIGNED(ROCE_LOCAL_LINE);
    /* The sender sets this to be signalled when the ring has room again. */
    uint32_t wants_room;
    /* The receiver's GIDs. Traffic for any other address goes by Ethernet. */
    RdmaGid gids[RDMA_MAX_GIDS] QEMU_ALIGNED(ROCE_LOCAL_LINE);
    /* A receiver that leaves this 0 would close the channel at a UC packet. */
    uint32_t knows_uc;
} RoceLocalIndices;

#endif
