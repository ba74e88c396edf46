/*
 * The built-in RoCEv2 transport: what its files share
 *
 * Receiving only changes state and marks a QP ready, and all sending happens in
 * roce_run(). So a link may deliver a burst from inside our own send. A sender
 * therefore settles its state first, and trusts no request pointer afterwards.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_TRANSPORT_H
#define HW_RDMA_ROCE_TRANSPORT_H

#include "hw/rdma/backend.h"
#include "hw/rdma/roce.h"
#include "hw/rdma/trace.h"
#include "qemu/timer.h"
#include "wire/packet.h"

/* A burst's pages, and a seam at each end of each SGE */
#define ROCE_MAX_IOV (ROCE_MAX_BURST / (4 * KiB) + 2 * RDMA_MAX_SGE)

/* Responses have no flow control, so a long READ is asked for in pieces. */
#define ROCE_READ_PACKETS 128

typedef struct Roce Roce;
typedef struct RoceEther RoceEther;
typedef struct RoceFaults RoceFaults;
typedef struct RoceLink RoceLink;
typedef struct RoceLocal RoceLocal;
typedef struct RoceQp RoceQp;
typedef QTAILQ_HEAD(RoceQpList, RoceQp) RoceQpList;

/* unacked_psn <= send_psn <= unsent_psn <= next_psn */
typedef struct RoceRequester {
    RdmaWr *sending;        /* holds send_psn; NULL when all are sent */
    uint32_t unacked_psn;
    uint32_t send_psn;
    uint32_t unsent_psn;    /* the first that has never been sent */
    uint32_t next_psn;      /* for the next request that is fetched */
    uint32_t stray_psn;     /* of the last response that came too early */
    uint32_t max_unacked;        /* in packets */
    uint32_t rd_atomics_out;   /* READs and atomics, since the last rewind */
    uint8_t retries;
    uint8_t rnr_retries;
    bool rewound;           /* and nothing acknowledged since */
    bool rnr_wait;
    bool not_ready;         /* the peer's last answer was an RNR NAK */
    int64_t heard_ns;       /* when the peer last showed that it is there */
    int64_t deadline_ns;
} RoceRequester;

/* A READ or atomic, kept so that a duplicate gets the same answer. */
typedef struct RoceResource {
    uint32_t first_psn;
    uint32_t packets;
    uint32_t psn;           /* of the next packet to send */
    uint32_t msn;
    RdmaSge unsent;
    uint64_t original;
    bool atomic;
    bool due;
    bool begun;             /* since it was last asked for */
    bool answered;          /* whole, at least once */
} RoceResource;

typedef struct RoceResponder {
    uint32_t expected_psn;
    uint32_t msn;
    uint32_t message;       /* the RoceKind that is part-way here, if any */
    uint32_t received;      /* of its bytes */
    RdmaSge target;         /* of a WRITE */
    bool established;

    bool ack_due;
    uint32_t ack_psn;
    uint8_t nak_due;        /* a syndrome */
    uint32_t nak_psn;
    uint32_t recv_status;   /* what a fatal NAK makes of the open receive */
    bool access_violation;  /* or, with none open, which event it raises */
    bool out_of_sequence;   /* a NAK has asked for expected_psn */
    uint32_t stray_psn;

    RoceResource *resources;     /* a ring, made at first need */
    uint32_t num_resources;
    uint32_t resources_taken;
    uint32_t first_due;      /* nothing before it is due */
} RoceResponder;

struct RoceQp {
    Roce *roce;
    RdmaQp *qp;
    RoceRequester req;
    RoceResponder resp;
    RoceQpList *queued_on;  /* the ready list, or a link's waiting list */
    QTAILQ_ENTRY(RoceQp) queued;
    QTAILQ_ENTRY(RoceQp) acking;
    QTAILQ_ENTRY(RoceQp) timed;
};

struct RoceLink {
    /* Takes the whole burst, or loses it as a wire might. */
    void (*send)(RoceLink *link, const RoceBurst *burst, uint32_t mtu);
    Roce *roce;
    RoceQpList waiting;
    QTAILQ_ENTRY(RoceLink) reopened;
    QEMUTimer *stall_timer;
    int64_t stalls_at_ns;   /* 0 while no QP waits */
    bool full;
    bool stalled;
};

struct Roce {
    RdmaBackend backend;
    RoceConfig *config;
    GHashTable *qps;        /* by QPN */
    uint32_t first_qpn;
    uint32_t next_qpn;
    uint32_t next_key;

    RoceQpList ready;
    QTAILQ_HEAD(, RoceLink) reopened;   /* which QPs were waiting for */
    RoceQpList acking;
    GArray *final_acks;     /* ACKs and NAKs of QPs that have stopped */
    int64_t budget;         /* bytes, in this turn */

    RoceQpList timed;
    uint32_t num_timed;
    uint32_t unchecked;     /* of those, since the timer fired */
    QEMUTimer *timer;

    uint8_t inline_payload[RDMA_MAX_INLINE];    /* of the burst being sent */

    RoceLink loopback;
    RoceEther *ether;
    RoceLocal *local;       /* if there is a local-dir */
    RoceFaults *faults;
};

static inline RdmaDevice *roce_dev(Roce *roce)
{
    return roce->backend.dev;
}

static inline void roce_count(Roce *roce, RdmaCounter counter, uint64_t amount)
{
    roce_dev(roce)->counters[counter] += amount;
}

static inline int64_t roce_now(void)
{
    return qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
}

/* schedule.c */
void roce_schedule_init(Roce *roce);
void roce_schedule_finalize(Roce *roce);
bool roce_run(RdmaBackend *backend);
void roce_spend(Roce *roce, uint32_t bytes);
bool roce_has_budget(Roce *roce);
void roce_qp_mark_ready(RoceQp *q);
void roce_qp_wait_on(RoceQp *q, RoceQpList *list);
void roce_qp_schedule_ack(RoceQp *q);
void roce_qp_set_deadline(RoceQp *q, int64_t deadline_ns);
void roce_qp_unschedule(RoceQp *q);

/* link.c */
void roce_link_init(RoceLink *link, Roce *roce,
                    void (*send)(RoceLink *, const RoceBurst *, uint32_t));
void roce_link_finalize(RoceLink *link);
void roce_link_set_full(RoceLink *link, bool full);
RoceQp *roce_link_next_waiter(Roce *roce);
bool roce_port_is_up(Roce *roce);
void roce_loopback_init(Roce *roce);
RoceLink *roce_link_to(Roce *roce, const RdmaGid *dgid, MACAddr dmac);
RoceLink *roce_route_or_wait(RoceQp *q, const RdmaAddress *address);
RoceBurst roce_burst_to(RoceQp *q, const RdmaAddress *address, uint32_t qpn);
void roce_transmit(RoceLink *link, const RoceBurst *burst, uint32_t mtu);
void roce_receive(Roce *roce, const RoceBurst *burst);
void roce_drop(Roce *roce, RdmaCounter cause, const RoceBurst *burst);

static inline RoceBurst roce_burst_to_peer(RoceQp *q)
{
    return roce_burst_to(q, &q->qp->attr.address, q->qp->attr.dest_qpn);
}

/* payload.c */
bool roce_payload_map(RoceBurst *burst, const RdmaBuffer *from, uint32_t offset,
                      struct iovec iov[ROCE_MAX_IOV]);
bool roce_payload_of_send(RoceQp *q, RoceBurst *burst, const RdmaWr *wr,
                          uint32_t offset, struct iovec iov[ROCE_MAX_IOV]);
bool roce_payload_store(const RoceBurst *burst, const RdmaBuffer *to,
                        uint32_t offset);

/* Each step sends at most one burst, and says whether to try for another. */

/* requester.c */
void roce_requester_start(RoceQp *q, uint32_t psn, uint32_t mtu);
bool roce_requester_step(RoceQp *q);

/* completer.c */
uint32_t roce_max_unacked(uint32_t mtu);
void roce_completer_restart_timer(RoceQp *q);
void roce_completer_retire(RoceQp *q);
void roce_completer_receive(RoceQp *q, const RoceBurst *burst);
void roce_completer_deadline(RoceQp *q);

/* responder.c */
void roce_responder_receive(RoceQp *q, const RoceBurst *burst);

/* reply.c */
bool roce_response_find_due(RoceResponder *resp);
RoceResource *roce_resource_new(RoceQp *q, uint32_t psn, uint32_t packets);
void roce_response_repeat(RoceQp *q, const RoceBurst *request);
bool roce_response_step(RoceQp *q);
void roce_response_acknowledge(RoceQp *q);
void roce_response_save_final_ack(RoceQp *q);

/* datagram.c */
bool roce_datagram_step(RoceQp *q);
void roce_datagram_receive(RoceQp *q, const RoceBurst *burst);

/* ether.c */
RoceEther *roce_ether_new(Roce *roce);
void roce_ether_free(RoceEther *ether);
bool roce_ether_attach(RoceEther *ether, Error **errp);
RoceLink *roce_ether_link(RoceEther *ether);
void roce_ether_describe(RoceEther *ether, RdmaLinkInfoList **list);

/* local*.c */
RoceLocal *roce_local_new(Roce *roce, Error **errp);
void roce_local_free(RoceLocal *local);
bool roce_local_publish(RoceLocal *local, Error **errp);
void roce_local_withdraw(RoceLocal *local);
void roce_local_show_gids(RoceLocal *local);
RoceLink *roce_local_link(RoceLocal *local, const RdmaGid *dgid, MACAddr dmac);
bool roce_local_run(RoceLocal *local);
void roce_local_describe(RoceLocal *local, RdmaLinkInfoList **list);

/* fault.c */
RoceFaults *roce_faults_new(Roce *roce);
void roce_faults_free(RoceFaults *faults);
void roce_faults_send(RoceFaults *faults, const RoceBurst *burst, uint32_t mtu);
void roce_faults_release(RoceFaults *faults);

/* migration.c */
extern const VMStateDescription roce_vmstate;
void roce_qp_save(RdmaStream *f, RdmaQp *qp);
bool roce_qp_load(RdmaStream *f, RdmaQp *qp, Error **errp);

#endif
