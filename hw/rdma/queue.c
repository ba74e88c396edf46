/*
 * Work queues: the requests copied from a ring that have yet to complete
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

void rdma_queue_init(RdmaQueue *queue)
{
    QTAILQ_INIT(&queue->fetched);
}

static void rdma_queue_forget(RdmaQueue *queue, RdmaWr *wr)
{
    QTAILQ_REMOVE(&queue->fetched, wr, next);
    queue->num_fetched--;
    if (wr->opcode == RDMA_OP_FAST_REG) {
        g_free(wr->region.pages);
    }
    g_free(wr);
}

void rdma_queue_reset(RdmaDevice *dev, RdmaQueue *queue)
{
    while (queue->num_fetched) {
        rdma_queue_forget(queue, QTAILQ_FIRST(&queue->fetched));
    }
    queue->broken = false;
    if (queue->ring) {
        dev->frontend->rewind(queue->ring);
    }
}

void rdma_queue_finalize(RdmaDevice *dev, RdmaQueue *queue)
{
    rdma_queue_reset(dev, queue);
    dev->frontend->free_ring(queue->ring);
}

/* A blank request, if the ring has one to fill it from. */
static RdmaWr *rdma_queue_append(RdmaDevice *dev, RdmaQueue *queue)
{
    int unread = queue->broken ? 0 : dev->frontend->unread(queue->ring);
    RdmaWr *wr;

    if (unread <= 0) {
        queue->broken |= unread < 0;
        return NULL;
    }
    wr = g_malloc(sizeof(*wr) + queue->max_sge * sizeof(RdmaSge));
    *wr = (RdmaWr) {};
    QTAILQ_INSERT_TAIL(&queue->fetched, wr, next);
    queue->num_fetched++;
    return wr;
}

static uint64_t rdma_wr_total_length(const RdmaWr *wr)
{
    uint64_t total = 0;

    for (uint32_t i = 0; i < wr->num_sge; i++) {
        total += wr->sge[i].length;
    }
    return total;
}

RdmaWr *rdma_queue_fetch_send(RdmaQp *qp)
{
    RdmaWr *wr = rdma_queue_append(qp->dev, &qp->sq);

    if (wr) {
        qp->dev->frontend->read_send(qp, wr);
        wr->length = MIN(rdma_wr_total_length(wr), UINT32_MAX);
        trace_rdma_fetch_send(qp->qpn, wr->id, wr->opcode, wr->length);
    }
    return wr;
}

RdmaWr *rdma_queue_fetch_recv(RdmaDevice *dev, RdmaQueue *rq)
{
    RdmaWr *wr = rdma_queue_append(dev, rq);

    if (wr) {
        wr->opcode = RDMA_OP_RECV;
        dev->frontend->read_recv(rq, wr);
        wr->length = MIN(rdma_wr_total_length(wr), RDMA_MAX_MESSAGE);
        trace_rdma_fetch_recv(wr->id, wr->length);
    }
    return wr;
}

void rdma_queue_retire(RdmaDevice *dev, RdmaQueue *queue, RdmaWr *wr)
{
    rdma_queue_forget(queue, wr);
    if (dev->running) {
        dev->frontend->release_slot(queue->ring);
    }
}
