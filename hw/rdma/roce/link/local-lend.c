/*
 * The local link: lending guest RAM to a peer, which then copies only once
 *
 * A loan lasts until the peer has read its record. If the guest is to have the
 * memory back before that, the loan is recalled: we copy the payload into the
 * ring after all. The peer thus never gets what the guest has put there since,
 * and we never wait for it. local-abi.h has the protocol.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/misc.h"
#include "system/hostmem.h"
#include "local.h"

/* Below this, the second copy costs less than a loan. */
#define LEAST_BYTES (4 * KiB)
#define MAX_LOANS   (ROCE_LOCAL_RING / LEAST_BYTES)

/* A block of guest RAM. Its place in the array is its file's number. */
typedef struct RoceLentFile {
    uint8_t *host;
    uint64_t size;
    uint64_t offset;    /* of the block in its file */
} RoceLentFile;

/* The peer can write to the ring, so we keep our own note of each loan. */
typedef struct RoceLoan {
    uint32_t index;     /* of its record */
    uint32_t length;
    const void *user;  /* NULL once it has ended */
    struct iovec ranges[ROCE_LOAN_RANGES];
} RoceLoan;

struct RoceLender {
    RdmaDevice *dev;
    RoceChannel *channel;
    RoceLentFile files[ROCE_LOCAL_FILES];
    unsigned num_files;
    int offer_errno;    /* of the last file that we failed to pass */

    /* A circular array. Its two indices run on, and are reduced at each use. */
    uint32_t oldest;
    uint32_t next;
    RoceLoan loans[MAX_LOANS];
};

RoceLender *roce_lender_new(RdmaDevice *dev, RoceChannel *channel)
{
    RoceLender *lender = g_new0(RoceLender, 1);

    lender->dev = dev;
    lender->channel = channel;
    return lender;
}

/*
 * A peer could open its read-only descriptor anew through /proc, and a memfd's
 * usual mode would let any user do that for writing.
 */
static int roce_open_for_reading_only(int fd)
{
    g_autofree char *path = g_strdup_printf("/proc/self/fd/%d", fd);

    if (fchmod(fd, S_IRUSR)) {
        return -1;
    }
    return open(path, O_RDONLY | O_CLOEXEC);
}

static bool roce_ram_can_be_lent(RAMBlock *block)
{
    return qemu_ram_is_shared(block) &&
           roce_file_safe_size(qemu_ram_get_fd(block));
}

/* A block is noted even if it cannot be passed, so that we try only once. */
static void roce_lender_offer(RoceLender *lender, void *host)
{
    uint8_t number = lender->num_files;
    ram_addr_t offset;
    RAMBlock *block;
    int fd;

    /* By reading a page that has yet to arrive, a peer would make it zeroes. */
    if (number == ROCE_LOCAL_FILES || migration_in_incoming_postcopy()) {
        return;
    }
    block = qemu_ram_block_from_host(host, false, &offset);
    lender->files[lender->num_files++] = (RoceLentFile) {
        .host = qemu_ram_get_host_addr(block),
        .size = qemu_ram_get_max_length(block),
        .offset = block->fd_offset,
    };
    if (!roce_ram_can_be_lent(block)) {
        return;
    }
    fd = roce_open_for_reading_only(qemu_ram_get_fd(block));
    if (fd < 0 || !roce_channel_send_file(lender->channel, &number, 1, fd)) {
        lender->offer_errno = errno;
    }
    if (fd >= 0) {
        close(fd);
    }
    trace_roce_local_offer(qemu_ram_get_idstr(block), number);
}

/* Returns the number of the file that has that address, or -1. */
static int roce_lender_find_file(RoceLender *lender, const void *host)
{
    for (int number = 0; number < lender->num_files; number++) {
        const RoceLentFile *file = &lender->files[number];

        if ((uintptr_t)host - (uintptr_t)file->host < file->size) {
            return number;
        }
    }
    return -1;
}

bool roce_lender_knows_ram(RoceLender *lender, const void *host)
{
    return roce_lender_find_file(lender, host) >= 0;
}

/*
 * Find the memory in a file that the peer has mapped. If that fails, the peer
 * is offered the file, for later bursts.
 */
static bool roce_lender_locate(RoceLender *lender, const struct iovec *memory,
                               RoceLoanRange *range)
{
    uint32_t mapped = qatomic_read(&lender->channel->indices->mapped_files);
    int number = roce_lender_find_file(lender, memory->iov_base);
    const RoceLentFile *file;

    if (number < 0) {
        roce_lender_offer(lender, memory->iov_base);
        return false;
    }
    file = &lender->files[number];
    *range = (RoceLoanRange) {
        .offset = file->offset + ((uint8_t *)memory->iov_base - file->host),
        .length = memory->iov_len,
        .file = number,
    };
    return mapped & BIT(number);
}

static RoceLoanTerms *roce_lender_terms(RoceLender *lender, uint32_t index)
{
    return roce_channel_at(lender->channel, index) + sizeof(RoceRecord);
}

static uint32_t roce_lender_peers_policy(RoceLender *lender)
{
    return qatomic_read(&lender->channel->indices->loan_policy);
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
        roce_lender_peers_policy(lender) != ROCE_LOANS_WELCOME ||
        lender->dev->ram.is_behind_iommu) {
        return false;
    }
    count = iov_copy(loan->ranges, ROCE_LOAN_RANGES, burst->iov,
                     burst->iov_count, burst->iov_offset, burst->length);
    for (unsigned i = 0; i < count; i++) {
        if (!roce_lender_locate(lender, &loan->ranges[i], &terms->ranges[i])) {
            return false;
        }
    }
    terms->num_ranges = count;
    terms->is_recalled = false;
    roce_record_write_headers(record, burst);
    record->packets = burst->packets | ROCE_RECORD_IS_LOAN;

    loan->index = index;
    loan->length = burst->length;
    loan->user = burst->user;
    lender->next++;
    lender->dev->num_loans++;
    lender->dev->counters[RDMA_COUNT_LENT_BYTES] += burst->length;
    return true;
}

static void roce_loan_end(RoceLender *lender, RoceLoan *loan)
{
    if (loan->user) {
        loan->user = NULL;
        lender->dev->num_loans--;
    }
}

/* End the loans whose records the peer has read. If it lies, it alone loses. */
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
        if (channel->own_index - loan->index <= MIN(unread, ROCE_LOCAL_RING)) {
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
    /* The copy is whole before the flag is seen, by rdma_loan_is_recalled(). */
    qatomic_store_release(&terms->is_recalled, true);
    /* The flag is seen before whatever the guest next puts in its memory. */
    smp_mb();
    lender->dev->counters[RDMA_COUNT_RECALLED_BYTES] += loan->length;
    roce_loan_end(lender, loan);
}

/* The oldest goes first, so that READ responses are read in their order. */
void roce_lender_recall(RoceLender *lender, const void *user)
{
    roce_lender_settle(lender);
    for (uint32_t at = lender->oldest; at != lender->next; at++) {
        RoceLoan *loan = &lender->loans[at % MAX_LOANS];

        if (loan->user && (!user || loan->user == user)) {
            roce_loan_recall(lender, loan);
        }
    }
}

/*
 * A QP's READs must see memory in their order: a program may READ data, and
 * then a version that vouches for it. A response that we copied now would be
 * older than one that the peer has yet to read from RAM. So behind a loan, even
 * a short response is lent, and if it cannot be, the QP's loans are recalled.
 */
bool roce_lender_lend(RoceLender *lender, const RoceBurst *burst, bool has_room)
{
    bool is_behind_loan = burst->kind == ROCE_READ_RESPONSE &&
                          lender->oldest != lender->next;

    if (!burst->user || !burst->length ||
        (burst->length < LEAST_BYTES && !is_behind_loan)) {
        return false;
    }
    if (has_room && roce_lender_try(lender, burst)) {
        return true;
    }
    if (is_behind_loan) {
        roce_lender_recall(lender, burst->user);
    }
    return false;
}

/* The peer goes on reading a channel that we have closed. */
void roce_lender_free(RoceLender *lender)
{
    roce_lender_recall(lender, NULL);
    g_free(lender);
}

/* Stop at the first memory backend in use that cannot be lent, and name it. */
static int roce_find_unlendable(RAMBlock *block, void *name)
{
    Object *owner = memory_region_owner(block->mr);

    if (!object_dynamic_cast(owner, TYPE_MEMORY_BACKEND) ||
        !host_memory_backend_is_mapped(MEMORY_BACKEND(owner)) ||
        roce_ram_can_be_lent(block)) {
        return false;
    }
    *(const char **)name = object_get_canonical_path_component(owner);
    return true;
}

char *roce_lender_obstacle(RoceLender *lender)
{
    const char *name;

    if (roce_lender_peers_policy(lender) == ROCE_LOANS_UNWANTED) {
        return g_strdup("the peer does not have local-direct=on");
    }
    if (roce_lender_peers_policy(lender) != ROCE_LOANS_WELCOME) {
        return g_strdup("the peer could not map this guest's RAM");
    }
    if (lender->dev->ram.is_behind_iommu) {
        return g_strdup("the guest has put the device behind an IOMMU");
    }
    if (migration_in_incoming_postcopy()) {
        return g_strdup("a postcopy migration is under way");
    }
    if (qemu_ram_foreach_block(roce_find_unlendable, &name)) {
        return g_strdup_printf("RAM '%s' must be a memory-backend-memfd with "
                               "share=on, seal=on and hugetlb=off", name);
    }
    if (lender->offer_errno) {
        return g_strdup_printf("RAM could not be passed to the peer: %s",
                               strerror(lender->offer_errno));
    }
    return NULL;
}
