/*
 * Congestion control: the calls that involve both cwnd and DCQCN
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "dcqcn.h"

/* After a loss, a cwnd goes in this many bursts, each with its own ACK. */
#define BURSTS 4

void roce_cc_init(RoceCc *cc, QEMUTimerCB *resume, void *opaque)
{
    *cc = (RoceCc) { .resume = resume, .opaque = opaque };
}

void roce_cc_stop(RoceCc *cc)
{
    timer_free(cc->timer);
    roce_cc_init(cc, cc->resume, cc->opaque);
}

uint32_t roce_cc_paced_room(RoceCc *cc, uint32_t mtu)
{
    uint32_t room;

    if (likely(!cc->dcqcn.is_paced)) {
        return UINT32_MAX;
    }
    room = roce_dcqcn_room(&cc->dcqcn, mtu);
    if (!room) {
        if (!cc->timer) {
            cc->timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, cc->resume,
                                     cc->opaque);
        }
        timer_mod_anticipate(cc->timer, cc->dcqcn.next_send_ns);
    }
    return room;
}

uint32_t roce_cc_room(RoceCc *cc, uint32_t unacked, uint32_t cwnd_factor,
                      uint32_t mtu)
{
    uint32_t cwnd = cc->cwnd.packets * cwnd_factor;
    uint32_t room = cwnd - MIN(unacked, cwnd);

    if (cc->cwnd.ssthresh) {
        room = MIN(room, DIV_ROUND_UP(cwnd, BURSTS));
    }
    return MIN(room, roce_cc_paced_room(cc, mtu));
}

void roce_cc_sent(RoceCc *cc, const RoceBurst *burst, bool has_new_psn)
{
    /* A new PSN shows that the retransmission after a timeout is complete. */
    if (has_new_psn) {
        cc->cwnd.before_timeout.packets = 0;
    }
    if (unlikely(cc->dcqcn.is_paced)) {
        roce_dcqcn_sent(&cc->dcqcn, burst);
    }
}

/* A cut would do nothing if cwnd had kept the QP below the new rate. */
uint32_t roce_cc_notified(RoceCc *cc, int64_t srtt_ns, uint32_t mtu)
{
    double cwnd_bytes = cc->cwnd.packets * mtu;
    double ceiling = srtt_ns ? cwnd_bytes * SCALE_US / srtt_ns : ROCE_LINE_RATE;

    return roce_dcqcn_cut(&cc->dcqcn, ceiling) ? cc->dcqcn.rate : 0;
}
