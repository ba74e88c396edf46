/*
 * The transport's turn, and the lists of QPs that have work for it
 *
 * A QP is listed while it has something to send, owes an ACK or has a deadline.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

void roce_qp_mark_ready(RoceQp *q)
{
    /* A QP that is in line for a link keeps its place there. */
    if (!q->sender.list) {
        roce_sender_move(&q->sender, &q->roce->ready);
        rdma_device_wake(q->qp->dev);
    }
}

void roce_qp_schedule_ack(RoceQp *q)
{
    if (!QTAILQ_IN_USE(q, acking)) {
        QTAILQ_INSERT_TAIL(&q->roce->acking, q, acking);
        rdma_device_wake(q->qp->dev);
    }
}

/*
 * One timer serves all QPs, and is only ever brought forward: deadlines move
 * with every ACK, and moving a timer can wake the main loop. 0 is never.
 */
void roce_qp_set_deadline(RoceQp *q, int64_t deadline_ns)
{
    Roce *roce = q->roce;

    q->req.deadline_ns = deadline_ns;
    if (deadline_ns && !QTAILQ_IN_USE(q, timed)) {
        QTAILQ_INSERT_TAIL(&roce->timed, q, timed);
        roce->num_timed++;
    } else if (!deadline_ns && QTAILQ_IN_USE(q, timed)) {
        QTAILQ_REMOVE(&roce->timed, q, timed);
        roce->num_timed--;
    }
    if (deadline_ns && deadline_ns < timer_expire_time_ns(roce->timer)) {
        timer_mod(roce->timer, deadline_ns);
    }
}

void roce_qp_unschedule(RoceQp *q)
{
    roce_sender_move(&q->sender, NULL);
    roce_qp_set_deadline(q, 0);
    if (QTAILQ_IN_USE(q, acking)) {
        QTAILQ_REMOVE(&q->roce->acking, q, acking);
    }
}

/* Thousands of QPs can time out at once, so the next turns check them. */
static void roce_timer(void *opaque)
{
    Roce *roce = opaque;

    roce->unchecked = roce->num_timed;
    rdma_device_wake(roce_dev(roce));
}

void roce_schedule_init(Roce *roce)
{
    QTAILQ_INIT(&roce->ready);
    QTAILQ_INIT(&roce->acking);
    QTAILQ_INIT(&roce->timed);
    roce->final_acks = g_array_new(false, false, sizeof(RoceBurst));
    roce->timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, roce_timer, roce);
}

void roce_schedule_finalize(Roce *roce)
{
    timer_free(roce->timer);
    g_array_unref(roce->final_acks);
}

/* A QP whose time has not come goes to the back, and sets the timer again. */
static void roce_check_deadlines(Roce *roce)
{
    while (roce->unchecked) {
        RoceQp *q = QTAILQ_FIRST(&roce->timed);
        int64_t deadline_ns;

        if (!q) {
            roce->unchecked = 0;
            return;
        }
        deadline_ns = q->req.deadline_ns;
        roce->unchecked--;
        roce_qp_set_deadline(q, 0);
        if (deadline_ns <= roce_now()) {
            roce_completer_deadline(q);
        } else {
            roce_qp_set_deadline(q, deadline_ns);
        }
        rdma_slice_count(roce_dev(roce), 1);
        if (rdma_slice_is_over(roce_dev(roce))) {
            return;
        }
    }
}

static void roce_send_acks(Roce *roce)
{
    GArray *final_acks = roce->final_acks;
    RoceQp *q;

    while ((q = QTAILQ_FIRST(&roce->acking))) {
        QTAILQ_REMOVE(&roce->acking, q, acking);
        if (unlikely(q->resp.cnp_due)) {
            roce_response_send_cnp(q);
        }
        if (unlikely(q->rollback.answer_due)) {
            roce_rollback_answer(q);
        }
        roce_response_acknowledge(q);
    }
    if (!final_acks->len) {
        return;
    }
    /* A NAK that is looped back can stop another QP, and add to the array. */
    for (unsigned i = 0; i < final_acks->len; i++) {
        RoceBurst ack = g_array_index(final_acks, RoceBurst, i);

        roce_transmit_ack(roce, &ack);
    }
    g_array_set_size(final_acks, 0);
}

static bool roce_qp_step(RoceQp *q)
{
    bool more;

    if (q->qp->type == RDMA_QP_UC) {
        return roce_unreliable_step(q);
    }
    if (q->qp->type != RDMA_QP_RC) {
        return roce_datagram_step(q);
    }
    more = roce_response_step(q);
    more |= roce_requester_step(q);
    return more;
}

/* QPs that have waited for a link go before those that have not. */
static RoceQp *roce_next_qp(Roce *roce)
{
    RoceSender *sender = roce_links_next_waiting(&roce->links);

    if (!sender) {
        sender = QTAILQ_FIRST(&roce->ready);
    }
    return sender ? container_of(sender, RoceQp, sender) : NULL;
}

bool roce_run(RdmaBackend *backend)
{
    Roce *roce = roce_of(backend);
    bool more_to_receive;
    RoceQp *q;

    roce_port_begin_work(&roce->links.port);
    more_to_receive = roce_links_run(&roce->links);

    rdma_slice_renew_bytes(roce_dev(roce));
    roce_check_deadlines(roce);
    roce_send_acks(roce);
    /* One step is always taken, however long the work above has been. */
    while ((q = roce_next_qp(roce))) {
        rdma_slice_count(roce_dev(roce), 1);
        roce_sender_move(&q->sender, NULL);
        if (roce_qp_step(q)) {
            roce_qp_mark_ready(q);
        }
        roce_send_acks(roce);
        if (!rdma_slice_has_room_for_burst(roce_dev(roce))) {
            break;
        }
    }
    roce_links_flush(&roce->links);
    roce_port_end_work(&roce->links.port);
    return more_to_receive || roce->unchecked || roce_next_qp(roce) ||
           !QTAILQ_EMPTY(&roce->acking);
}
