/*
 * Transmit queues: waiting for room on a link, and stalling if none comes
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "link.h"

#define STALL_NS NANOSECONDS_PER_SECOND

void roce_sender_move(RoceSender *sender, RoceSenderList *list)
{
    if (sender->list) {
        QTAILQ_REMOVE(sender->list, sender, next);
    }
    sender->list = list;
    if (list) {
        QTAILQ_INSERT_TAIL(list, sender, next);
    }
}

static void roce_tx_queue_release_all(RoceTxQueue *queue)
{
    RoceSender *sender;

    while ((sender = QTAILQ_FIRST(&queue->waiting))) {
        roce_sender_move(sender, NULL);
        queue->links->release(sender);
    }
}

/* A queue that stays full drops its bursts, so that their QPs time out. */
static void roce_tx_queue_stall(void *opaque)
{
    RoceTxQueue *queue = opaque;

    if (!queue->stalls_at_ns) {
        return;
    }
    if (roce_now() < queue->stalls_at_ns) {
        timer_mod(queue->stall_timer, queue->stalls_at_ns);
        return;
    }
    queue->stalled = true;
    roce_tx_queue_release_all(queue);
}

static void roce_tx_queue_watch_for_stall(RoceTxQueue *queue)
{
    if (!queue->stalls_at_ns) {
        queue->stalls_at_ns = roce_now() + STALL_NS;
        timer_mod_anticipate(queue->stall_timer, queue->stalls_at_ns);
    }
}

void roce_tx_queue_set_full(RoceTxQueue *queue, bool full)
{
    queue->full = full;
    if (!full) {
        queue->stalled = false;
        queue->stalls_at_ns = 0;
    }
    if (QTAILQ_EMPTY(&queue->waiting)) {
        return;
    }
    if (full) {
        roce_tx_queue_watch_for_stall(queue);
    } else if (!QTAILQ_IN_USE(queue, reopened)) {
        QTAILQ_INSERT_TAIL(&queue->links->reopened, queue, reopened);
        rdma_device_wake(queue->links->dev);
    }
}

bool roce_tx_queue_admit(RoceTxQueue *queue, RoceSender *sender)
{
    if (!queue->full || queue->stalled) {
        return true;
    }
    roce_tx_queue_watch_for_stall(queue);
    roce_sender_move(sender, &queue->waiting);
    return false;
}

/* Senders go one at a time, as the first few may well fill the queue again. */
RoceSender *roce_links_next_waiting(RoceLinks *links)
{
    RoceTxQueue *queue;

    while ((queue = QTAILQ_FIRST(&links->reopened))) {
        if (!queue->full && !QTAILQ_EMPTY(&queue->waiting)) {
            return QTAILQ_FIRST(&queue->waiting);
        }
        QTAILQ_REMOVE(&links->reopened, queue, reopened);
    }
    return NULL;
}

void roce_tx_queue_init(RoceTxQueue *queue, RoceLinks *links,
                        void (*send)(RoceTxQueue *, const RoceBurst *,
                                     uint32_t))
{
    *queue = (RoceTxQueue) {
        .send = send,
        .links = links,
        .cwnd_factor = 1,
        .stall_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, roce_tx_queue_stall,
                                    queue),
    };
    QTAILQ_INIT(&queue->waiting);
}

void roce_tx_queue_finalize(RoceTxQueue *queue)
{
    roce_tx_queue_release_all(queue);
    assert(QTAILQ_EMPTY(&queue->waiting));
    if (QTAILQ_IN_USE(queue, reopened)) {
        QTAILQ_REMOVE(&queue->links->reopened, queue, reopened);
    }
    timer_free(queue->stall_timer);
}
