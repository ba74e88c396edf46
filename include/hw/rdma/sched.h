/*
 * Who wakes whom
 *
 * No thread does the device's work. It works in turns, each of which is either
 * an access by the guest or a bottom half in QEMU's main loop. Waking the main
 * loop costs system calls, so it is avoided whenever a turn is about to come
 * anyway. The device is in one of three states:
 *
 *                         part of a message arrives
 *      +--------+  ------------------------------------>  +-----------+
 *      | ASLEEP |                                         | LINGERING |
 *      +--------+  <------------------------------------  +-----------+
 *        |    ^            50 us pass with no more              |
 *        |    |                                                 |
 *        |    | the guest arms a CQ, or finds                   |
 *        |    | fewer than 16 CQs empty in 1 ms                 |
 *        v    |                                                 |
 *      +---------+          the guest finds 16 CQs empty        |
 *      | POLLING |  <-------------------------------------------+
 *      +---------+          (which leads down from ASLEEP too)
 *
 * ASLEEP: no turn is expected. Whoever has work schedules the bottom half, and
 * a local peer that has sent something signals its socket.
 *
 * LINGERING: the rest of a message is on its way, or a local peer is about to
 * make room in a ring that we have just filled. The bottom half schedules
 * itself again and again, so the peer need not signal.
 *
 * POLLING: the guest's provider writes a doorbell whenever it finds a CQ empty,
 * so a guest that polls gives the device its turns. Nobody wakes the main loop
 * for work that ends in a completion. A WRITE or READ from a peer ends in none,
 * and a guest that waits for one may stop polling its CQ, so for those a local
 * peer still signals.
 *
 * Most polls would find no work. So the device is marked idle when a turn has
 * left none, and until it is woken or a peer's ring has news, a poll takes no
 * turn and needs no lock.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_WAKE_H
#define HW_RDMA_WAKE_H

#include "hw/rdma/rdma.h"

/* The local link shows these numbers to its peers, so they cannot change. */
typedef enum RdmaWakeState {
    RDMA_WAKE_ASLEEP = 0,
    RDMA_WAKE_POLLING = 1,
    RDMA_WAKE_LINGERING = 2,
} RdmaWakeState;

RdmaWakeState rdma_wake_state(RdmaDevice *dev);

/* Whether this turn is not an empty poll, and one can be expected soon */
bool rdma_wake_poll_is_coming(RdmaDevice *dev);

/* Whether a device in that state must be signalled to notice a packet */
static inline bool rdma_wake_needs_signal(uint32_t state,
                                          bool ends_in_completion)
{
    return state == RDMA_WAKE_ASLEEP ||
           (state == RDMA_WAKE_POLLING && !ends_in_completion);
}

/* There is work, so make sure that a turn comes. */
void rdma_device_wake(RdmaDevice *dev);

/* In a turn: some work is found only by looking, so the next poll must look. */
void rdma_wake_keep_looking(RdmaDevice *dev);

/*
 * A ring in which a peer leaves work, which it has while its two indices
 * differ. A watch that has ended is still read until RCU's grace period is
 * over.
 */
typedef struct RdmaWatch {
    const uint32_t *tail;
    const uint32_t *head;
    QLIST_ENTRY(RdmaWatch) next;
} RdmaWatch;

void rdma_watch_begin(RdmaDevice *dev, RdmaWatch *watch);
void rdma_watch_end(RdmaWatch *watch);

/*
 * These two are for a vCPU that has found a CQ empty, and need no BQL. The
 * first returns true if the poll needs no turn, and has then counted it.
 */
bool rdma_wake_skip_poll(RdmaDevice *dev, uint32_t owner, uint32_t cq_handle);
bool rdma_wake_poller_should_yield(RdmaDevice *dev);

/* More of a message is on its way, so keep taking turns for a moment. */
void rdma_wake_linger(RdmaDevice *dev);

/*
 * Bracket the main loop's delivery of a packet. Its data is in guest memory
 * afterwards, so a guest that polls will see it, and give us the turn in which
 * to answer.
 */
void rdma_wake_delivery_begin(RdmaDevice *dev);
void rdma_wake_delivery_end(RdmaDevice *dev);

/*
 * The rest is for the resource manager. `turn` takes a turn in the main loop.
 */
void rdma_wake_init(RdmaDevice *dev, void (*turn)(RdmaDevice *dev));
void rdma_wake_finalize(RdmaDevice *dev);

/* Within a turn, waking does nothing: the turn's end finds the work. */
void rdma_wake_enter_turn(RdmaDevice *dev);
void rdma_wake_leave_turn(RdmaDevice *dev);
/* These two come before and after the work at a turn's end. */
void rdma_wake_before_work(RdmaDevice *dev);
void rdma_wake_after_work(RdmaDevice *dev, bool work_is_left);

/* A poll of a CQ may be skipped only while that CQ exists. */
void rdma_wake_note_cq(RdmaCq *cq, bool exists);
void rdma_wake_note_empty_poll(RdmaDevice *dev);
void rdma_wake_note_arm(RdmaDevice *dev);

#endif
