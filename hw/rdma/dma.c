/*
 * Every access by the device to guest memory
 *
 * Only RAM is reached, so an access never runs another device's code.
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
#include "qemu/rcu.h"
#include "internal.h"

static const MemTxAttrs ram_only = { .memory = true };

#define WORD_BYTES sizeof(uint64_t)

typedef uint64_t Block __attribute__((vector_size(16), may_alias));

/* A contiguous piece of guest RAM */
typedef struct RdmaRam {
    MemoryRegion *region;
    uint8_t *host;
    uint64_t len;
} RdmaRam;

/* The piece can be shorter than was asked for. */
static bool rdma_ram_find(RdmaDevice *dev, dma_addr_t addr, uint64_t len,
                          bool is_write, RdmaRam *ram)
{
    MemoryRegion *region;
    hwaddr offset;

    if (!dev->as) {
        return false;
    }
    RCU_READ_LOCK_GUARD();
    region = address_space_translate(dev->as, addr, &offset, &len, is_write,
                                     ram_only);
    if (!memory_region_is_ram(region) || memory_region_is_ram_device(region) ||
        (is_write && memory_region_is_rom(region))) {
        trace_rdma_dma_fault(addr, len, is_write);
        return false;
    }
    *ram = (RdmaRam) {
        region, (uint8_t *)memory_region_get_ram_ptr(region) + offset, len,
    };
    return true;
}

/* Unmapping is how QEMU lets a device tell migration and TCG of a write. */
static void rdma_ram_written(RdmaDevice *dev, const RdmaRam *ram)
{
    memory_region_ref(ram->region);
    address_space_unmap(dev->as, ram->host, ram->len, true, ram->len);
}

/* Store the widest aligned piece that fits, and return its size. */
static size_t rdma_store_piece(uint8_t *to, const uint8_t *from, size_t len)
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

static void rdma_store(uint8_t *to, const uint8_t *from, size_t len)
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

/* Where two vectors meet within a word, that word is put together first. */
static void rdma_store_iov(uint8_t *to, const struct iovec *iov, size_t skip,
                           size_t len)
{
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
            rdma_store(to, iov->iov_base + skip, run);
        } else {
            run = MIN(len, WORD_BYTES - (uintptr_t)to % WORD_BYTES);
            iov_to_buf(iov, IOV_MAX, skip, word, run);
            rdma_store(to, word, run);
        }
        to += run;
        skip += run;
        len -= run;
    }
}

bool rdma_dma_write_iov(RdmaDevice *dev, dma_addr_t addr,
                        const struct iovec *iov, size_t skip, size_t len)
{
    RdmaRam ram;

    if (addr + len < addr) {
        return false;
    }
    for (size_t done = 0; done < len; done += ram.len) {
        if (!rdma_ram_find(dev, addr + done, len - done, true, &ram)) {
            return false;
        }
        rdma_store_iov(ram.host, iov, skip + done, ram.len);
        rdma_ram_written(dev, &ram);
    }
    return true;
}

bool rdma_dma_write(RdmaDevice *dev, dma_addr_t addr, const void *buf,
                    size_t len)
{
    const struct iovec iov = { (void *)buf, len };

    return rdma_dma_write_iov(dev, addr, &iov, 0, len);
}

bool rdma_dma_read(RdmaDevice *dev, dma_addr_t addr, void *buf, size_t len)
{
    RdmaRam ram;

    if (addr + len < addr) {
        return false;
    }
    for (size_t done = 0; done < len; done += ram.len) {
        if (!rdma_ram_find(dev, addr + done, len - done, false, &ram)) {
            return false;
        }
        memcpy(buf + done, ram.host, ram.len);
    }
    return true;
}

static bool rdma_ram_is_word(const RdmaRam *ram, size_t size)
{
    return ram->len == size && QEMU_PTR_IS_ALIGNED(ram->host, size);
}

bool rdma_dma_read_index(RdmaDevice *dev, dma_addr_t addr, uint32_t *index)
{
    RdmaRam ram;

    if (!rdma_ram_find(dev, addr, sizeof(*index), false, &ram) ||
        !rdma_ram_is_word(&ram, sizeof(*index))) {
        return false;
    }
    /*
     * Pairs with the guest's barrier between an entry and its index. A
     * program's receives have none, for which see pvrdma_ring_note_doorbell().
     */
    *index = le32_to_cpu(qatomic_load_acquire((uint32_t *)ram.host));
    return true;
}

void *rdma_dma_map(RdmaDevice *dev, dma_addr_t addr, uint64_t *len,
                   bool is_write)
{
    RdmaRam ram;

    if (!rdma_ram_find(dev, addr, *len, is_write, &ram)) {
        return NULL;
    }
    *len = ram.len;
    return ram.host;
}

bool rdma_dma_atomic(RdmaDevice *dev, dma_addr_t addr, RdmaOpcode opcode,
                     uint64_t compare, uint64_t swap_add, uint64_t *original)
{
    uint64_t *word, seen, wanted;
    RdmaRam ram;

    if (!rdma_ram_find(dev, addr, RDMA_ATOMIC_BYTES, true, &ram) ||
        !rdma_ram_is_word(&ram, RDMA_ATOMIC_BYTES)) {
        return false;
    }
    word = (uint64_t *)ram.host;
    /* A store by the guest between our load and our store must not be lost. */
    if (opcode == RDMA_OP_CMP_SWAP) {
        seen = qatomic_cmpxchg(word, cpu_to_le64(compare),
                               cpu_to_le64(swap_add));
    } else if (!HOST_BIG_ENDIAN) {
        seen = qatomic_fetch_add(word, swap_add);
    } else {
        do {
            seen = qatomic_read(word);
            wanted = cpu_to_le64(le64_to_cpu(seen) + swap_add);
        } while (qatomic_cmpxchg(word, seen, wanted) != seen);
    }
    *original = le64_to_cpu(seen);
    rdma_ram_written(dev, &ram);
    return true;
}
