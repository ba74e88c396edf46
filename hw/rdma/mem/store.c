/*
 * How a message's bytes are stored in guest memory
 *
 * The guest's CPUs may be polling what we write, and may change it as soon as
 * they see it. So each byte is stored once, in rising order, and an aligned
 * word in one piece. memcpy() promises none of that.
 *
 * A weakly ordered host, such as Arm, may show stores in another order.
 * Barriers then keep what programs rely on: each write is seen after the one
 * before it, and its last bytes after the rest.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "../core/internal.h"

#define WORD_BYTES sizeof(uint64_t)

/* This much of a loan is read at a time. It fits in a CPU's registers. */
#define STAGE_BLOCKS 8

typedef uint64_t Block __attribute__((vector_size(16), may_alias));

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

static inline void rdma_store_block(uint8_t *to, const uint8_t *from)
{
    Block block;

    memcpy(&block, from, sizeof(block));
    /* It is volatile so that the compiler makes no memcpy() of our loop. */
    *(volatile Block *)to = block;
}

static void rdma_store_bytes(uint8_t *to, const uint8_t *from, size_t len)
{
    size_t done = 0;

    while (done < len && !QEMU_PTR_IS_ALIGNED(to + done, sizeof(Block))) {
        smp_wmb();  /* pairs with the guest's poll, as below */
        done += rdma_store_piece(to + done, from + done, len - done);
    }
    smp_wmb();  /* no block may pass the write before this one */
#pragma GCC unroll 8
    for (; done + sizeof(Block) < len; done += sizeof(Block)) {
        rdma_store_block(to + done, from + done);
    }
    while (done < len) {
        /* A guest that polls the end takes it to mean that all has come. */
        smp_wmb();
        done += rdma_store_piece(to + done, from + done, len - done);
    }
}

static bool rdma_loan_is_recalled(const RdmaLoan *loan)
{
    /*
     * The lent bytes are read before the flag, and the copy after it. Each has
     * its pair in roce_loan_recall().
     */
    smp_rmb();
    return qatomic_load_acquire(loan->is_recalled);
}

/*
 * Once a loan is recalled, the peer's guest may put anything in that memory.
 * So bytes are read first, and stored only if the loan has held until then.
 * These two return false if it has not.
 */
static bool rdma_store_lent_bytes(uint8_t *to, const uint8_t *from, size_t len,
                                  const RdmaLoan *loan)
{
    Block stage[STAGE_BLOCKS] QEMU_UNINITIALIZED;

    /* A copy of a constant size is much quicker, and this is the usual one. */
    if (len == sizeof(stage)) {
        memcpy(stage, from, sizeof(stage));
    } else {
        memcpy(stage, from, len);
    }
    if (rdma_loan_is_recalled(loan)) {
        return false;
    }
    rdma_store_bytes(to, (uint8_t *)stage, len);
    return true;
}

static inline bool rdma_store_lent_blocks(uint8_t *to, const uint8_t *from,
                                          const RdmaLoan *loan)
{
    Block stage[STAGE_BLOCKS] QEMU_UNINITIALIZED;

#pragma GCC unroll 8
    for (int i = 0; i < STAGE_BLOCKS; i++) {
        memcpy(&stage[i], from + i * sizeof(Block), sizeof(Block));
    }
    if (rdma_loan_is_recalled(loan)) {
        return false;
    }
#pragma GCC unroll 8
    for (int i = 0; i < STAGE_BLOCKS; i++) {
        rdma_store_block(to + i * sizeof(Block), (uint8_t *)&stage[i]);
    }
    return true;
}

/*
 * Returns how many bytes were stored before the loan was recalled. The first
 * piece aligns the rest, and the last has the barriers of a write's end.
 */
static size_t rdma_store_lent(uint8_t *to, const uint8_t *from, size_t len,
                              RdmaLoan loan)
{
    const size_t stage = STAGE_BLOCKS * sizeof(Block);
    size_t done = MIN(len, -(uintptr_t)to % stage);

    if (done && !rdma_store_lent_bytes(to, from, done, &loan)) {
        return 0;
    }
    smp_wmb();  /* no block may pass the write before this one */
    for (; done + stage < len; done += stage) {
        if (!rdma_store_lent_blocks(to + done, from + done, &loan)) {
            return done;
        }
    }
    if (!rdma_store_lent_bytes(to + done, from + done, len - done, &loan)) {
        return done;
    }
    return len;
}

/* Store the source's next bytes, which the caller has found at `from`. */
static void rdma_store_run(uint8_t *to, const uint8_t *from, size_t len,
                           RdmaSource *source)
{
    if (source->loan) {
        size_t done = rdma_store_lent(to, from, len, *source->loan);

        if (done < len) {
            rdma_store_bytes(to + done,
                             source->loan->copy + source->skip + done,
                             len - done);
        }
    } else {
        rdma_store_bytes(to, from, len);
    }
    source->skip += len;
}

/* Where two vectors meet within a word, that word is put together first. */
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
