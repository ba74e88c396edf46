/*
 * Congestion control in the manner of DCQCN, for fabrics that mark packets
 *
 * A switch with a long queue marks packets, and their receiver answers with a
 * CNP. The sender then cuts its rate by a share, alpha / 2, where alpha tells
 * how often CNPs have come lately. In each period without a CNP, the rate goes
 * halfway back to its target, the rate from before the cut. After a few such
 * periods the target itself rises. A QP that has had no CNP is not paced.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "dcqcn.h"

#define LEAST_RATE      1.25
#define RISE            0.125
/* Later the target rises by this share of itself, to suit any line rate. */
#define FAST_RISE       (1.0 / 64)

#define CNP_INTERVAL_NS (50 * SCALE_US)
#define PERIOD_NS       (300 * SCALE_US)
#define STAGE_PERIODS   5
#define ALPHA_GAIN      (1.0 / 16)

/* Any rate is back at ROCE_LINE_RATE after this many periods. */
#define MOST_PERIODS    1000

/* A timer can be this late, so a QP may send that much time's worth at once. */
#define SLACK_US        200

static void roce_dcqcn_pass_period(RoceDcqcn *dcqcn)
{
    dcqcn->periods++;
    dcqcn->alpha *= 1 - ALPHA_GAIN;
    if (dcqcn->periods > 2 * STAGE_PERIODS) {
        dcqcn->target += RISE + dcqcn->target * FAST_RISE;
    } else if (dcqcn->periods > STAGE_PERIODS) {
        dcqcn->target += RISE;
    }
    dcqcn->rate = (dcqcn->rate + dcqcn->target) / 2;
}

/* Periods are counted when the rate is needed, so an idle QP has no timer. */
static void roce_dcqcn_catch_up(RoceDcqcn *dcqcn)
{
    int64_t periods = MIN((roce_now() - dcqcn->cut_ns) / PERIOD_NS,
                          MOST_PERIODS);

    while (dcqcn->is_paced && dcqcn->periods < periods) {
        roce_dcqcn_pass_period(dcqcn);
        dcqcn->is_paced = dcqcn->rate < ROCE_LINE_RATE;
    }
}

bool roce_dcqcn_cut(RoceDcqcn *dcqcn, double ceiling)
{
    bool is_first_cnp;

    roce_dcqcn_catch_up(dcqcn);
    is_first_cnp = !dcqcn->is_paced || dcqcn->periods;
    if (!dcqcn->is_paced) {
        dcqcn->is_paced = true;
        dcqcn->rate = ROCE_LINE_RATE;
        dcqcn->alpha = 1;
    } else if (roce_now() - dcqcn->cut_ns < CNP_INTERVAL_NS) {
        return false;
    }
    dcqcn->rate = MIN(dcqcn->rate, MAX(ceiling, LEAST_RATE));
    /* CNPs in a row are for one queue, so only the first sets the target. */
    if (is_first_cnp) {
        dcqcn->target = dcqcn->rate;
    }
    dcqcn->rate = MAX(dcqcn->rate * (1 - dcqcn->alpha / 2), LEAST_RATE);
    dcqcn->alpha += (1 - dcqcn->alpha) * ALPHA_GAIN;
    dcqcn->periods = 0;
    dcqcn->cut_ns = roce_now();
    return true;
}

uint32_t roce_dcqcn_room(RoceDcqcn *dcqcn, uint32_t mtu)
{
    roce_dcqcn_catch_up(dcqcn);
    if (!dcqcn->is_paced) {
        return UINT32_MAX;
    }
    if (roce_now() < dcqcn->next_send_ns) {
        return 0;
    }
    return MAX(dcqcn->rate * SLACK_US / 2 / mtu, 1);
}

void roce_dcqcn_sent(RoceDcqcn *dcqcn, const RoceBurst *burst)
{
    uint32_t bytes = burst->length + burst->packets * ROCE_OVERHEAD;

    dcqcn->next_send_ns = MAX(dcqcn->next_send_ns,
                              roce_now() - SLACK_US * SCALE_US);
    dcqcn->next_send_ns += bytes / dcqcn->rate * SCALE_US;
}

/* Only a packet with data could have been sent more slowly. */
bool roce_cc_marked(RoceCc *cc, const RoceBurst *burst)
{
    if (burst->kind == ROCE_ACK || burst->kind == ROCE_CNP ||
        roce_now() < cc->dcqcn.next_cnp_ns) {
        return false;
    }
    cc->dcqcn.next_cnp_ns = roce_now() + CNP_INTERVAL_NS;
    return true;
}
