/*
 * Congestion control in the manner of DCQCN, for fabrics that mark packets
 *
 * A switch with a long queue marks packets, and their receiver answers with a
 * CNP. The sender then cuts its rate by a share, alpha / 2, where alpha tells
 * how often CNPs have come lately. Each period without one, it goes half of the
 * way back to its target, the rate from before the cut. After a few such
 * periods the target itself rises. A QP that has had no CNP is not paced.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../transport.h"

/* Rates are in bytes for each microsecond, which is MB/s. */
#define LINE_RATE       3125.0
#define LEAST_RATE      1.25
#define RISE            0.125
/* Later it rises by this share of itself, which suits a link of any speed. */
#define FAST_RISE       (1.0 / 64)

#define CNP_INTERVAL_NS (50 * SCALE_US)
#define PERIOD_NS       (300 * SCALE_US)
#define STAGE_PERIODS   5
#define ALPHA_GAIN      (1.0 / 16)

/* Any rate is back at the line's after this many periods. */
#define MOST_PERIODS    1000

/* A timer can be this late, so a QP may send that much time's worth at once. */
#define SLACK_US        200

static void roce_rate_timer(void *opaque)
{
    roce_qp_mark_ready(opaque);
}

static void roce_rate_pass_period(RoceRate *rate)
{
    rate->periods++;
    rate->alpha *= 1 - ALPHA_GAIN;
    if (rate->periods > 2 * STAGE_PERIODS) {
        rate->target += RISE + rate->target * FAST_RISE;
    } else if (rate->periods > STAGE_PERIODS) {
        rate->target += RISE;
    }
    rate->current = (rate->current + rate->target) / 2;
}

/* Periods are counted when the rate is needed, so an idle QP has no timer. */
static void roce_rate_catch_up(RoceRate *rate)
{
    int64_t periods = MIN((roce_now() - rate->cut_ns) / PERIOD_NS,
                          MOST_PERIODS);

    while (rate->is_paced && rate->periods < periods) {
        roce_rate_pass_period(rate);
        rate->is_paced = rate->current < LINE_RATE;
    }
}

/* A cut does nothing if the QP's window has kept it below the new rate. */
static double roce_rate_of_window(RoceQp *q)
{
    const RoceWindow *window = &q->req.window;
    double bytes = window->packets * q->qp->attr.mtu_bytes;

    if (!window->trip_ns || q->req.unacked_psn == q->req.unsent_psn) {
        return LINE_RATE;
    }
    return MAX(bytes * SCALE_US / window->trip_ns, LEAST_RATE);
}

void roce_rate_notified(RoceQp *q)
{
    RoceRate *rate = &q->rate;
    bool begins_a_row;

    roce_count(q->roce, RDMA_COUNT_RX_CNPS, 1);
    roce_window_expect_loss(&q->req.window);
    roce_rate_catch_up(rate);
    begins_a_row = !rate->is_paced || rate->periods;
    if (!rate->is_paced) {
        rate->is_paced = true;
        rate->current = LINE_RATE;
        rate->alpha = 1;
    } else if (roce_now() - rate->cut_ns < CNP_INTERVAL_NS) {
        return;
    }
    rate->current = MIN(rate->current, roce_rate_of_window(q));
    /* CNPs in a row are for one queue, so only the first sets the target. */
    if (begins_a_row) {
        rate->target = rate->current;
    }
    rate->current = MAX(rate->current * (1 - rate->alpha / 2), LEAST_RATE);
    rate->alpha += (1 - rate->alpha) * ALPHA_GAIN;
    rate->periods = 0;
    rate->cut_ns = roce_now();
    trace_roce_rate_cut(q->qp->qpn, rate->current);
}

uint32_t roce_rate_room(RoceQp *q)
{
    RoceRate *rate = &q->rate;

    if (unlikely(rate->is_paced)) {
        roce_rate_catch_up(rate);
    }
    if (likely(!rate->is_paced)) {
        return UINT32_MAX;
    }
    if (roce_now() >= rate->paid_until_ns) {
        return MAX(rate->current * SLACK_US / 2 / q->qp->attr.mtu_bytes, 1);
    }
    if (!rate->timer) {
        rate->timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, roce_rate_timer, q);
    }
    timer_mod_anticipate(rate->timer, rate->paid_until_ns);
    return 0;
}

void roce_rate_spend(RoceQp *q, const RoceBurst *burst)
{
    RoceRate *rate = &q->rate;
    uint32_t bytes = burst->length + burst->packets * ROCE_OVERHEAD;

    if (unlikely(rate->is_paced)) {
        rate->paid_until_ns = MAX(rate->paid_until_ns,
                                  roce_now() - SLACK_US * SCALE_US);
        rate->paid_until_ns += bytes / rate->current * SCALE_US;
    }
}

/* Only a packet with data could have been sent more slowly. */
void roce_rate_note_mark(RoceQp *q, const RoceBurst *burst)
{
    RoceRate *rate = &q->rate;

    roce_count(q->roce, RDMA_COUNT_RX_ECN_MARKS, burst->packets);
    if (burst->kind != ROCE_ACK && burst->kind != ROCE_CNP &&
        roce_now() >= rate->next_cnp_ns) {
        rate->next_cnp_ns = roce_now() + CNP_INTERVAL_NS;
        rate->cnp_due = true;
        roce_qp_schedule_ack(q);
    }
}

/*
 * A CNP bypasses fault injection. It goes by Ethernet, since an older peer
 * would end its local link over one.
 */
void roce_rate_send_cnp(RoceQp *q)
{
    RoceLinks *links = &q->roce->links;
    RoceTxQueue *queue = links->ethernet;
    RoceBurst cnp;
    RoceEnds ends;

    roce_burst_init_to_peer(&cnp, q);
    ends = roce_ends_of_burst(&cnp);
    if (rdma_gid_is_bound(links->dev, ends.dgid)) {
        queue = roce_links_queue_to(links, &ends);
    }
    q->rate.cnp_due = false;
    cnp.kind = ROCE_CNP;
    if (roce_port_is_up(&links->port)) {
        roce_count(q->roce, RDMA_COUNT_TX_CNPS, 1);
        queue->send(queue, &cnp, RDMA_MTU_MAX);
    }
}

void roce_rate_reset(RoceRate *rate)
{
    timer_free(rate->timer);
    *rate = (RoceRate) {};
}
