/*
 * The one door to guest memory
 *
 * Only RAM is reached, so an access never runs another device's code.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/rcu.h"
#include "internal.h"

static const MemTxAttrs ram_only = { .memory = true };

static bool rdma_dma_rw(RdmaDevice *dev, dma_addr_t addr, void *buf,
                        size_t len, bool is_write)
{
    if (addr + len < addr ||
        address_space_rw(dev->as, addr, ram_only, buf, len, is_write)) {
        trace_rdma_dma_fault(addr, len, is_write);
        return false;
    }
    return true;
}

bool rdma_dma_read(RdmaDevice *dev, dma_addr_t addr, void *buf, size_t len)
{
    return rdma_dma_rw(dev, addr, buf, len, false);
}

bool rdma_dma_write(RdmaDevice *dev, dma_addr_t addr, const void *buf,
                    size_t len)
{
    return rdma_dma_rw(dev, addr, (void *)buf, len, true);
}

void *rdma_dma_map(RdmaDevice *dev, dma_addr_t addr, uint64_t *len,
                   bool is_write)
{
    MemoryRegion *region;
    hwaddr offset;

    RCU_READ_LOCK_GUARD();
    region = address_space_translate(dev->as, addr, &offset, len, is_write,
                                     ram_only);
    if (!memory_region_is_ram(region) || memory_region_is_ram_device(region) ||
        (is_write && memory_region_is_rom(region))) {
        trace_rdma_dma_fault(addr, *len, is_write);
        return NULL;
    }
    return memory_region_get_ram_ptr(region) + offset;
}

const char *rdma_buffer_objection(const RdmaBuffer *buffer)
{
    const char *objection = NULL;

    for (uint32_t i = 0; i < buffer->num_sge && !objection; i++) {
        if (buffer->sge[i].length) {
            objection = rdma_mr_objection(buffer->pd, &buffer->sge[i],
                                          buffer->access);
        }
    }
    return objection;
}

/*
 * Find the bytes at an offset, shortening *len to what is contiguous. The key
 * is looked up every time, since an MR can go in the middle of a message.
 */
static bool rdma_buffer_locate(const RdmaBuffer *buffer, uint32_t offset,
                               dma_addr_t *addr, uint64_t *len)
{
    for (uint32_t i = 0; i < buffer->num_sge; i++) {
        const RdmaSge *sge = &buffer->sge[i];

        if (offset < sge->length) {
            RdmaMr *mr = rdma_mr_for_access(buffer->pd, sge, buffer->access);

            if (!mr) {
                return false;
            }
            *len = MIN(*len, sge->length - offset);
            *addr = rdma_mr_translate(mr, sge->addr + offset, len);
            return true;
        }
        offset -= sge->length;
    }
    return false;
}

int rdma_buffer_map(const RdmaBuffer *buffer, uint32_t offset, uint32_t len,
                    struct iovec *iov, int max_iov)
{
    int count = 0;

    while (len) {
        uint64_t run = len;
        dma_addr_t addr;
        void *host;

        if (count == max_iov ||
            !rdma_buffer_locate(buffer, offset, &addr, &run)) {
            return -1;
        }
        host = rdma_dma_map(buffer->pd->dev, addr, &run, false);
        if (!host) {
            return -1;
        }
        iov[count++] = (struct iovec) { host, run };
        offset += run;
        len -= run;
    }
    return count;
}

bool rdma_buffer_write(const RdmaBuffer *buffer, uint32_t offset,
                       const void *data, uint32_t len)
{
    while (len) {
        uint64_t run = len;
        dma_addr_t addr;

        if (!rdma_buffer_locate(buffer, offset, &addr, &run) ||
            !rdma_dma_write(buffer->pd->dev, addr, data, run)) {
            return false;
        }
        data += run;
        offset += run;
        len -= run;
    }
    return true;
}
