/*
 * An RC QP's cwnd: how many packets may be unacknowledged
 *
 * The rules are those of TCP (RFC 5681). cwnd starts small, and doubles with
 * each RTT up to ssthresh. A loss cuts cwnd, which then grows by small steps,
 * so that senders which share a queue come to equal shares. A READ needs room
 * for only one packet to ask for a whole piece, so it can overshoot a small
 * cwnd.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cc.h"

#define INITIAL_BYTES   (64 * KiB)
#define MAX_BYTES       (1 * MiB)

/* These count packets. */
#define MIN_CWND        4
#define RESTART_CWND    8

/*
 * After a loss, it takes this many acknowledged packets to grow by one. Each
 * loss wastes a whole cwnd, so a queue that is filling is probed slowly.
 */
#define ACKS_TO_GROW        8
#define QUEUED_ACKS_TO_GROW 32

/*
 * Within a data centre, only a queue makes the RTT this long. All senders that
 * share the queue see the same RTT, which keeps their shares equal.
 */
#define QUEUED_RTT_NS   (600 * SCALE_US)

uint32_t roce_cc_max_cwnd(uint32_t mtu)
{
    return MAX_BYTES / mtu;
}

void roce_cc_start(RoceCc *cc, uint32_t mtu)
{
    cc->cwnd = (RoceCwnd) { .packets = INITIAL_BYTES / mtu };
}

void roce_cc_acked(RoceCc *cc, uint32_t packets, int64_t srtt_ns, uint32_t mtu)
{
    RoceCwnd *cwnd = &cc->cwnd;

    if (!cwnd->ssthresh || cwnd->packets < cwnd->ssthresh) {
        cwnd->packets += packets;
    } else {
        uint32_t step = srtt_ns > QUEUED_RTT_NS ? QUEUED_ACKS_TO_GROW
                                                : ACKS_TO_GROW;

        cwnd->acked += packets;
        cwnd->packets += cwnd->acked / step;
        cwnd->acked %= step;
    }
    cwnd->packets = MIN(cwnd->packets, roce_cc_max_cwnd(mtu));
}

/* A loss with no sign of a queue may be by chance, and so cuts less. */
void roce_cc_lost(RoceCc *cc, int64_t srtt_ns)
{
    uint32_t quarters = srtt_ns > QUEUED_RTT_NS ? 2 : 3;
    uint32_t ssthresh = MAX(cc->cwnd.packets * quarters / 4, MIN_CWND);

    cc->cwnd = (RoceCwnd) { .packets = ssthresh, .ssthresh = ssthresh };
}

/* The peer may only be slow, so little is sent again until it has answered. */
void roce_cc_timed_out(RoceCc *cc)
{
    RoceCwnd *cwnd = &cc->cwnd;

    if (!cwnd->before_timeout.packets) {
        cwnd->before_timeout.packets = cwnd->packets;
        cwnd->before_timeout.ssthresh = cwnd->ssthresh;
        cwnd->ssthresh = MAX(cwnd->packets / 2, MIN_CWND);
    }
    cwnd->packets = MIN(cwnd->packets, RESTART_CWND);
}

bool roce_cc_undo_timeout(RoceCc *cc)
{
    RoceCwnd *cwnd = &cc->cwnd;

    if (!cwnd->before_timeout.packets) {
        return false;
    }
    cwnd->packets = cwnd->before_timeout.packets;
    cwnd->ssthresh = cwnd->before_timeout.ssthresh;
    cwnd->before_timeout.packets = 0;
    return true;
}

/* What follows a SEND that finds no receive is sent in vain. */
void roce_cc_rnr(RoceCc *cc)
{
    cc->cwnd.packets = MIN(cc->cwnd.packets, RESTART_CWND);
    cc->cwnd.before_timeout.packets = 0;
}
