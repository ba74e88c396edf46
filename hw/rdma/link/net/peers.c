/*
 * The table of peers, and which peer is evicted when the table is full
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net.h"

#define MAX_PEERS   256
#define IN_USE_MS   10000

/* Of the peers, this many can be ones to which our guest has never sent. */
#define MAX_UNUSED 32

/* Quotas for each 10 s. The guest can reach every peer on each carrier. */
#define CONNECTIONS_FOR_GUEST   (MAX_PEERS * ROCE_CARRIERS)
#define CONNECTIONS_FOR_OTHERS  64
#define CONNECTIONS_FOR_ONE     64

RocePeer *roce_peer_find(RoceNet *net, const RdmaGid *own_gid,
                         const RdmaGid *gid)
{
    RocePeer *peer;

    QTAILQ_FOREACH(peer, &net->peers, next) {
        if (IN6_ARE_ADDR_EQUAL(&peer->gid, gid) &&
            IN6_ARE_ADDR_EQUAL(&peer->own_gid, own_gid)) {
            return peer;
        }
    }
    return NULL;
}

/* Whether our own guest has sent to the peer lately */
static bool roce_peer_is_in_use(const RocePeer *peer)
{
    return peer->used_ms && roce_net_now_ms() - peer->used_ms < IN_USE_MS;
}

/* Returns whether the quotas allow one more connection, in or out. */
bool roce_peer_may_connect(RocePeer *peer)
{
    RoceNet *net = peer->net;

    if (!rdma_quota_take(&peer->connections, CONNECTIONS_FOR_ONE)) {
        return false;
    }
    if (roce_peer_is_in_use(peer)) {
        return rdma_quota_take(&net->connections_for_guest,
                               CONNECTIONS_FOR_GUEST);
    }
    return rdma_quota_take(&net->connections_for_others,
                           CONNECTIONS_FOR_OTHERS);
}

void roce_peer_free(RocePeer *peer)
{
    RoceNet *net = peer->net;

    ROCE_FOREACH_PATH(path, peer) {
        roce_path_finalize(path);
    }
    if (QTAILQ_IN_USE(peer, due)) {
        QTAILQ_REMOVE(&net->due, peer, due);
    }
    QTAILQ_REMOVE(&net->peers, peer, next);
    net->num_peers--;
    g_free(peer);
}

/*
 * Returns the least recently used of the peers that can be evicted, or NULL.
 * Anybody can send advertisements, so only our guest can displace a connection.
 */
static RocePeer *roce_peer_to_evict(RoceNet *net, bool for_guest)
{
    RocePeer *peer, *connected = NULL;

    QTAILQ_FOREACH_REVERSE(peer, &net->peers, next) {
        if (roce_peer_is_in_use(peer)) {
            continue;
        }
        if (!roce_peer_has_connection(peer)) {
            return peer;
        }
        connected = connected ?: peer;
    }
    return for_guest ? connected : NULL;
}

static RocePeer *roce_peer_new(RoceNet *net, const RoceEnds *ends,
                               bool for_guest)
{
    RocePeer *peer;

    if (net->num_peers == MAX_PEERS) {
        peer = roce_peer_to_evict(net, for_guest);
        if (!peer) {
            return NULL;
        }
        roce_peer_free(peer);
    }
    peer = g_new(RocePeer, 1);
    *peer = (RocePeer) {
        .net = net,
        .own_gid = *ends->sgid,
        .gid = *ends->dgid,
        .mac = ends->dmac,
    };
    for (RoceCarrierKind kind = 0; kind < ROCE_CARRIERS; kind++) {
        roce_path_init(&peer->paths[kind], peer, &net->carriers[kind]);
    }
    roce_peer_start_afresh(peer);
    QTAILQ_INSERT_HEAD(&net->peers, peer, next);
    net->num_peers++;
    return peer;
}

/* Returns NULL if the guest's traffic to those ends must go by Ethernet. */
RocePeer *roce_peer_for_guest(RoceNet *net, const RoceEnds *ends)
{
    RocePeer *peer = roce_peer_find(net, ends->sgid, ends->dgid);

    /*
     * Anybody can claim a GID in an advertisement. Traffic goes only to a peer
     * that had our token from the MAC which the guest itself has named.
     */
    if (peer && !roce_peer_has_mac(peer, ends->dmac)) {
        if (roce_peer_is_in_use(peer)) {
            return NULL;
        }
        g_clear_pointer(&peer, roce_peer_free);
    }
    if (!peer && rdma_gid_is_bound(net->links->dev, ends->sgid)) {
        peer = roce_peer_new(net, ends, true);
    }
    if (peer) {
        peer->used_ms = roce_net_now_ms();
        QTAILQ_REMOVE(&net->peers, peer, next);
        QTAILQ_INSERT_HEAD(&net->peers, peer, next);
    }
    return peer;
}

/* Returns false if all places for unused peers have connections. */
static bool roce_peers_make_room_for_unused(RoceNet *net)
{
    RocePeer *peer, *oldest_unconnected = NULL;
    unsigned unused = 0;

    QTAILQ_FOREACH(peer, &net->peers, next) {
        if (!peer->used_ms) {
            unused++;
            if (!roce_peer_has_connection(peer)) {
                oldest_unconnected = peer;
            }
        }
    }
    if (unused < MAX_UNUSED) {
        return true;
    }
    if (!oldest_unconnected) {
        return false;
    }
    roce_peer_free(oldest_unconnected);
    return true;
}

RocePeer *roce_peer_for_advert(RoceNet *net, const RoceEnds *ends)
{
    RocePeer *peer = roce_peer_find(net, ends->sgid, ends->dgid);

    /*
     * Our answer echoes the sender's token. The answer may go to a MAC that our
     * guest has named, but not to a MAC that has merely claimed the GID first.
     */
    if (peer && !peer->used_ms && !roce_peer_has_mac(peer, ends->dmac)) {
        if (roce_peer_has_connection(peer)) {
            return NULL;
        }
        g_clear_pointer(&peer, roce_peer_free);
    }
    if (!peer && roce_peers_make_room_for_unused(net)) {
        peer = roce_peer_new(net, ends, false);
    }
    return peer;
}
