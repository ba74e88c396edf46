/*
 * The lists of QPs that have something to send, owe an ACK, or have a deadline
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

/*
 * Thousands of QPs can time out at once, so the turns that follow check them.
 */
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
