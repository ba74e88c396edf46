/*
 * An RC QP's RTT, and the retransmission timeout (RTO) that follows from it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

/*
 * On a path that loses nothing, silence means that the peer's host is busy. A
 * path that has lost or marked a packet lately gets a shorter RTO.
 */
#define USUAL_RTO_NS  (4096 << 14)
#define LOSSY_RTO_NS  SCALE_MS
#define LOSSY_FOR_NS    NANOSECONDS_PER_SECOND
#define LONGEST_RTT_NS (500 * SCALE_MS)

/* One packet at a time is timed, and never one that has been sent before. */
void roce_rto_sent_anew(RoceRto *rto, uint32_t last_psn)
{
    if (!rto->is_timing) {
        rto->is_timing = true;
        rto->timed_psn = last_psn;
        rto->timed_since_ns = roce_now();
    }
}

/* The two averages are those of RFC 6298, section 2.3. */
static void roce_rto_note_rtt(RoceRto *rto, int64_t rtt_ns)
{
    int64_t error_ns = MIN(rtt_ns, LONGEST_RTT_NS) - rto->srtt_ns;

    rto->backoff_ns = 0;
    rto->rttvar_ns += (ABS(error_ns) - rto->rttvar_ns) / 4;
    rto->srtt_ns += error_ns / 8;
}

void roce_rto_acked(RoceRto *rto, uint32_t next_psn, int64_t silence_ns)
{
    /*
     * An answer after a timeout may be to either sending, and measures nothing.
     * So the next packet is given twice as long to be answered (Karn's rule).
     */
    if (rto->has_timed_out) {
        rto->has_timed_out = false;
        rto->backoff_ns = MIN(2 * silence_ns, LONGEST_RTT_NS);
    }
    if (rto->is_timing && psn_diff(next_psn, rto->timed_psn) > 0) {
        rto->is_timing = false;
        roce_rto_note_rtt(rto, roce_now() - rto->timed_since_ns);
    }
}

void roce_rto_expect_loss(RoceRto *rto)
{
    rto->lossy_until_ns = roce_now() + LOSSY_FOR_NS;
    /* The last timeout was then for a loss, and not for a long RTT. */
    rto->backoff_ns = 0;
    rto->has_timed_out = false;
}

/*
 * rdma_cm asks for a timeout of seconds, which every lost last packet would
 * cost. So we try sooner, and back off to the QP's own timeout. We never try
 * before an answer could be expected, whatever the QP's timeout is.
 */
int64_t roce_rto_ns(const RoceRto *rto, unsigned retries,
                    int64_t own_timeout_ns)
{
    bool lossy = roce_now() < rto->lossy_until_ns;
    int64_t expected_ns = MAX(rto->srtt_ns + 4 * rto->rttvar_ns,
                              rto->backoff_ns);
    int64_t first_ns = MAX(expected_ns, lossy ? LOSSY_RTO_NS : USUAL_RTO_NS);

    return MIN(first_ns << MIN(retries, 24), MAX(own_timeout_ns, expected_ns));
}
