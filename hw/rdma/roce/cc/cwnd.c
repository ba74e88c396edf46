/*
 * An RC QP's window: how many packets may be under way, and for how long
 *
 * The rules are those of TCP. The window starts small and doubles with each
 * round trip. A loss cuts it, and from then on it grows by small steps, so
 * that senders which share a queue come to equal shares. rate.c answers a
 * fabric that marks packets instead of losing them. A READ needs only one free
 * place to ask for a whole piece, so it can overshoot a small window.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../transport.h"

#define FIRST_BYTES     (64 * KiB)
#define MOST_BYTES      (1 * MiB)

/* These count packets. */
#define LEAST           4
#define AFTER_A_PAUSE   8

/*
 * After a loss, it takes this many acknowledged packets to grow by one. Each
 * loss wastes a whole window, so a queue that is filling is probed slowly.
 */
#define PRICE           8
#define QUEUED_PRICE    32

/*
 * Within a data centre, only a queue makes a round trip this long. All senders
 * that share the queue see it alike, which keeps their shares equal.
 */
#define QUEUED_TRIP_NS  (600 * SCALE_US)

/* After a loss, a window goes in this many bursts, each with its own ACK. */
#define BURSTS          4

/*
 * On a path that loses nothing, silence means that the peer's host is busy. A
 * path that has lost or marked a packet lately is not given that long.
 */
#define USUAL_RETRY_NS  (4096 << 14)
#define LOSSY_RETRY_NS  SCALE_MS
#define LOSSY_FOR_NS    NANOSECONDS_PER_SECOND
#define LONGEST_TRIP_NS (500 * SCALE_MS)

uint32_t roce_window_most(uint32_t mtu)
{
    return MOST_BYTES / mtu;
}

void roce_window_start(RoceWindow *window, uint32_t mtu)
{
    *window = (RoceWindow) { .packets = FIRST_BYTES / mtu };
}

uint32_t roce_window_room(const RoceWindow *window, uint32_t unacked,
                          const RoceTxQueue *queue)
{
    uint32_t packets = window->packets * queue->cwnd_factor;

    if (unacked >= packets) {
        return 0;
    }
    if (window->doubles_up_to) {
        return MIN(packets - unacked, DIV_ROUND_UP(packets, BURSTS));
    }
    return packets - unacked;
}

/* One packet at a time is timed, and never one that has been sent before. */
void roce_window_sent_anew(RoceWindow *window, uint32_t last_psn)
{
    if (!window->is_timing) {
        window->is_timing = true;
        window->timed_psn = last_psn;
        window->timed_since_ns = roce_now();
    }
}

static bool roce_window_sees_queue(const RoceWindow *window)
{
    return window->trip_ns > QUEUED_TRIP_NS;
}

/* The two averages are those of RFC 6298. */
static void roce_window_note_trip(RoceWindow *window, int64_t trip_ns)
{
    int64_t error_ns = MIN(trip_ns, LONGEST_TRIP_NS) - window->trip_ns;

    window->backed_off_ns = 0;
    window->deviation_ns += (ABS(error_ns) - window->deviation_ns) / 4;
    window->trip_ns += error_ns / 8;
}

/*
 * An answer after a timeout may be to either sending, and so measures nothing.
 * The next packet gets twice as long, so that its answer does (Karn's rule).
 */
void roce_window_heard(RoceWindow *window, int64_t silence_ns)
{
    if (window->has_timed_out) {
        window->has_timed_out = false;
        window->backed_off_ns = MIN(2 * silence_ns, LONGEST_TRIP_NS);
    }
}

void roce_window_acked(RoceWindow *window, uint32_t packets, uint32_t next_psn,
                       uint32_t mtu)
{
    if (window->is_timing && psn_diff(next_psn, window->timed_psn) > 0) {
        window->is_timing = false;
        roce_window_note_trip(window, roce_now() - window->timed_since_ns);
    }
    if (!window->doubles_up_to || window->packets < window->doubles_up_to) {
        window->packets += packets;
    } else {
        uint32_t price = roce_window_sees_queue(window) ? QUEUED_PRICE : PRICE;

        window->credit += packets;
        window->packets += window->credit / price;
        window->credit %= price;
    }
    window->packets = MIN(window->packets, roce_window_most(mtu));
}

/* A loss with no sign of a queue may be by chance, and so costs less. */
static void roce_window_cut(RoceWindow *window)
{
    uint32_t quarters = roce_window_sees_queue(window) ? 2 : 3;

    window->doubles_up_to = MAX(window->packets * quarters / 4, LEAST);
    window->packets = window->doubles_up_to;
    window->credit = 0;
}

void roce_window_expect_loss(RoceWindow *window)
{
    window->lossy_until_ns = roce_now() + LOSSY_FOR_NS;
    /* The last timeout was then for a loss, and not for a long round trip. */
    window->backed_off_ns = 0;
    window->has_timed_out = false;
}

void roce_window_lost(RoceWindow *window)
{
    roce_window_cut(window);
    roce_window_expect_loss(window);
    window->is_timing = false;
    window->before_timeout.packets = 0;
}

/* The peer may only be slow, so little is sent again until it has answered. */
void roce_window_timed_out(RoceWindow *window)
{
    if (!window->before_timeout.packets) {
        window->before_timeout.packets = window->packets;
        window->before_timeout.doubles_up_to = window->doubles_up_to;
        window->doubles_up_to = MAX(window->packets / 2, LEAST);
    }
    window->packets = MIN(window->packets, AFTER_A_PAUSE);
    window->is_timing = false;
    window->has_timed_out = true;
}

/* Returns whether a timeout has been undone. */
bool roce_window_undo_timeout(RoceWindow *window)
{
    if (!window->before_timeout.packets) {
        return false;
    }
    window->packets = window->before_timeout.packets;
    window->doubles_up_to = window->before_timeout.doubles_up_to;
    window->before_timeout.packets = 0;
    return true;
}

/* All that was under way at the timeout has been sent again. */
void roce_window_keep_timeout(RoceWindow *window)
{
    window->before_timeout.packets = 0;
}

/* What follows a SEND that finds no receive is sent in vain. */
void roce_window_not_ready(RoceWindow *window)
{
    window->packets = MIN(window->packets, AFTER_A_PAUSE);
    window->is_timing = false;
    window->before_timeout.packets = 0;
}

/*
 * rdma_cm asks for a timeout of seconds, which every lost last packet would
 * cost. So we try sooner, and back off to the QP's own timeout. We never try
 * before an answer could be expected, whatever that timeout is.
 */
int64_t roce_window_retry_ns(const RoceWindow *window, unsigned retries,
                             int64_t own_timeout_ns)
{
    bool lossy = roce_now() < window->lossy_until_ns;
    int64_t expected_ns = MAX(window->trip_ns + 4 * window->deviation_ns,
                              window->backed_off_ns);
    int64_t first_ns = MAX(expected_ns,
                           lossy ? LOSSY_RETRY_NS : USUAL_RETRY_NS);

    return MIN(first_ns << MIN(retries, 24), MAX(own_timeout_ns, expected_ns));
}
