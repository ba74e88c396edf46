/*
 * The RDMA carrier: a connection's QP, its buffers and its credits
 *
 * Records are copied into buffers of our own and go as SENDs, so the adapter
 * never touches guest RAM, and the far end can write nowhere of its own choice.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <glib-unix.h>
#include "qemu/main-loop.h"
#include "qemu/memalign.h"
#include "rdma.h"

#define ALL_SLOTS   (ROCE_RDMA_SEND_SLOTS + ROCE_RDMA_RECV_SLOTS)
#define ALL_BYTES   (ALL_SLOTS * ROCE_RDMA_MESSAGE_BYTES)
#define SEND_DEPTH  (ROCE_RDMA_SEND_SLOTS + ROCE_RDMA_EMPTY_MESSAGES)
#define CQ_DEPTH    (SEND_DEPTH + ROCE_RDMA_RECV_SLOTS)

/* The wr_id of an empty message. Other requests use their slot's number. */
#define EMPTY_MESSAGE ALL_SLOTS

/* Returns false, for the caller to pass on. */
bool roce_rdma_fail(RoceRdma *r, int error, const char *what)
{
    roce_conn_fail(&r->conn, "cannot %s: %s%s", what, strerror(error),
                   error == ENOMEM ? " (is ulimit -l too low?)" : "");
    return false;
}

static uint8_t *roce_rdma_slot(RoceRdma *r, uint32_t slot)
{
    return r->slots + slot * ROCE_RDMA_MESSAGE_BYTES;
}

static struct ibv_sge roce_rdma_sge(RoceRdma *r, uint32_t slot, uint32_t size)
{
    return (struct ibv_sge) {
        (uintptr_t)roce_rdma_slot(r, slot), size, r->mr->lkey,
    };
}

static void roce_rdma_post_receive(RoceRdma *r, uint32_t slot)
{
    struct ibv_sge sge = roce_rdma_sge(r, slot, ROCE_RDMA_MESSAGE_BYTES);
    struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };
    struct ibv_recv_wr *bad;
    int error = ibv_post_recv(r->id->qp, &wr, &bad);

    if (error) {
        roce_rdma_fail(r, error, "post a receive");
    }
}

static void roce_rdma_post_send(RoceRdma *r, uint32_t slot, uint32_t size)
{
    struct ibv_sge sge = roce_rdma_sge(r, slot, size);
    struct ibv_send_wr wr = {
        .wr_id = slot,
        .sg_list = &sge,
        .num_sge = size ? 1 : 0,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
    };
    struct ibv_send_wr *bad;
    int error = ibv_post_send(r->id->qp, &wr, &bad);

    if (error) {
        roce_rdma_fail(r, error, "post a send");
    }
}

static void roce_rdma_completions_ready(void *opaque)
{
    RoceRdma *r = opaque;
    struct ibv_cq *cq;
    void *context;

    if (!ibv_get_cq_event(r->completions, &cq, &context)) {
        ibv_ack_cq_events(cq, 1);
        r->armed = false;
    } else if (errno != EAGAIN && errno != EINTR) {
        roce_rdma_fail(r, errno, "hear from the adapter");
    }
    r->conn.notify(&r->conn);
}

static bool roce_rdma_register(RoceRdma *r)
{
    r->pd = ibv_alloc_pd(r->id->verbs);
    if (!r->pd) {
        return roce_rdma_fail(r, errno, "create a PD");
    }
    r->slots = qemu_memalign(qemu_real_host_page_size(), ALL_BYTES);
    /* A record's padding is sent too, and must show nothing of our heap. */
    memset(r->slots, 0, ALL_BYTES);
    r->mr = ibv_reg_mr(r->pd, r->slots, ALL_BYTES, IBV_ACCESS_LOCAL_WRITE);
    return r->mr || roce_rdma_fail(r, errno, "pin its buffers");
}

static bool roce_rdma_create_cq(RoceRdma *r)
{
    r->completions = ibv_create_comp_channel(r->id->verbs);
    if (!r->completions) {
        return roce_rdma_fail(r, errno, "create a completion channel");
    }
    g_unix_set_fd_nonblocking(r->completions->fd, true, NULL);
    qemu_set_fd_handler(r->completions->fd, roce_rdma_completions_ready, NULL,
                        r);
    r->cq = ibv_create_cq(r->id->verbs, CQ_DEPTH, NULL, r->completions, 0);
    return r->cq || roce_rdma_fail(r, errno, "create a CQ");
}

bool roce_rdma_queue_create(RoceRdma *r)
{
    struct ibv_qp_init_attr attr = {
        .qp_type = IBV_QPT_RC,
        .cap = {
            .max_send_wr = SEND_DEPTH,
            .max_recv_wr = ROCE_RDMA_RECV_SLOTS,
            .max_send_sge = 1,
            .max_recv_sge = 1,
        },
    };

    if (!roce_rdma_register(r) || !roce_rdma_create_cq(r)) {
        return false;
    }
    attr.send_cq = attr.recv_cq = r->cq;
    if (rdma_create_qp(r->id, r->pd, &attr)) {
        return roce_rdma_fail(r, errno, "create a QP");
    }
    for (uint32_t slot = ROCE_RDMA_SEND_SLOTS; slot < ALL_SLOTS; slot++) {
        roce_rdma_post_receive(r, slot);
    }
    r->credits = ROCE_RDMA_CREDITS;
    r->watched = true;
    return !r->conn.failure;
}

/* This touches nothing of QEMU's, so any thread may call it. */
void roce_rdma_queue_destroy(RoceRdma *r)
{
    if (r->id && r->id->qp) {
        rdma_destroy_qp(r->id);
    }
    g_clear_pointer(&r->cq, ibv_destroy_cq);
    g_clear_pointer(&r->completions, ibv_destroy_comp_channel);
    g_clear_pointer(&r->mr, ibv_dereg_mr);
    g_clear_pointer(&r->pd, ibv_dealloc_pd);
    g_clear_pointer(&r->slots, qemu_vfree);
}

static void roce_rdma_received(RoceRdma *r, RoceRdmaMessage message)
{
    if (!message.size) {
        r->credits += ROCE_RDMA_CREDITS_RETURNED;
        roce_rdma_post_receive(r, message.slot);
    } else if (r->arrived - r->consumed < ROCE_RDMA_CREDITS) {
        r->inbox[r->arrived++ % ROCE_RDMA_CREDITS] = message;
    } else {
        roce_conn_fail(&r->conn, "the far end has sent without credit");
    }
    if (r->credits > ROCE_RDMA_CREDITS) {
        roce_conn_fail(&r->conn, "the far end has returned too many credits");
    }
}

static void roce_rdma_poll(RoceRdma *r)
{
    struct ibv_wc wcs[CQ_DEPTH];
    int count = ibv_poll_cq(r->cq, CQ_DEPTH, wcs);

    if (count < 0) {
        roce_conn_fail(&r->conn, "the adapter's CQ has failed");
    }
    for (struct ibv_wc *wc = wcs; wc < wcs + count && !r->conn.failure; wc++) {
        if (wc->status != IBV_WC_SUCCESS) {
            roce_conn_fail(&r->conn, "the adapter reports: %s",
                           ibv_wc_status_str(wc->status));
        } else if (wc->wr_id == EMPTY_MESSAGE) {
            r->empty_messages_out--;
        } else if (wc->wr_id < ROCE_RDMA_SEND_SLOTS) {
            r->send_sizes[wc->wr_id] = 0;
            r->completed++;
        } else {
            roce_rdma_received(r, (RoceRdmaMessage){ wc->wr_id, wc->byte_len });
        }
    }
}

static bool roce_rdma_inbox_is_empty(RoceRdma *r)
{
    return r->arrived == r->consumed;
}

void *roce_rdma_peek(RoceConn *conn, size_t size)
{
    RoceRdma *r = roce_rdma_of(conn);
    RoceRdmaMessage *message = &r->inbox[r->consumed % ROCE_RDMA_CREDITS];

    if (roce_rdma_inbox_is_empty(r)) {
        roce_rdma_poll(r);
    }
    /* The second poll finds what came just before the arming. */
    if (roce_rdma_inbox_is_empty(r) && r->watched && !r->armed) {
        ibv_req_notify_cq(r->cq, false);
        r->armed = true;
        roce_rdma_poll(r);
    }
    if (roce_rdma_inbox_is_empty(r)) {
        return NULL;
    }
    if (message->size - r->offset < size) {
        roce_conn_fail(conn, "the far end has sent part of a record");
        return NULL;
    }
    return roce_rdma_slot(r, message->slot) + r->offset;
}

void roce_rdma_consume(RoceConn *conn, size_t size)
{
    RoceRdma *r = roce_rdma_of(conn);
    RoceRdmaMessage *message = &r->inbox[r->consumed % ROCE_RDMA_CREDITS];

    r->offset += size;
    if (r->offset == message->size) {
        roce_rdma_post_receive(r, message->slot);
        r->offset = 0;
        r->consumed++;
        r->credits_owed++;
    }
}

void roce_rdma_watch(RoceConn *conn, bool wanted)
{
    roce_rdma_of(conn)->watched = wanted;
}

/* The count includes the slot that is being filled. */
static uint32_t roce_rdma_free_slots(RoceRdma *r)
{
    return ROCE_RDMA_SEND_SLOTS - (r->filling - r->completed);
}

static void roce_rdma_post_filled(RoceRdma *r)
{
    while (r->posted != r->filling && r->credits) {
        uint32_t slot = r->posted++ % ROCE_RDMA_SEND_SLOTS;

        r->credits--;
        roce_rdma_post_send(r, slot, r->send_sizes[slot]);
    }
}

static uint32_t *roce_rdma_filled_bytes(RoceRdma *r)
{
    return &r->send_sizes[r->filling % ROCE_RDMA_SEND_SLOTS];
}

void *roce_rdma_reserve(RoceConn *conn, size_t size)
{
    RoceRdma *r = roce_rdma_of(conn);
    uint32_t offset;

    if (roce_rdma_free_slots(r) &&
        *roce_rdma_filled_bytes(r) + size > ROCE_RDMA_MESSAGE_BYTES) {
        r->filling++;
        roce_rdma_post_filled(r);
    }
    if (!roce_rdma_free_slots(r)) {
        return NULL;
    }
    offset = *roce_rdma_filled_bytes(r);
    *roce_rdma_filled_bytes(r) += size;
    return roce_rdma_slot(r, r->filling % ROCE_RDMA_SEND_SLOTS) + offset;
}

/* One slot may be partly filled, the next takes a burst, and the last ACKs. */
bool roce_rdma_has_room(RoceConn *conn)
{
    return roce_rdma_free_slots(roce_rdma_of(conn)) >= 3;
}

void roce_rdma_flush(RoceConn *conn)
{
    RoceRdma *r = roce_rdma_of(conn);

    while (r->credits_owed >= ROCE_RDMA_CREDITS_RETURNED &&
           r->empty_messages_out < ROCE_RDMA_EMPTY_MESSAGES) {
        r->credits_owed -= ROCE_RDMA_CREDITS_RETURNED;
        r->empty_messages_out++;
        roce_rdma_post_send(r, EMPTY_MESSAGE, 0);
    }
    roce_rdma_post_filled(r);
    /* A message gathers records until it can go and leave a slot for ACKs. */
    if (r->credits && roce_rdma_free_slots(r) > 1 &&
        *roce_rdma_filled_bytes(r)) {
        r->filling++;
        roce_rdma_post_filled(r);
    }
}
