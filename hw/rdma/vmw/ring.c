/*
 * Page directories, and the rings that lie in them
 *
 * Indices count modulo twice the depth, which tells full from empty.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "pvrdma.h"

bool pvrdma_pages_read(RdmaDevice *dev, dma_addr_t directory, uint32_t count,
                       PvrdmaPages *pages, Error **errp)
{
    g_autofree uint64_t *addr = NULL;

    if (count > PVRDMA_DIRECTORY_PAGES) {
        error_setg(errp, "a page directory cannot have %u pages", count);
        return false;
    }
    addr = g_new(uint64_t, count);
    for (uint32_t at = 0; at < count; at += PVRDMA_TABLE_ENTRIES) {
        uint64_t table;

        if (!rdma_dma_read(dev, directory, &table, sizeof(table)) ||
            !rdma_dma_read(dev, le64_to_cpu(table), &addr[at], sizeof(*addr) *
                           MIN(count - at, PVRDMA_TABLE_ENTRIES))) {
            error_setg(errp, "the page directory is not in RAM");
            return false;
        }
        directory += sizeof(table);
    }
    for (uint32_t i = 0; i < count; i++) {
        le64_to_cpus(&addr[i]);
        if (addr[i] % PVRDMA_PAGE_SIZE) {
            error_setg(errp, "page 0x%" PRIx64 " is not aligned", addr[i]);
            return false;
        }
    }
    *pages = (PvrdmaPages) { g_steal_pointer(&addr), count };
    return true;
}

uint32_t pvrdma_stride(RdmaRingKind kind, uint32_t max_sge)
{
    size_t sges = max_sge * sizeof(PvrdmaSge);

    switch (kind) {
    case RDMA_RING_SEND:
        return pow2ceil(sizeof(PvrdmaSendHeader) + sges);
    case RDMA_RING_RECV:
        return pow2ceil(sizeof(PvrdmaRecvHeader) + sges);
    default:
        return sizeof(PvrdmaCqe);
    }
}

/* A ring that has yet to be given its pages */
RdmaRing *pvrdma_ring_alloc(RdmaDevice *dev, uint32_t depth, uint32_t stride,
                            Error **errp)
{
    RdmaRing *ring;

    if (!is_power_of_2(depth)) {
        error_setg(errp, "a depth of %u is not a power of two", depth);
        return NULL;
    }
    ring = g_new(RdmaRing, 1);
    *ring = (RdmaRing) {
        .dev = dev,
        .num_pages = DIV_ROUND_UP((uint64_t)depth * stride, PVRDMA_PAGE_SIZE),
        .depth = depth,
        .stride = stride,
    };
    return ring;
}

RdmaRing *pvrdma_ring_new(RdmaDevice *dev, const PvrdmaPages *pages,
                          const PvrdmaRingLayout *layout, Error **errp)
{
    g_autoptr(RdmaRing) ring = pvrdma_ring_alloc(dev, layout->depth,
                                                 layout->stride, errp);

    if (!ring) {
        return NULL;
    }
    if (layout->first_page + ring->num_pages > pages->count) {
        error_setg(errp, "%u entries do not fit in %u pages", layout->depth,
                   pages->count);
        return NULL;
    }
    ring->indices = pages->addr[0] + layout->indices;
    ring->pages = g_memdup2(&pages->addr[layout->first_page],
                            ring->num_pages * sizeof(*ring->pages));
    return g_steal_pointer(&ring);
}

void pvrdma_ring_free(RdmaRing *ring)
{
    if (ring) {
        g_free(ring->pages);
        g_free(ring);
    }
}

void pvrdma_ring_reset(RdmaRing *ring)
{
    ring->cursor = 0;
    ring->head = 0;
    ring->rung_tail = 0;
}

static uint32_t pvrdma_ring_wrap(const RdmaRing *ring, uint32_t index)
{
    return index & (2 * ring->depth - 1);
}

static uint32_t pvrdma_ring_past_head(const RdmaRing *ring, uint32_t index)
{
    return pvrdma_ring_wrap(ring, index - ring->head);
}

/* Strides are powers of two, so an entry lies within one page. */
static dma_addr_t pvrdma_ring_entry_addr(const RdmaRing *ring, uint32_t index)
{
    uint32_t offset = (index & (ring->depth - 1)) * ring->stride;

    return ring->pages[offset / PVRDMA_PAGE_SIZE] + offset % PVRDMA_PAGE_SIZE;
}

static bool pvrdma_ring_index(RdmaRing *ring, int which, uint32_t *index)
{
    return rdma_dma_read_index(ring->dev, ring->indices + which, index) &&
           *index < 2 * ring->depth;
}

static bool pvrdma_ring_set_index(RdmaRing *ring, int which, uint32_t index)
{
    return ring->is_held ||
           rdma_dma_write_index(ring->dev, ring->indices + which, index);
}

void pvrdma_ring_hold(RdmaRing *ring)
{
    ring->is_held = true;
}

bool pvrdma_ring_publish(RdmaRing *ring, RdmaRingKind kind)
{
    ring->is_held = false;
    if (kind == RDMA_RING_CQ) {
        return pvrdma_ring_set_index(ring, PVRDMA_RING_TAIL, ring->cursor);
    }
    return pvrdma_ring_set_index(ring, PVRDMA_RING_HEAD, ring->head);
}

RdmaRingInfo *pvrdma_ring_describe(RdmaRing *ring, RdmaRingKind kind)
{
    RdmaRingInfo *info = g_new(RdmaRingInfo, 1);

    *info = (RdmaRingInfo) { ring->depth, ring->cursor, ring->head };
    if (kind == RDMA_RING_CQ) {
        pvrdma_ring_index(ring, PVRDMA_RING_HEAD, &info->consumer);
    } else {
        pvrdma_ring_index(ring, PVRDMA_RING_TAIL, &info->producer);
    }
    return info;
}

uint32_t pvrdma_ring_unpolled(RdmaRing *ring)
{
    uint32_t head;

    if (!pvrdma_ring_index(ring, PVRDMA_RING_HEAD, &head)) {
        return ring->depth;
    }
    return MIN(pvrdma_ring_wrap(ring, ring->cursor - head), ring->depth);
}

/* The count that the guest's provider would work out before posting */
uint32_t pvrdma_ring_free_slots(RdmaRing *ring)
{
    uint32_t head_index, tail_index, used;

    if (!pvrdma_ring_index(ring, PVRDMA_RING_HEAD, &head_index) ||
        !pvrdma_ring_index(ring, PVRDMA_RING_TAIL, &tail_index)) {
        return 0;
    }
    used = pvrdma_ring_wrap(ring, tail_index - head_index);
    return used < ring->depth ? ring->depth - used : 0;
}

/*
 * rdma-core's provider has no barrier between a receive and its index, so on a
 * weakly ordered host another thread may see the index first. The vCPU that
 * writes the doorbell has stored both, and the BQL makes both stores visible to
 * us.
 */
void pvrdma_ring_note_doorbell(RdmaRing *ring)
{
    if (ring && pvrdma_of(ring->dev)->receives_need_doorbell) {
        /* A corrupt index is left for pvrdma_ring_unread() to find. */
        ring->has_rung_tail = pvrdma_ring_index(ring, PVRDMA_RING_TAIL,
                                                &ring->rung_tail);
    }
}

int pvrdma_ring_unread(RdmaRing *ring)
{
    uint32_t read = pvrdma_ring_past_head(ring, ring->cursor);
    uint32_t tail = 0, unread;

    if (!pvrdma_ring_index(ring, PVRDMA_RING_TAIL, &tail) ||
        pvrdma_ring_past_head(ring, tail) > ring->depth ||
        pvrdma_ring_past_head(ring, tail) < read) {
        rdma_guest_error(ring->dev, "a ring of %u entries with its head at %u "
                         "cannot have its tail at %u", ring->depth, ring->head,
                         tail);
        return -1;
    }
    unread = pvrdma_ring_past_head(ring, tail) - read;
    if (ring->has_rung_tail) {
        uint32_t rung = pvrdma_ring_wrap(ring, ring->rung_tail - ring->cursor);

        return MIN(unread, rung);
    }
    return unread;
}

bool pvrdma_ring_read(RdmaRing *ring, uint32_t ahead, void *entry, size_t size)
{
    dma_addr_t addr = pvrdma_ring_entry_addr(ring, ring->cursor + ahead);

    return rdma_dma_read(ring->dev, addr, entry, size);
}

void pvrdma_ring_advance(RdmaRing *ring, int count)
{
    ring->cursor = pvrdma_ring_wrap(ring, ring->cursor + count);
}

void pvrdma_ring_release(RdmaRing *ring)
{
    ring->head = pvrdma_ring_wrap(ring, ring->head + 1);
    pvrdma_ring_set_index(ring, PVRDMA_RING_HEAD, ring->head);
}

static bool pvrdma_ring_is_unused(RdmaRing *ring)
{
    uint32_t head, tail;

    return !ring->cursor && !ring->head &&
           pvrdma_ring_index(ring, PVRDMA_RING_HEAD, &head) && !head &&
           pvrdma_ring_index(ring, PVRDMA_RING_TAIL, &tail) && !tail;
}

/* The entries are checked later, when they are fetched. */
static bool pvrdma_ring_copy(RdmaRing *from, RdmaRing *to, uint32_t at,
                             uint32_t count)
{
    uint8_t entry[PVRDMA_PAGE_SIZE] QEMU_UNINITIALIZED;

    assert(from->stride == to->stride && to->stride <= sizeof(entry));
    rdma_slice_count(to->dev, count);
    for (uint32_t i = 0; i < count; i++) {
        if (!pvrdma_ring_read(from, i, entry, from->stride) ||
            !rdma_dma_write(to->dev, pvrdma_ring_entry_addr(to, at + i), entry,
                            to->stride)) {
            return false;
        }
    }
    return true;
}

bool pvrdma_ring_move_receives(RdmaRing *from, RdmaRing *to, uint32_t fetched,
                               Error **errp)
{
    RdmaRing rung = *from;
    uint32_t tail;
    int unread;

    /* The request to move stands for a doorbell, unless it is refused. */
    pvrdma_ring_note_doorbell(&rung);
    unread = pvrdma_ring_unread(&rung);
    if (unread < 0) {
        error_setg(errp, "the old ring is corrupt");
        return false;
    }
    if (!pvrdma_ring_is_unused(to)) {
        error_setg(errp, "the new ring has been used");
        return false;
    }
    tail = fetched + unread;
    if (tail > to->depth) {
        error_setg(errp, "%u receives do not fit in a ring of %u", tail,
                   to->depth);
        return false;
    }
    if (!pvrdma_ring_copy(from, to, fetched, unread) ||
        !pvrdma_ring_set_index(to, PVRDMA_RING_TAIL, tail)) {
        error_setg(errp, "a ring is not in RAM");
        return false;
    }
    to->cursor = fetched;
    to->rung_tail = tail;

    pvrdma_ring_advance(from, unread);
    from->head = from->cursor;
    from->rung_tail = from->cursor;
    pvrdma_ring_set_index(from, PVRDMA_RING_HEAD, from->head);
    return true;
}

static void pvrdma_ring_follow_head(RdmaRing *ring)
{
    uint32_t head;

    if (!pvrdma_ring_index(ring, PVRDMA_RING_HEAD, &head)) {
        return;
    }
    if (ring->awaits_cleaning &&
        pvrdma_ring_past_head(ring, head) <
        pvrdma_ring_past_head(ring, ring->cleaned_at)) {
        return;
    }
    ring->awaits_cleaning = false;
    ring->head = head;
}

/*
 * After a QP is destroyed or reset, the guest removes the QP's completions by
 * moving older entries up. The guest raises the head before the move, and never
 * says when the move is done. So we trust the head again only when it has
 * passed every entry that is in the ring now.
 */
void pvrdma_ring_await_cleaning(RdmaRing *ring, bool is_yet_to_begin)
{
    if (is_yet_to_begin) {
        pvrdma_ring_follow_head(ring);
    }
    ring->awaits_cleaning = true;
    ring->cleaned_at = ring->cursor;
}

/* The guest's index is read again only when the ring seems to be full. */
bool pvrdma_ring_find_room(RdmaRing *ring)
{
    if (pvrdma_ring_past_head(ring, ring->cursor) >= ring->depth) {
        pvrdma_ring_follow_head(ring);
    }
    return pvrdma_ring_past_head(ring, ring->cursor) < ring->depth;
}

bool pvrdma_ring_write(RdmaRing *ring, const void *entry)
{
    if (!pvrdma_ring_find_room(ring) ||
        !rdma_dma_write(ring->dev, pvrdma_ring_entry_addr(ring, ring->cursor),
                        entry, ring->stride)) {
        return false;
    }
    pvrdma_ring_advance(ring, 1);
    return pvrdma_ring_set_index(ring, PVRDMA_RING_TAIL, ring->cursor);
}
