/*
 * A burst's payload, from and to guest memory
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

/* The burst has its length already. */
bool roce_payload_map(RoceBurst *burst, const RdmaBuffer *from, uint32_t offset,
                      struct iovec iov[ROCE_MAX_IOV])
{
    int count = rdma_buffer_map(from, offset, burst->length, iov, ROCE_MAX_IOV);

    burst->iov = iov;
    burst->iov_count = MAX(count, 0);
    return count >= 0;
}

static bool roce_store_range(const RoceBurst *burst, uint32_t skip,
                             uint32_t length, const RdmaBuffer *to,
                             uint32_t offset)
{
    offset += skip;
    skip += burst->iov_offset;
    for (const struct iovec *iov = burst->iov; length; iov++) {
        uint32_t run;

        if (skip >= iov->iov_len) {
            skip -= iov->iov_len;
            continue;
        }
        run = MIN(iov->iov_len - skip, length);
        if (!rdma_buffer_write(to, offset, iov->iov_base + skip, run)) {
            return false;
        }
        skip = 0;
        offset += run;
        length -= run;
    }
    return true;
}

/* Programs poll the end of a WRITE to see that all of it has come. */
bool roce_payload_store(const RoceBurst *burst, const RdmaBuffer *to,
                        uint32_t offset)
{
    bool polled = burst->kind == ROCE_WRITE && burst->flags & ROCE_LAST;
    uint32_t end = polled ? MIN(burst->length, sizeof(uint64_t)) : 0;
    uint32_t body = burst->length - end;

    if (!roce_store_range(burst, 0, body, to, offset)) {
        return false;
    }
    smp_wmb();  /* pairs with that poll */
    return roce_store_range(burst, body, end, to, offset);
}
