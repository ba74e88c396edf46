/*
 * A burst's payload, from and to guest memory
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

/* Point the burst at burst->length bytes of payload in guest memory. */
bool roce_payload_map(Roce *roce, RoceBurst *burst, const RdmaBuffer *from,
                      uint32_t offset)
{
    int count = rdma_buffer_map(from, offset, burst->length, roce->iov,
                                ROCE_MAX_IOV);

    burst->iov = roce->iov;
    burst->iov_count = MAX(count, 0);
    return count >= 0;
}

bool roce_payload_of_send(RoceQp *q, RoceBurst *burst, const RdmaWr *wr,
                          uint32_t offset)
{
    RdmaBuffer source = rdma_wr_buffer(q->qp->pd, wr, RDMA_ACCESS_LOCAL_READ);
    uint8_t *copy = q->roce->inline_payload;

    if (!wr->payload) {
        return roce_payload_map(q->roce, burst, &source, offset);
    }
    /* A packet that is looped back can free the request, with its payload. */
    memcpy(copy, wr->payload + offset, burst->length);
    q->roce->iov[0] = (struct iovec) { copy, burst->length };
    burst->iov = q->roce->iov;
    burst->iov_count = 1;
    return true;
}

bool roce_payload_store(const RoceBurst *burst, const RdmaBuffer *to,
                        uint32_t offset)
{
    RdmaSource source = { burst->iov, burst->iov_offset, burst->copier };

    return rdma_buffer_store(to, offset, &source, burst->length);
}

/*
 * A peer's request is about to change memory, or to tell the guest that it may.
 * The READs that came before it must not see that change, so their responses
 * let their memory go back to the guest. The Roce is the holder for all
 * responses.
 */
void roce_before_delivery(Roce *roce)
{
    roce->deliveries++;
    if (roce->responses_hold_memory) {
        roce->responses_hold_memory = false;
        rdma_mem_release(roce_dev(roce), roce);
    }
}
