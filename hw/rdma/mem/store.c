/*
 * How a message's bytes are stored in guest memory
 *
 * The guest's CPUs may be polling what we write, and may change a byte as soon
 * as they see it. So each byte is stored once, in rising order, and an aligned
 * word in one piece. memcpy() promises none of that.
 *
 * A weakly ordered host, such as Arm, may show stores in another order.
 * Barriers then keep what programs rely on: each write is seen after the
 * previous write, and a write's last bytes after its other bytes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "internal.h"

#define WORD_BYTES sizeof(uint64_t)

/* Store the widest aligned piece that fits, and return its size. */
static inline size_t rdma_store_piece(uint8_t *to, const uint8_t *from,
                                      size_t len)
{
    if (len >= 8 && QEMU_PTR_IS_ALIGNED(to, 8)) {
        qatomic_set((uint64_t *)to, ldq_he_p(from));
        return 8;
    }
    if (len >= 4 && QEMU_PTR_IS_ALIGNED(to, 4)) {
        qatomic_set((uint32_t *)to, ldl_he_p(from));
        return 4;
    }
    if (len >= 2 && QEMU_PTR_IS_ALIGNED(to, 2)) {
        qatomic_set((uint16_t *)to, lduw_he_p(from));
        return 2;
    }
    qatomic_set(to, *from);
    return 1;
}

void rdma_store_bytes(uint8_t *to, const uint8_t *from, size_t len)
{
    size_t done = 0;

    while (done < len && !QEMU_PTR_IS_ALIGNED(to + done, sizeof(RdmaBlock))) {
        smp_wmb();  /* pairs with the guest's poll, as below */
        done += rdma_store_piece(to + done, from + done, len - done);
    }
    smp_wmb();  /* no block may pass the previous write */
#pragma GCC unroll 8
    for (; done + sizeof(RdmaBlock) < len; done += sizeof(RdmaBlock)) {
        rdma_store_block(to + done, from + done);
    }
    while (done < len) {
        /* A guest that sees the last byte takes the message to be whole. */
        smp_wmb();
        done += rdma_store_piece(to + done, from + done, len - done);
    }
}

/* Store the source's next bytes, which the caller has found at `from`. */
static void rdma_store_run(uint8_t *to, const uint8_t *from, size_t len,
                           RdmaSource *source)
{
    if (source->copier) {
        source->copier->store(source->copier, to, from, len, source->skip);
    } else {
        rdma_store_bytes(to, from, len);
    }
    source->skip += len;
}

/* Where two iovecs meet within a word, that word is put together first. */
static void rdma_store_scattered(uint8_t *to, RdmaSource *source, size_t len)
{
    const struct iovec *iov = source->iov;
    size_t skip = source->skip;

    while (len) {
        uint8_t word[WORD_BYTES];
        size_t run, spare;

        while (skip >= iov->iov_len) {
            skip -= iov->iov_len;
            iov++;
        }
        run = MIN(len, iov->iov_len - skip);
        spare = run < len ? (uintptr_t)(to + run) % WORD_BYTES : 0;
        if (run > spare) {
            run -= spare;
            rdma_store_run(to, iov->iov_base + skip, run, source);
        } else {
            run = MIN(len, WORD_BYTES - (uintptr_t)to % WORD_BYTES);
            iov_to_buf(iov, IOV_MAX, skip, word, run);
            rdma_store_run(to, word, run, source);
        }
        to += run;
        skip += run;
        len -= run;
    }
}

void rdma_store(uint8_t *to, RdmaSource *source, size_t len)
{
    if (source->skip + len <= source->iov->iov_len) {
        rdma_store_run(to, source->iov->iov_base + source->skip, len, source);
    } else {
        rdma_store_scattered(to, source, len);
    }
}
