/*
 * Guest memory: finding RAM for a DMA address, reading it and storing to it
 *
 * Other folders reach guest memory only through hw/rdma/mem.h.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_MEM_INTERNAL_H
#define HW_RDMA_MEM_INTERNAL_H

#include "hw/rdma/mem.h"

/* A stretch of DMA addresses that are all writable RAM */
typedef struct RdmaRamSpan {
    dma_addr_t start;
    MemoryRegionCache cache;
} RdmaRamSpan;

/* A contiguous piece of guest RAM. Outside RAM, every field is 0. */
typedef struct RdmaRam {
    uint8_t *hva;
    uint64_t len;
    RdmaRamSpan *span;  /* NULL if QEMU had to translate the address */
} RdmaRam;

/* ram.c. The slow path, for an address that lies in no span */
RdmaRam rdma_ram_translate(RdmaDevice *dev, dma_addr_t addr, uint64_t len,
                           bool is_write);

/* store.c */
void rdma_store(uint8_t *to, RdmaSource *source, size_t len);

#endif
