/*
 * Work queues: the requests copied from a ring that have yet to complete
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

bool rdma_queue_check(RdmaDevice *dev, const RdmaQueue *queue,
                      uint32_t max_depth, Error **errp)
{
    if (queue->depth > max_depth || queue->max_sge > dev->limits.max_sge) {
        error_setg(errp, "%u requests of %u SGEs is above the limit of %u of "
                   "%u", queue->depth, queue->max_sge, max_depth,
                   dev->limits.max_sge);
        return false;
    }
    return true;
}

void rdma_queue_init(RdmaQueue *queue)
{
    QTAILQ_INIT(&queue->fetched);
}

static void rdma_queue_forget(RdmaDevice *dev, RdmaQueue *queue, RdmaWr *wr)
{
    QTAILQ_REMOVE(&queue->fetched, wr, next);
    queue->num_fetched--;
    dev->fetched_requests--;
    if (wr->opcode == RDMA_OP_FAST_REG) {
        g_free(wr->region.pages);
    }
    g_free(wr);
}

void rdma_queue_reset(RdmaDevice *dev, RdmaQueue *queue)
{
    while (queue->num_fetched) {
        rdma_queue_forget(dev, queue, QTAILQ_FIRST(&queue->fetched));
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

RdmaWr *rdma_queue_add(RdmaDevice *dev, RdmaQueue *queue)
{
    RdmaWr *wr = g_malloc(sizeof(*wr) + queue->max_sge * sizeof(RdmaSge));

    *wr = (RdmaWr) {};
    QTAILQ_INSERT_TAIL(&queue->fetched, wr, next);
    queue->num_fetched++;
    dev->fetched_requests++;
    return wr;
}

/* A blank request, if the ring has one to fill it from. */
static RdmaWr *rdma_queue_append(RdmaDevice *dev, RdmaQueue *queue)
{
    int unread = queue->broken ? 0 : dev->frontend->unread(queue->ring);

    queue->broken |= unread < 0;
    return unread > 0 ? rdma_queue_add(dev, queue) : NULL;
}

void rdma_wr_measure(RdmaWr *wr)
{
    uint64_t total = 0;

    for (uint32_t i = 0; i < wr->num_sge; i++) {
        total += wr->sge[i].length;
    }
    /* A send that is too long is an error, but a receive may have room over. */
    wr->length = MIN(total, wr->opcode == RDMA_OP_RECV ? RDMA_MAX_MESSAGE
                                                       : UINT32_MAX);
}

RdmaWr *rdma_queue_fetch_send(RdmaQp *qp)
{
    RdmaWr *wr = rdma_queue_append(qp->dev, &qp->sq);

    if (wr) {
        qp->dev->frontend->read_send(qp, wr);
        rdma_wr_measure(wr);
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
        rdma_wr_measure(wr);
        trace_rdma_fetch_recv(wr->id, wr->length);
    }
    return wr;
}

void rdma_queue_retire(RdmaDevice *dev, RdmaQueue *queue, RdmaWr *wr)
{
    rdma_queue_forget(dev, queue, wr);
    if (dev->running) {
        dev->frontend->release_slot(queue->ring);
    }
}
