/*
 * The local link: storing a payload that a peer has lent, and may recall
 *
 * Once a loan is recalled, the peer's guest may put anything in that memory. So
 * bytes are read first, and stored only if the loan has held until then. After
 * a recall, the remaining bytes come from the copy that the peer has put in the
 * ring.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "local.h"

/* This much of a loan is read at a time. It fits in a CPU's registers. */
#define STAGE_BLOCKS 8

static bool roce_loan_is_recalled(const RoceBorrowed *loan)
{
    /*
     * The lent bytes are read before the flag, and the copy after it. Each
     * barrier has its pair in roce_loan_recall().
     */
    smp_rmb();
    return qatomic_load_acquire(loan->is_recalled);
}

/* These two return false, and store nothing, if the loan has been recalled. */
static bool roce_store_lent_bytes(uint8_t *to, const uint8_t *from, size_t len,
                                  const RoceBorrowed *loan)
{
    RdmaBlock stage[STAGE_BLOCKS] QEMU_UNINITIALIZED;

    /* A copy of a constant size is much quicker, and this size is usual. */
    if (len == sizeof(stage)) {
        memcpy(stage, from, sizeof(stage));
    } else {
        memcpy(stage, from, len);
    }
    if (roce_loan_is_recalled(loan)) {
        return false;
    }
    rdma_store_bytes(to, (uint8_t *)stage, len);
    return true;
}

static inline bool roce_store_lent_blocks(uint8_t *to, const uint8_t *from,
                                          const RoceBorrowed *loan)
{
    RdmaBlock stage[STAGE_BLOCKS] QEMU_UNINITIALIZED;

#pragma GCC unroll 8
    for (int i = 0; i < STAGE_BLOCKS; i++) {
        memcpy(&stage[i], from + i * sizeof(RdmaBlock), sizeof(RdmaBlock));
    }
    if (roce_loan_is_recalled(loan)) {
        return false;
    }
#pragma GCC unroll 8
    for (int i = 0; i < STAGE_BLOCKS; i++) {
        rdma_store_block(to + i * sizeof(RdmaBlock), (uint8_t *)&stage[i]);
    }
    return true;
}

/*
 * Returns how many bytes were stored before the loan was recalled. The first
 * piece aligns the rest, and the last has the barriers of a write's end.
 */
static size_t roce_store_lent(uint8_t *to, const uint8_t *from, size_t len,
                              RoceBorrowed loan)
{
    const size_t stage = STAGE_BLOCKS * sizeof(RdmaBlock);
    size_t done = MIN(len, -(uintptr_t)to % stage);

    if (done && !roce_store_lent_bytes(to, from, done, &loan)) {
        return 0;
    }
    smp_wmb();  /* no block may pass the write before this one */
    for (; done + stage < len; done += stage) {
        if (!roce_store_lent_blocks(to + done, from + done, &loan)) {
            return done;
        }
    }
    if (!roce_store_lent_bytes(to + done, from + done, len - done, &loan)) {
        return done;
    }
    return len;
}

void roce_borrowed_store(const RdmaCopier *copier, uint8_t *to,
                         const uint8_t *from, size_t len, size_t offset)
{
    const RoceBorrowed *loan = container_of(copier, RoceBorrowed, copier);
    size_t done = roce_store_lent(to, from, len, *loan);

    if (done < len) {
        rdma_store_bytes(to + done, loan->copy + offset + done, len - done);
    }
}
