/*
 * Congestion control: how much a connected QP may send
 *
 * The transport reports sends, ACKs, losses, timeouts and CNPs, and asks how
 * many packets may go. There are two independent controllers: cwnd.c for a
 * fabric that loses packets, and dcqcn.c for a fabric that marks them with ECN.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_CC_H
#define HW_RDMA_ROCE_CC_H

#include "hw/rdma/roce.h"
#include "../wire/packet.h"

/* The cwnd, in packets. A migration keeps only `packets`. */
typedef struct RoceCwnd {
    uint32_t packets;
    uint32_t ssthresh;      /* 0 until the first loss */
    uint32_t acked;         /* towards growing by one packet */
    struct {
        uint32_t packets;   /* 0 unless the last timeout can still be undone */
        uint32_t ssthresh;
    } before_timeout;
} RoceCwnd;

/* dcqcn.c explains these. A migration keeps none of them. */
typedef struct RoceDcqcn {
    bool is_paced;
    double rate;
    double target;
    double alpha;
    int64_t cut_ns;
    uint32_t periods;       /* since cut_ns */
    int64_t next_send_ns;
    int64_t next_cnp_ns;    /* when we may next send a CNP */
} RoceDcqcn;

typedef struct RoceCc {
    RoceCwnd cwnd;
    RoceDcqcn dcqcn;
    QEMUTimer *timer;       /* for pacing; made at first need */
    QEMUTimerCB *resume;
    void *opaque;
} RoceCc;

/* `resume` is called when pacing has room again, after it has had none. */
void roce_cc_init(RoceCc *cc, QEMUTimerCB *resume, void *opaque);
void roce_cc_start(RoceCc *cc, uint32_t mtu);
void roce_cc_stop(RoceCc *cc);
uint32_t roce_cc_max_cwnd(uint32_t mtu);

/* The room for an RC request, on a link that multiplies cwnd by that factor */
uint32_t roce_cc_room(RoceCc *cc, uint32_t unacked, uint32_t cwnd_factor,
                      uint32_t mtu);
/* The room for what is never acknowledged: UC packets and READ responses */
uint32_t roce_cc_paced_room(RoceCc *cc, uint32_t mtu);

/* srtt_ns is the smoothed RTT, or 0 if that is not known. */
void roce_cc_sent(RoceCc *cc, const RoceBurst *burst, bool has_new_psn);
void roce_cc_acked(RoceCc *cc, uint32_t packets, int64_t srtt_ns, uint32_t mtu);
void roce_cc_lost(RoceCc *cc, int64_t srtt_ns);
void roce_cc_timed_out(RoceCc *cc);
/* The peer was only slow. Returns false if the timeout cannot be undone. */
bool roce_cc_undo_timeout(RoceCc *cc);
void roce_cc_rnr(RoceCc *cc);
/* A CNP has come. Returns the new rate in MB/s, or 0 if there is no cut. */
uint32_t roce_cc_notified(RoceCc *cc, int64_t srtt_ns, uint32_t mtu);
/* A burst has come with an ECN mark. Returns whether to answer with a CNP. */
bool roce_cc_marked(RoceCc *cc, const RoceBurst *burst);

#endif
