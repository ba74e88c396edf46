/*
 * Whose turn it is: QPs with something to send, and QPs with a deadline
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

/* A turn holds the BQL, so it ends after this much, or after 64 bursts. */
#define TURN_BYTES      MiB
#define MIN_BURST_COST  (TURN_BYTES / 64)

void roce_spend(Roce *roce, uint32_t bytes)
{
    roce->budget -= MAX(bytes, MIN_BURST_COST);
}

bool roce_has_budget(Roce *roce)
{
    return roce->budget > 0 && !rdma_slice_is_over(roce_dev(roce));
}

void roce_qp_wait_on(RoceQp *q, RoceQpList *list)
{
    if (q->queued_on) {
        QTAILQ_REMOVE(q->queued_on, q, queued);
    }
    q->queued_on = list;
    if (list) {
        QTAILQ_INSERT_TAIL(list, q, queued);
    }
}

void roce_qp_mark_ready(RoceQp *q)
{
    if (!q->queued_on) {
        roce_qp_wait_on(q, &q->roce->ready);
        rdma_device_wake(q->qp->dev);
    }
}

/* ACKs are small and open the peer's window, so they wait in no line. */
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
    roce_qp_wait_on(q, NULL);
    roce_qp_set_deadline(q, 0);
    if (QTAILQ_IN_USE(q, acking)) {
        QTAILQ_REMOVE(&q->roce->acking, q, acking);
    }
}

/* Thousands of QPs can give up at once, so that is done in turns. */
static void roce_timer(void *opaque)
{
    Roce *roce = opaque;

    roce->unchecked = roce->num_timed;
    rdma_device_wake(roce_dev(roce));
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
    GArray *acks = roce->final_acks;
    RoceQp *q;

    while ((q = QTAILQ_FIRST(&roce->acking))) {
        QTAILQ_REMOVE(&roce->acking, q, acking);
        roce_response_acknowledge(q);
    }
    if (acks->len) {
        /* One that is looped back can stop another QP, and add to the array. */
        for (unsigned i = 0; i < acks->len; i++) {
            RoceBurst ack = g_array_index(acks, RoceBurst, i);

            roce_transmit(roce_link_to(roce, &ack.route.dgid, ack.dmac), &ack,
                          RDMA_MTU_MAX);
        }
        g_array_set_size(acks, 0);
    }
}

static bool roce_qp_step(RoceQp *q)
{
    bool more;

    if (q->qp->type != RDMA_QP_RC) {
        return roce_datagram_step(q);
    }
    more = roce_response_step(q);
    return roce_requester_step(q) || more;
}

static RoceQp *roce_next_qp(Roce *roce)
{
    return roce_link_next_waiter(roce) ?: QTAILQ_FIRST(&roce->ready);
}

bool roce_run(RdmaBackend *backend)
{
    Roce *roce = container_of(backend, Roce, backend);
    bool more;
    RoceQp *q;

    roce->budget = TURN_BYTES;
    more = roce->local && roce_local_run(roce->local);
    /* Anew, or a busy peer would keep us from sending. */
    roce->budget = TURN_BYTES;
    roce_faults_release(roce->faults);
    roce_check_deadlines(roce);
    roce_send_acks(roce);
    /* One step is always taken, whatever the work above has left us. */
    while ((q = roce_next_qp(roce))) {
        rdma_slice_count(roce_dev(roce), 1);
        roce_qp_wait_on(q, NULL);
        if (roce_qp_step(q)) {
            roce_qp_mark_ready(q);
        }
        roce_send_acks(roce);
        if (!roce_has_budget(roce)) {
            break;
        }
    }
    return more || roce->unchecked || roce_next_qp(roce) ||
           !QTAILQ_EMPTY(&roce->acking);
}

void roce_schedule_init(Roce *roce)
{
    QTAILQ_INIT(&roce->ready);
    QTAILQ_INIT(&roce->reopened);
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
