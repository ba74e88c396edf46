/*
 * Guest memory that is named by a list of SGEs, and so by keys
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

const char *rdma_buffer_access_error(const RdmaBuffer *buffer)
{
    const char *reason = NULL;

    for (uint32_t i = 0; i < buffer->num_sge && !reason; i++) {
        if (buffer->sge[i].length) {
            reason = rdma_mr_access_error(buffer->pd, &buffer->sge[i],
                                          buffer->access);
        }
    }
    return reason;
}

/*
 * Find the bytes at an offset, shortening *len to what is contiguous. The key
 * is looked up every time, since an MR can go in the middle of a message.
 */
static bool rdma_buffer_locate(const RdmaBuffer *buffer, uint32_t offset,
                               dma_addr_t *addr, uint64_t *len)
{
    for (uint32_t i = 0; i < buffer->num_sge; i++) {
        const RdmaSge *sge = &buffer->sge[i];

        if (offset < sge->length) {
            RdmaMr *mr = rdma_mr_for_access(buffer->pd, sge, buffer->access);
            uint64_t iova = sge->addr + offset;

            *len = MIN(*len, sge->length - offset);
            while (mr && rdma_mr_is_derived(mr)) {
                mr = rdma_mr_follow(mr, &iova, len, buffer->access);
            }
            if (!mr) {
                return false;
            }
            *addr = rdma_mr_translate(mr, iova, len);
            return true;
        }
        offset -= sge->length;
    }
    return false;
}

int rdma_buffer_map(const RdmaBuffer *buffer, uint32_t offset, uint32_t len,
                    struct iovec *iov, int max_iov)
{
    int count = 0;

    /*
     * A peer may READ a flag and then the data that it announces. This pairs
     * with the barrier that the guest has between writing those two.
     */
    smp_rmb();
    while (len) {
        uint64_t run = len;
        dma_addr_t addr;
        void *host;

        if (count == max_iov ||
            !rdma_buffer_locate(buffer, offset, &addr, &run)) {
            return -1;
        }
        host = rdma_dma_map(buffer->pd->dev, addr, &run, false);
        if (!host) {
            return -1;
        }
        iov[count++] = (struct iovec) { host, run };
        offset += run;
        len -= run;
    }
    return count;
}

bool rdma_buffer_store(const RdmaBuffer *buffer, uint32_t offset,
                       RdmaSource *source, uint32_t len)
{
    while (len) {
        uint64_t run = len;
        dma_addr_t addr;

        if (!rdma_buffer_locate(buffer, offset, &addr, &run) ||
            !rdma_dma_store(buffer->pd->dev, addr, source, run)) {
            return false;
        }
        offset += run;
        len -= run;
    }
    return true;
}

bool rdma_buffer_write(const RdmaBuffer *buffer, uint32_t offset,
                       const void *data, uint32_t len)
{
    const struct iovec iov = { (void *)data, len };

    return rdma_buffer_store(buffer, offset, &(RdmaSource) { &iov }, len);
}

bool rdma_buffer_atomic(const RdmaBuffer *buffer, RdmaOpcode opcode,
                        uint64_t compare, uint64_t swap_add, uint64_t *original)
{
    uint64_t len = RDMA_ATOMIC_BYTES;
    dma_addr_t addr;

    if (!rdma_buffer_locate(buffer, 0, &addr, &len) ||
        len != RDMA_ATOMIC_BYTES) {
        return false;
    }
    return rdma_dma_atomic(buffer->pd->dev, addr, opcode, compare, swap_add,
                           original);
}
