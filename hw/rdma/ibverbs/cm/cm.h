/*
 * rdma_cm between the guest and bare-metal peers, through the host
 *
 * A process cannot have the host's QP1, but librdmacm connects QPs that it has
 * not made. So the device is the far end of the guest's CM messages, and speaks
 * for the guest through the host's connection manager. Peers that are pvrdma
 * devices get the guest's messages as they are, by the built-in transport.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_HCA_CM_H
#define HW_RDMA_HCA_CM_H

#include "hw/rdma/cma.h"
#include "../adapter.h"
#include "message.h"

/* Each state is named for the last event. Its comment says what is awaited. */
typedef enum CmState {
    /* The guest has sent a REQ. */
    CM_PROBING,         /* for the peer to show whether it is a pvrdma */
    CM_CALLING,         /* for the host to connect */
    CM_ANSWERED,        /* for the guest's RTU */
    /* The host has had a request. */
    CM_OFFERED,         /* for the guest's REP */
    CM_ACCEPTED,        /* for the peer's RTU */

    CM_ESTABLISHED,
    CM_GUEST_SENT_DREQ, /* for the peer's DREP */
    CM_PEER_SENT_DREQ,  /* for the guest's DREP */
    CM_ENDED,           /* for repeats of the guest's last message to cease */
} CmState;

typedef struct CmConnection {
    HcaCm *cm;
    CmState state;
    struct rdma_cm_id *cm_id;   /* its context is this connection */
    CmaLookup *lookup;    /* while the CM thread uses cm_id */
    RdmaGid own_gid;
    RdmaGid peer_gid;
    /* Each end's communication ID in the guest's messages. 0 is unknown. */
    uint32_t our_id;
    uint32_t guest_id;
    uint64_t transaction;
    uint32_t guest_qpn;

    /* The host's address, path MTU, peer's QP and PSNs for the guest's QP */
    bool has_path;
    struct ibv_qp_attr path;

    RoceMad request;            /* the guest's REQ, if the guest is active */
    bool has_told;
    RoceMad told;               /* our last message to the guest */
    QEMUTimer *timer;
    unsigned ticks;             /* of `timer`, in this state */
    QTAILQ_ENTRY(CmConnection) next;
} CmConnection;

/* What a peer has been found to be */
typedef enum CmPeerKind {
    CM_PEER_UNKNOWN,
    CM_PEER_OURS,
    CM_PEER_FOREIGN,
} CmPeerKind;

typedef struct CmListener {
    struct rdma_cm_id *cm_id;   /* its context is NULL */
    IpPort address;
    uint16_t guest_port;
    bool is_wanted;
} CmListener;

struct HcaCm {
    Hca *hca;
    RoceMadTap tap;
    GArray *allowed;            /* of IpPrefix; NULL without cm-allow */
    struct rdma_event_channel *events;  /* opened at first need */

    QTAILQ_HEAD(, CmConnection) connections;    /* the oldest first */
    unsigned num_connections;
    uint32_t last_id;
    GArray *peers;              /* peers.c */
    GArray *forwards;           /* listen.c */
    GArray *listeners;          /* of CmListener */
};

#define CM_TICK_MS      250
#define CM_RESOLVE_MS   5000
#define CM_NO_TLS       "the adapter has no TLS: add the peer to tls-exempt"

/* peers.c */
void cm_peers_init(HcaCm *cm);
CmPeerKind cm_peer_kind(HcaCm *cm, const RdmaGid *gid);
/* Whether the peer was last found to be a pvrdma, however long ago */
bool cm_peer_was_ours(HcaCm *cm, const RdmaGid *gid);
void cm_peer_note(HcaCm *cm, const RdmaGid *gid, CmPeerKind kind);
bool cm_peer_is_allowed(HcaCm *cm, const RdmaGid *gid);
/* The operator is told once of each reason, which must be a constant. */
void cm_report_refusal(HcaCm *cm, const RdmaGid *peer, const char *why);

/* connection.c */
/* Returns NULL, with errno set, on failure. */
struct rdma_cm_id *cm_host_id_new(HcaCm *cm, void *context);
bool cm_host_id_is_on_our_port(HcaCm *cm, struct rdma_cm_id *id);
/* Returns NULL if there are too many connections. */
CmConnection *cm_connection_new(HcaCm *cm, const RdmaGid *own_gid,
                                const RdmaGid *peer_gid);
void cm_connection_free(CmConnection *conn);
void cm_connection_enter(CmConnection *conn, CmState state);
/* Fills in the message's IDs, transaction and GUID. */
void cm_tell_guest(CmConnection *conn, CmMessage *message);
void cm_tell_guest_again(CmConnection *conn);
void cm_reject_guest(CmConnection *conn, uint16_t reason,
                     const struct rdma_conn_param *from_peer);
void cm_refuse_guest(CmConnection *conn, uint16_t reason, const char *why);
struct rdma_conn_param cm_parameters_of(const CmMessage *message);

/* listen.c */
void cm_forwards_init(HcaCm *cm);
bool cm_listen(HcaCm *cm, const char *ports, Error **errp);
bool cm_listeners_update(HcaCm *cm, Error **errp);
CmListener *cm_listener_of(HcaCm *cm, struct rdma_cm_id *id);
void cm_listener_close(HcaCm *cm, CmListener *listener);

/* from-guest.c */
bool cm_mad_leaving(RoceMadTap *tap, const RoceMad *mad);
bool cm_mad_arriving(RoceMadTap *tap, const RoceMad *mad);
void cm_connection_tick(CmConnection *conn);

/* from-host.c */
void cm_events_ready(void *opaque);

#endif
