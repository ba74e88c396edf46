/*
 * The local link: the files of guest RAM that one peer has been given to read
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/misc.h"
#include "system/hostmem.h"
#include "local.h"

/* A block of guest RAM. Its place in the array is its file's number. */
typedef struct RoceLentFile {
    uint8_t *hva;
    uint64_t size;
    uint64_t offset;    /* of the block in its file */
} RoceLentFile;

struct RoceFiles {
    RdmaDevice *dev;
    RoceChannel *channel;
    RoceLentFile all[ROCE_SHM_FILES];
    unsigned count;
    int offer_errno;    /* of the last file that we failed to pass */
};

RoceFiles *roce_files_new(RdmaDevice *dev, RoceChannel *channel)
{
    RoceFiles *files = g_new(RoceFiles, 1);

    *files = (RoceFiles) { dev, channel };
    return files;
}

/*
 * A peer could open its read-only descriptor anew through /proc, and a memfd's
 * usual mode would let any user open it for writing.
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
           roce_file_safe_size(qemu_ram_get_fd(block), 0);
}

/* A block is noted even if it cannot be passed, so that we try only once. */
static void roce_files_offer(RoceFiles *files, void *hva)
{
    uint8_t number = files->count;
    ram_addr_t offset;
    RAMBlock *block;
    int fd;

    /* By reading a page that has yet to arrive, a peer would make it zeroes. */
    if (number == ROCE_SHM_FILES || migration_in_incoming_postcopy()) {
        return;
    }
    block = qemu_ram_block_from_host(hva, false, &offset);
    files->all[files->count++] = (RoceLentFile) {
        .hva = qemu_ram_get_host_addr(block),
        .size = qemu_ram_get_max_length(block),
        .offset = block->fd_offset,
    };
    if (!roce_ram_can_be_lent(block)) {
        return;
    }
    fd = roce_open_for_reading_only(qemu_ram_get_fd(block));
    if (fd < 0 || !roce_channel_send_file(files->channel, &number, 1, fd)) {
        files->offer_errno = errno;
    }
    if (fd >= 0) {
        close(fd);
    }
    trace_roce_local_offer(qemu_ram_get_idstr(block), number);
}

/* Returns the number of the file that has that address, or -1. */
static int roce_files_find(RoceFiles *files, const void *hva)
{
    for (int number = 0; number < files->count; number++) {
        const RoceLentFile *file = &files->all[number];

        if ((uintptr_t)hva - (uintptr_t)file->hva < file->size) {
            return number;
        }
    }
    return -1;
}

bool roce_files_have(RoceFiles *files, const void *hva)
{
    return roce_files_find(files, hva) >= 0;
}

/*
 * Find the memory in a file that the peer has mapped. If that fails, the peer
 * is offered the file, for later bursts.
 */
bool roce_files_locate(RoceFiles *files, const struct iovec *memory,
                       RoceLoanRange *range)
{
    uint32_t mapped = qatomic_read(&files->channel->indices->mapped_files);
    int number = roce_files_find(files, memory->iov_base);
    const RoceLentFile *file;

    if (number < 0) {
        roce_files_offer(files, memory->iov_base);
        return false;
    }
    file = &files->all[number];
    *range = (RoceLoanRange) {
        .offset = file->offset + ((uint8_t *)memory->iov_base - file->hva),
        .length = memory->iov_len,
        .file = number,
    };
    return mapped & BIT(number);
}

static uint32_t roce_files_peers_policy(RoceFiles *files)
{
    return qatomic_read(&files->channel->indices->loan_policy);
}

bool roce_files_are_usable(RoceFiles *files)
{
    return roce_files_peers_policy(files) == ROCE_LOANS_WELCOME &&
           !files->dev->ram.is_behind_iommu;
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

char *roce_files_obstacle(RoceFiles *files)
{
    const char *name;

    if (roce_files_peers_policy(files) == ROCE_LOANS_UNWANTED) {
        return g_strdup("the peer does not have local-direct=on");
    }
    if (roce_files_peers_policy(files) != ROCE_LOANS_WELCOME) {
        return g_strdup("the peer could not map this guest's RAM");
    }
    if (files->dev->ram.is_behind_iommu) {
        return g_strdup("the guest has put the device behind an IOMMU");
    }
    if (migration_in_incoming_postcopy()) {
        return g_strdup("a postcopy migration is under way");
    }
    if (qemu_ram_foreach_block(roce_find_unlendable, &name)) {
        return g_strdup_printf("RAM '%s' must be a memory-backend-memfd with "
                               "share=on, seal=on and hugetlb=off", name);
    }
    if (files->offer_errno) {
        return g_strdup_printf("RAM could not be passed to the peer: %s",
                               strerror(files->offer_errno));
    }
    return NULL;
}
