/*
 * The local link: lending guest RAM to a peer, which then copies only once
 *
 * A loan lasts until the peer has read its record. If the guest is to have the
 * memory back sooner, the loan is recalled: we copy the payload into the ring
 * after all. The peer thus never gets what the guest has put there since, and
 * we never wait for the peer. abi.h has the protocol.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "local.h"

/* Below this, the second copy costs less than a loan. */
#define LEAST_BYTES (4 * KiB)

/* Short READ responses can use up the loans. Later ones are then copied. */
#define MAX_LOANS   (ROCE_SHM_RING / LEAST_BYTES)

/* The peer can write to the ring, so we keep our own note of each loan. */
typedef struct RoceLoan {
    uint32_t index;     /* of its record */
    uint32_t length;
    const void *holder;   /* NULL once the loan has ended */
    struct iovec ranges[ROCE_LOAN_RANGES];
} RoceLoan;

struct RoceLender {
    RdmaDevice *dev;
    RoceChannel *channel;
    RoceFiles *files;
    uint32_t num_live;      /* loans that have not ended */
    Notifier on_release;    /* in dev->ram.on_release while num_live > 0 */

    /* A circular array. The indices run freely, and are reduced at each use. */
    uint32_t oldest;
    uint32_t next;
    RoceLoan loans[MAX_LOANS];
};

static RoceLoanTerms *roce_lender_terms(RoceLender *lender, uint32_t index)
{
    return roce_channel_at(lender->channel, index) + sizeof(RoceRecord);
}

static bool roce_lender_try(RoceLender *lender, const RoceBurst *burst)
{
    uint32_t index = lender->channel->own_index;
    RoceRecord *record = roce_channel_at(lender->channel, index);
    RoceLoanTerms *terms = roce_lender_terms(lender, index);
    RoceLoan *loan = &lender->loans[lender->next % MAX_LOANS];
    unsigned count;

    if (burst->iov_count > ROCE_LOAN_RANGES ||
        lender->next - lender->oldest == MAX_LOANS ||
        !roce_files_are_usable(lender->files)) {
        return false;
    }
    count = iov_copy(loan->ranges, ROCE_LOAN_RANGES, burst->iov,
                     burst->iov_count, burst->iov_offset, burst->length);
    for (unsigned i = 0; i < count; i++) {
        if (!roce_files_locate(lender->files, &loan->ranges[i],
                               &terms->ranges[i])) {
            return false;
        }
    }
    terms->num_ranges = count;
    terms->is_recalled = false;
    roce_record_write_headers(record, burst);
    record->packets = burst->packets | ROCE_RECORD_IS_LOAN;

    loan->index = index;
    loan->length = burst->length;
    loan->holder = burst->holder;
    lender->next++;
    if (!lender->num_live++) {
        notifier_list_add(&lender->dev->ram.on_release, &lender->on_release);
    }
    lender->dev->counters[RDMA_COUNT_LENT_BYTES] += burst->length;
    return true;
}

static void roce_loan_end(RoceLender *lender, RoceLoan *loan)
{
    if (!loan->holder) {
        return;
    }
    assert(lender->num_live);
    loan->holder = NULL;
    if (!--lender->num_live) {
        notifier_remove(&lender->on_release);
    }
}

/* End the loans whose records the peer has read. A lie harms only the peer. */
void roce_lender_settle(RoceLender *lender)
{
    RoceChannel *channel = lender->channel;
    uint32_t unread;

    if (lender->oldest == lender->next) {
        return;
    }
    /* Pairs with the receiver's release, after it has read a record. */
    unread = channel->own_index - qatomic_load_acquire(&channel->indices->head);
    for (; lender->oldest != lender->next; lender->oldest++) {
        RoceLoan *loan = &lender->loans[lender->oldest % MAX_LOANS];

        /* A loan is unread while it lies within the last `unread` bytes. */
        if (channel->own_index - loan->index <= MIN(unread, ROCE_SHM_RING)) {
            return;
        }
        roce_loan_end(lender, loan);
    }
}

static void roce_loan_recall(RoceLender *lender, RoceLoan *loan)
{
    RoceLoanTerms *terms = roce_lender_terms(lender, loan->index);

    trace_roce_local_recall(loan->index, loan->length);
    iov_to_buf(loan->ranges, ROCE_LOAN_RANGES, 0, terms + 1, loan->length);
    /* The copy is whole before the flag is seen, by roce_loan_is_recalled(). */
    qatomic_store_release(&terms->is_recalled, true);
    /* The flag is seen before whatever the guest next puts in its memory. */
    smp_mb();
    lender->dev->counters[RDMA_COUNT_RECALLED_BYTES] += loan->length;
    roce_loan_end(lender, loan);
}

/* The oldest goes first, so that READ responses are read in their order. */
static void roce_lender_recall(RoceLender *lender, const void *holder)
{
    roce_lender_settle(lender);
    for (uint32_t at = lender->oldest; at != lender->next; at++) {
        RoceLoan *loan = &lender->loans[at % MAX_LOANS];

        if (loan->holder && (!holder || loan->holder == holder)) {
            roce_loan_recall(lender, loan);
        }
    }
}

/*
 * A QP's READs must see memory in their order: a program may READ data, and
 * then a version that vouches for it. A response that we copied now would be
 * older than one that the peer has yet to read from RAM. So while the channel
 * has any unread loan, even a short response is lent, and if it cannot be, the
 * lent responses are recalled.
 */
bool roce_lender_lend(RoceLender *lender, const RoceBurst *burst, bool has_room)
{
    bool is_behind_loan = burst->kind == ROCE_READ_RESPONSE &&
                          lender->oldest != lender->next;

    if (!burst->holder || !burst->length ||
        (burst->length < LEAST_BYTES && !is_behind_loan)) {
        return false;
    }
    if (has_room && roce_lender_try(lender, burst)) {
        return true;
    }
    if (is_behind_loan) {
        roce_lender_recall(lender, burst->holder);
    }
    return false;
}

static void roce_lender_memory_released(Notifier *notifier, void *holder)
{
    roce_lender_recall(container_of(notifier, RoceLender, on_release), holder);
}

RoceLender *roce_lender_new(RdmaDevice *dev, RoceChannel *channel,
                            RoceFiles *files)
{
    RoceLender *lender = g_new0(RoceLender, 1);

    lender->dev = dev;
    lender->channel = channel;
    lender->files = files;
    lender->on_release.notify = roce_lender_memory_released;
    return lender;
}

/* The peer goes on reading a channel that we have closed. */
void roce_lender_free(RoceLender *lender)
{
    roce_lender_recall(lender, NULL);
    assert(!lender->num_live);
    g_free(lender);
}
