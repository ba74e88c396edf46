/*
 * The host link: bursts between the QEMUs of two hosts, over TCP or RDMA
 *
 * A peer is a pair of GIDs, one of ours and one of another device. It has a
 * path on each carrier. While a better path may be had, the two devices send
 * each other advertisements by Ethernet. The device with the lower GID dials,
 * and proves that it has seen the acceptor's token. The transport keeps all
 * state, so a connection that is lost only loses packets.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_NET_H
#define HW_RDMA_ROCE_NET_H

#include "hw/rdma/prefix.h"
#include "../link.h"
#include "carrier/carrier.h"

typedef struct RoceNet RoceNet;
typedef struct RocePeer RocePeer;

/* A path with traffic is looked at this often. */
#define ROCE_TICK_MS        100
#define ROCE_RECENT_TICKS   2

typedef struct RocePath {
    RoceTxQueue queue;
    RocePeer *peer;
    RoceCarrier *carrier;
    RoceConn *conn;         /* NULL while there is none */
    bool up;                /* both ends have greeted, and records can pass */
    QEMUTimer *timer;       /* runs while opening, or while there is traffic */

    /* The last connection: its far end, why it ended, and the backoff */
    IpPort far;
    char *failure;
    int64_t backoff_ends_ms;
    int64_t backoff_ms;
    int64_t came_up_ms;

    /* Detecting a connection that has gone silent */
    bool owes_receipt;
    bool awaits_receipt;
    unsigned silent_ticks;

    /* The path's work in turns */
    QTAILQ_ENTRY(RocePath) busy;
    bool unread;            /* more may have come than has been delivered */
    bool polled;            /* read in each turn, and not by the main loop */
    unsigned active_ticks;      /* left until the path counts as idle */
    unsigned one_sided_ticks;   /* the same, for incoming WRITEs and READs */
    unsigned turns_to_flush;    /* left for ACKs to wait for other records */
    bool unflushed;
} RocePath;

struct RocePeer {
    RoceNet *net;
    RdmaGid own_gid;
    RdmaGid gid;
    MACAddr mac;            /* our token goes to this MAC and to no other */
    int64_t used_ms;        /* when our guest last sent to it, or 0 */
    RocePath paths[ROCE_CARRIERS];

    RoceSecret token;
    RoceSecret dialers_proof;   /* of that token */
    RoceSecret session;         /* the dialer's, once there is a connection */

    /* The peer's last advertisement, which is frozen during a connection */
    RoceAdvert advert;
    bool heard;             /* `advert` is valid */
    uint8_t routers;        /* how many routers `advert` has crossed */
    bool confirmed;         /* `advert` echoed our token, so came from `mac` */

    RdmaQuota connections;
    int64_t next_search_ms;
    int64_t search_interval_ms;
    RoceSecret echo;        /* for our next advertisement */
    bool non_ip;            /* that advertisement has ROCE_NON_IP_TYPE */
    unsigned requests;
    QTAILQ_ENTRY(RocePeer) due;
    QTAILQ_ENTRY(RocePeer) next;
};

/* A connection that has been accepted, and has yet to greet us */
typedef struct RoceCaller {
    RoceConn *conn;
    int64_t expires_ms;
} RoceCaller;

struct RoceNet {
    RoceLink link;
    RoceLinks *links;
    RoceCarrier carriers[ROCE_CARRIERS];
    GArray *allowed;        /* of IpPrefix */
    GArray *tls_exempt;     /* of IpPrefix; NULL without tls-creds */
    RocePortUser port_user;

    QTAILQ_HEAD(, RocePeer) peers;  /* the most recently used first */
    unsigned num_peers;
    QTAILQ_HEAD(, RocePeer) due;    /* peers that are owed an advertisement */
    QTAILQ_HEAD(, RocePath) busy;   /* paths at which the next turn looks */
    unsigned num_polled;
    /* Unused peers must not take the quota of peers that our guest uses. */
    RdmaQuota connections_for_guest;
    RdmaQuota connections_for_others;

    GArray *callers;      /* of RoceCaller, the oldest first */
    QEMUTimer *caller_timer;

    RoceTxQueue nowhere;    /* see tls-policy.c */
    /* The addresses that the operator has been warned of */
    GHashTable *warned_peers;
    GHashTable *warned_hosts;
};

/* The far end runs on whether or not our VM does, so this is real time. */
static inline int64_t roce_net_now_ms(void)
{
    return qemu_clock_get_ms(QEMU_CLOCK_REALTIME);
}

static inline RdmaLinkKind roce_carrier_link_kind(RoceCarrierKind kind)
{
    return kind == ROCE_CARRIER_RDMA ? RDMA_LINK_RDMA : RDMA_LINK_TCP;
}

static inline const char *roce_carrier_name(RoceCarrierKind kind)
{
    return RdmaLinkKind_str(roce_carrier_link_kind(kind));
}

#define ROCE_FOREACH_PATH(path, peer) \
    for (RocePath *path = (peer)->paths; \
         path < (peer)->paths + ROCE_CARRIERS; path++)

/* A connection that is still being opened counts too. */
static inline bool roce_peer_has_connection(RocePeer *peer)
{
    return peer->paths[ROCE_CARRIER_RDMA].conn ||
           peer->paths[ROCE_CARRIER_TCP].conn;
}

/* Returns NULL if no path is up. */
static inline RocePath *roce_peer_best_path(RocePeer *peer)
{
    ROCE_FOREACH_PATH(path, peer) {
        if (path->up) {
            return path;
        }
    }
    return NULL;
}

static inline bool roce_peer_has_mac(const RocePeer *peer, MACAddr mac)
{
    return !memcmp(&peer->mac, &mac, sizeof(mac));
}

/* With tls-creds, only exempt peers are reached in the clear. */
static inline bool roce_net_requires_tls(const RoceNet *net,
                                         const RdmaGid *peer)
{
    return net->tls_exempt && !ip_prefixes_cover(net->tls_exempt, peer);
}

static inline bool roce_peer_requires_tls(const RocePeer *peer)
{
    return roce_net_requires_tls(peer->net, &peer->gid);
}

/* TLS and an adapter have checks of their own, but TCP's checksum is weak. */
static inline bool roce_path_has_crc(const RocePath *path)
{
    return path->carrier->kind == ROCE_CARRIER_TCP &&
           !path->carrier->tls.server;
}

static inline bool roce_peer_we_dial(const RocePeer *peer)
{
    return memcmp(&peer->own_gid, &peer->gid, sizeof(RdmaGid)) < 0;
}

/* options.c */
extern const RoceLinkOption roce_net_options[];
bool roce_net_check_options(Object *device, bool has_adapter, Error **errp);
bool roce_net_is_wanted(Object *device);
bool roce_net_read_options(RoceNet *net, Error **errp);

/* tls-policy.c */
void roce_tls_policy_init(RoceNet *net);
void roce_tls_policy_finalize(RoceNet *net);
/* Returns why the path would not keep its packets safe, or NULL. */
const char *roce_path_hazard(const RocePath *path);
void roce_tls_policy_warn(RoceNet *net, const RdmaGid *peer,
                          const char *format, ...) G_GNUC_PRINTF(3, 4);
void roce_tls_policy_connection_ends(RoceConn *conn);
void roce_tls_policy_path_is_up(RocePath *path);
/* Returns whether the packet, which has come by Ethernet, has been dropped. */
bool roce_tls_policy_drops(RoceNet *net, const RoceBurst *packet);

/* greeting.c */
RoceBanner roce_banner(void);
bool roce_banner_is_ours(const RoceBanner *banner);
bool roce_secrets_match(const RoceSecret *a, const RoceSecret *b);
RoceSecret roce_proof(const RoceSecret *token, const char *role);
RoceGreeting roce_greeting(const RocePeer *peer, const RoceSecret *token,
                           const char *role);
void roce_peer_start_afresh(RocePeer *peer);
void roce_peer_advertise(RocePeer *peer, RoceSecret echo);

/* records.c */
void roce_path_mark_busy(RocePath *path);
void roce_path_send(RoceTxQueue *queue, const RoceBurst *burst, uint32_t mtu);
void roce_path_signal(RocePath *path, RoceSignal signal);
void roce_peer_probe(RocePeer *peer);
bool roce_path_receive(RocePath *path);

/* path.c */
void roce_path_init(RocePath *path, RocePeer *peer, RoceCarrier *carrier);
void roce_path_finalize(RocePath *path);
void roce_path_attach(RocePath *path, RoceConn *conn);
void roce_path_close(RocePath *path, const char *why);
bool roce_path_is_backing_off(const RocePath *path, const RdmaGid *ip);
void roce_path_set_polled(RocePath *path, bool polled);

/* turn.c */
bool roce_paths_receive(RoceNet *net);
void roce_paths_flush(RoceNet *net);

/* peers.c */
RocePeer *roce_peer_find(RoceNet *net, const RdmaGid *own_gid,
                         const RdmaGid *gid);
RocePeer *roce_peer_for_guest(RoceNet *net, const RoceEnds *ends);
RocePeer *roce_peer_for_advert(RoceNet *net, const RoceEnds *ends);
bool roce_peer_may_connect(RocePeer *peer);
void roce_peer_free(RocePeer *peer);

/* discovery.c */
/* Returns why the path cannot be dialed now, or NULL. The caller frees it. */
char *roce_path_obstacle(const RocePath *path);
void roce_discover(RocePeer *peer);
/* Whether the packet is discovery's to take, though it may be malformed */
bool roce_discovery_claims(const RoceBurst *packet, const RoceFrameInfo *frame);
void roce_discovery_receive(RoceNet *net, const RoceBurst *packet,
                            const RoceFrameInfo *frame);
void roce_discovery_send_adverts(RoceNet *net);

/* callers.c */
void roce_callers_init(RoceNet *net);
void roce_callers_finalize(RoceNet *net);
void roce_caller_arrived(RoceConn *conn);

#endif
