/*
 * The local link: reading a payload straight from a peer's guest RAM
 *
 * The files and the ranges come from the peer, so each is checked.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/madvise.h"
#include "local.h"

/*
 * All peers together may take this much of QEMU's address space, and one peer
 * as much as the host has memory.
 */
#define MAX_MAPPED (16 * TiB)

typedef struct RoceMapping {
    uint8_t *base;
    uint64_t size;      /* 0 if that number has no file */
} RoceMapping;

struct RoceBorrower {
    RoceChannel *channel;
    RoceMapping files[ROCE_SHM_FILES];
    uint32_t mapped_files;
    uint64_t mapped_bytes;

    /* These belong to the burst that is being delivered. */
    struct iovec ranges[ROCE_LOAN_RANGES];
    RoceBorrowed loan;
};

static uint64_t all_mapped_bytes;

RoceBorrower *roce_borrower_new(RoceChannel *channel)
{
    RoceBorrower *borrower = g_new0(RoceBorrower, 1);

    borrower->channel = channel;
    qatomic_set(&channel->indices->loan_policy, ROCE_LOANS_WELCOME);
    return borrower;
}

void roce_borrower_free(RoceBorrower *borrower)
{
    for (int number = 0; number < ROCE_SHM_FILES; number++) {
        RoceMapping *file = &borrower->files[number];

        if (file->size) {
            munmap(file->base, file->size);
        }
    }
    all_mapped_bytes -= borrower->mapped_bytes;
    g_free(borrower);
}

/*
 * With -overcommit mem-lock=on, the kernel would bring in every page of a
 * mapping that can be read. So the mapping becomes readable only after
 * munlock().
 */
static uint8_t *roce_map_for_reading(int fd, uint64_t size)
{
    uint8_t *base = mmap(NULL, size, PROT_NONE, MAP_SHARED, fd, 0);

    if (base == MAP_FAILED) {
        return NULL;
    }
    if (munlock(base, size) || qemu_madvise(base, size, QEMU_MADV_DONTDUMP) ||
        mprotect(base, size, PROT_READ)) {
        munmap(base, size);
        return NULL;
    }
    return base;
}

void roce_borrower_map(RoceBorrower *borrower, uint8_t number, int fd)
{
    RoceShmIndices *indices = borrower->channel->indices;
    uint64_t size = roce_file_safe_size(fd, 0);
    uint64_t room = MIN(MAX_MAPPED - all_mapped_bytes,
                        qemu_get_host_physmem() - borrower->mapped_bytes);
    uint8_t *base = NULL;

    if (number < ROCE_SHM_FILES && !borrower->files[number].size && size &&
        size <= room) {
        base = roce_map_for_reading(fd, size);
    }
    if (!base) {
        trace_roce_local_refuse("unusable RAM");
        qatomic_set(&indices->loan_policy, ROCE_LOANS_REFUSED);
        return;
    }
    all_mapped_bytes += size;
    borrower->mapped_bytes += size;
    borrower->files[number] = (RoceMapping) { base, size };
    borrower->mapped_files |= BIT(number);
    qatomic_set(&indices->mapped_files, borrower->mapped_files);
}

static bool roce_borrower_find(RoceBorrower *borrower, RoceLoanRange range,
                               struct iovec *memory)
{
    const RoceMapping *file;

    if (range.file >= ROCE_SHM_FILES) {
        return false;
    }
    file = &borrower->files[range.file];
    if (range.offset >= file->size ||
        range.length > file->size - range.offset) {
        return false;
    }
    *memory = (struct iovec) { file->base + range.offset, range.length };
    return true;
}

bool roce_borrower_read_terms(RoceBorrower *borrower,
                              const RoceLoanTerms *terms, RoceBurst *burst)
{
    uint32_t count = qatomic_read(&terms->num_ranges);

    if (count > ROCE_LOAN_RANGES) {
        return false;
    }
    for (uint32_t i = 0; i < count; i++) {
        /* The peer can change a range, so it is read once. */
        RoceLoanRange range = *(volatile RoceLoanRange *)&terms->ranges[i];

        if (!roce_borrower_find(borrower, range, &borrower->ranges[i])) {
            return false;
        }
    }
    borrower->loan = (RoceBorrowed) {
        .copier = { roce_borrowed_store },
        .is_recalled = &terms->is_recalled,
        .copy = (const uint8_t *)(terms + 1),
    };
    burst->iov = borrower->ranges;
    burst->iov_count = count;
    burst->copier = &borrower->loan.copier;
    return iov_size(borrower->ranges, count) == burst->length;
}
