/*
 * Telling the guest: the two event rings, and interrupts
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/pci/msix.h"
#include "qemu/timer.h"
#include "pvrdma.h"

/*
 * The guest never says that it has made room in an event ring, so we look again
 * after this long.
 */
#define BACKLOG_RETRY_NS    (2 * SCALE_MS)

#define EVENTS_PER_TURN     4096

static void pvrdma_backlog_timer(void *opaque)
{
    rdma_device_wake(opaque);
}

void pvrdma_events_init(PvrdmaState *s)
{
    s->async_events.vector = PVRDMA_VECTOR_ASYNC;
    s->async_events.stride = sizeof(PvrdmaEvent);
    s->async_events.backlog = g_array_new(false, false, sizeof(PvrdmaEvent));
    s->cq_events.vector = PVRDMA_VECTOR_CQ;
    s->cq_events.stride = sizeof(uint32_t);
    s->cq_events.backlog = g_array_new(false, false, sizeof(PvrdmaEvent));
    s->backlog_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, pvrdma_backlog_timer,
                                    &s->rdma);
}

void pvrdma_events_finalize(PvrdmaState *s)
{
    timer_free(s->backlog_timer);
    g_array_unref(s->async_events.backlog);
    g_array_unref(s->cq_events.backlog);
}

static bool pvrdma_event_queue_start(PvrdmaState *s, PvrdmaEventQueue *queue,
                                     const PvrdmaRingPages *where, Error **errp)
{
    uint32_t stride = queue->stride;
    uint32_t num_pages = le32_to_cpu(where->num_pages);
    uint32_t room = (num_pages - 1) * (PVRDMA_PAGE_SIZE / stride);
    g_auto(PvrdmaPages) pages = {};
    /*
     * The driver masks its index as though the room were a power of two, so it
     * uses only as many slots as the largest power of two that divides the
     * room.
     */
    PvrdmaRingLayout layout = { PVRDMA_RING_RX, 1, room & -room, stride };

    if (num_pages < 2 || num_pages > PVRDMA_MAX_EVENT_PAGES) {
        error_setg(errp, "an event ring cannot have %u pages", num_pages);
        return false;
    }
    if (pvrdma_pages_read(&s->rdma, le64_to_cpu(where->directory), num_pages,
                          &pages, errp)) {
        queue->ring = pvrdma_ring_new(&s->rdma, &pages, &layout, errp);
    }
    return queue->ring;
}

bool pvrdma_events_start(PvrdmaState *s, const PvrdmaSharedRegion *dsr,
                         Error **errp)
{
    return pvrdma_event_queue_start(s, &s->async_events, &dsr->async_ring,
                                    errp) &&
           pvrdma_event_queue_start(s, &s->cq_events, &dsr->cq_ring, errp);
}

void pvrdma_events_reset(PvrdmaState *s)
{
    g_clear_pointer(&s->async_events.ring, pvrdma_ring_free);
    g_clear_pointer(&s->cq_events.ring, pvrdma_ring_free);
    g_array_set_size(s->async_events.backlog, 0);
    g_array_set_size(s->cq_events.backlog, 0);
    timer_del(s->backlog_timer);
    s->pending_vectors = 0;
    s->imr = UINT32_MAX;
    pvrdma_take_interrupt_cause(s);
}

void pvrdma_event_queue_add(PvrdmaState *s, PvrdmaEventQueue *queue,
                            uint32_t what, uint32_t handle)
{
    PvrdmaEvent event = { cpu_to_le32(what), cpu_to_le32(handle) };

    if (!queue->ring) {
        return;
    }
    if (queue->backlog->len == PVRDMA_MAX_BACKLOG) {
        s->rdma.counters[RDMA_COUNT_DROP_EVENT]++;
        return;
    }
    g_array_append_val(queue->backlog, event);
    rdma_device_wake(&s->rdma);
}

void pvrdma_post_event(RdmaDevice *dev, RdmaEvent event, uint32_t handle)
{
    PvrdmaState *s = pvrdma_of(dev);

    pvrdma_event_queue_add(s, &s->async_events, event, handle);
}

void pvrdma_notify_cq(RdmaCq *cq)
{
    PvrdmaState *s = pvrdma_of(cq->dev);

    pvrdma_event_queue_add(s, &s->cq_events, cq->handle, 0);
}

static void pvrdma_event_queue_flush(PvrdmaState *s, PvrdmaEventQueue *queue)
{
    GArray *backlog = queue->backlog;
    unsigned sent = 0;

    while (sent < MIN(backlog->len, EVENTS_PER_TURN) &&
           pvrdma_ring_write(queue->ring,
                             &g_array_index(backlog, PvrdmaEvent, sent))) {
        sent++;
    }
    if (sent) {
        g_array_remove_range(backlog, 0, sent);
        s->pending_vectors |= BIT(queue->vector);
    }
    if (backlog->len) {
        timer_mod_anticipate(s->backlog_timer, BACKLOG_RETRY_NS +
                             qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL));
    }
}

/*
 * The guest chooses where an MSI-X message goes, so sending one can run another
 * device's code. So interrupts come last in a turn.
 */
void pvrdma_interrupt(RdmaDevice *dev)
{
    PvrdmaState *s = pvrdma_of(dev);
    PCIDevice *pci = &s->parent_obj;
    uint32_t due;

    pvrdma_event_queue_flush(s, &s->async_events);
    pvrdma_event_queue_flush(s, &s->cq_events);
    due = s->pending_vectors & ~s->imr;
    s->pending_vectors &= ~due;

    while (due) {
        unsigned vector = ctz32(due);

        due &= ~BIT(vector);
        trace_pvrdma_interrupt(vector);
        /* The guest's handler must see the reply or the entry that is new. */
        smp_wmb();
        if (msix_enabled(pci)) {
            msix_notify(pci, vector);
        } else if (vector == PVRDMA_VECTOR_RESPONSE) {
            /*
             * Without MSI-X, the driver ignores an ICR that has any cause but
             * the response vector.
             */
            s->icr = BIT(vector);
            pci_irq_assert(pci);
        }
    }
}

uint32_t pvrdma_take_interrupt_cause(PvrdmaState *s)
{
    uint32_t cause = s->icr;

    if (cause) {
        s->icr = 0;
        pci_irq_deassert(&s->parent_obj);
    }
    return cause;
}
