/*
 * The host link: connections between the QEMUs of two hosts
 *
 * A device has peers only while its VM runs. The far ends thus learn at once of
 * a migration, and look for the guest by Ethernet.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net.h"

static RoceNet *roce_net_of(RoceLink *link)
{
    return container_of(link, RoceNet, link);
}

static bool roce_net_run(RoceLink *link)
{
    return roce_paths_receive(roce_net_of(link));
}

static void roce_net_flush(RoceLink *link)
{
    roce_paths_flush(roce_net_of(link));
    roce_discovery_send_adverts(roce_net_of(link));
}

static bool roce_net_take_frame(RocePortUser *user, const RoceBurst *packet,
                                const RoceFrameInfo *frame)
{
    RoceNet *net = container_of(user, RoceNet, port_user);

    if (roce_discovery_claims(packet, frame)) {
        roce_discovery_receive(net, packet, frame);
        return true;
    }
    return roce_tls_policy_drops(net, packet);
}

/* Peers advertise to a device that has no host link too, which is no error. */
static bool roce_net_ignore_adverts(RocePortUser *user, const RoceBurst *packet,
                                    const RoceFrameInfo *frame)
{
    return roce_discovery_claims(packet, frame);
}

static bool roce_net_needs_encryption(RoceLink *link, const RdmaGid *peer)
{
    RoceNet *net = roce_net_of(link);

    return peer ? roce_net_requires_tls(net, peer) : net->tls_exempt != NULL;
}

static void roce_net_forget_stale_peers(RoceLink *link)
{
    RoceNet *net = roce_net_of(link);
    RdmaDevice *dev = net->links->dev;
    RocePeer *peer, *next;

    QTAILQ_FOREACH_SAFE(peer, &net->peers, next, next) {
        if (!dev->vm_running || !rdma_gid_is_bound(dev, &peer->own_gid)) {
            roce_peer_free(peer);
        }
    }
}

static void roce_net_describe(RoceLink *link, RdmaLinkInfoList **list)
{
    RoceNet *net = roce_net_of(link);

    for (RoceCarrierKind kind = 0; kind < ROCE_CARRIERS; kind++) {
        RoceCarrier *carrier = &net->carriers[kind];

        if (carrier->ops) {
            rdma_link_describe(list, roce_carrier_link_kind(kind),
                               ip_port_text(&carrier->address).text,
                               carrier->listening);
        }
    }
}

static void roce_net_list_peers(RoceLink *link, GArray *peers)
{
    RocePeer *peer;

    QTAILQ_FOREACH(peer, &roce_net_of(link)->peers, next) {
        RoceEnds ends = { &peer->own_gid, &peer->gid, peer->mac };

        if (peer->used_ms || roce_peer_best_path(peer)) {
            g_array_append_val(peers, ends);
        }
    }
}

static char *roce_path_why_not(const RocePath *path)
{
    /* Losing its last path has made us forget the peer's advertisement. */
    bool was_lost = path->failure && !path->peer->heard &&
                    path->carrier->listening;
    char *obstacle = was_lost ? NULL : roce_path_obstacle(path);

    if (obstacle) {
        return obstacle;
    }
    if (path->failure) {
        /* The port from which a peer has dialed would only mislead. */
        IpPort far = { path->far.ip };

        return g_strdup_printf("%s: %s", ip_port_text(&far).text,
                               path->failure);
    }
    if (path->conn || roce_peer_we_dial(path->peer)) {
        return g_strdup("it has yet to be connected");
    }
    return g_strdup("the peer has not connected, and its info rdma or its log "
                    "says why");
}

/* The queue is full until TLS is up, and stalls if that takes long. */
static RoceTxQueue *roce_peer_await_tls(RocePeer *peer)
{
    RocePath *path = &peer->paths[ROCE_CARRIER_TCP];

    roce_tx_queue_set_full(&path->queue, true);
    if (path->queue.stalled) {
        g_autofree char *reason = roce_path_why_not(path);

        roce_tls_policy_warn(peer->net, &peer->gid,
                             "packets for %s are dropped until TLS is up (%s), "
                             "since it is outside tls-exempt",
                             gid_text(&peer->gid).text, reason);
    }
    return &path->queue;
}

static RoceTxQueue *roce_net_queue_to(RoceLink *link, const RoceEnds *ends)
{
    RoceNet *net = roce_net_of(link);
    RocePeer *peer = NULL;

    /* Only Ethernet reaches every member of a multicast group. */
    if (net->links->dev->running && !gid_is_multicast(ends->dgid) &&
        roce_port_is_up(&net->links->port)) {
        peer = roce_peer_for_guest(net, ends);
    }
    if (peer) {
        RocePath *path;

        roce_discover(peer);
        path = roce_peer_best_path(peer);
        if (path) {
            return &path->queue;
        }
    }
    if (!roce_net_requires_tls(net, ends->dgid)) {
        return NULL;
    }
    return peer ? roce_peer_await_tls(peer) : &net->nowhere;
}

static bool roce_net_explain(RoceLink *link, const RoceEnds *ends,
                             RdmaPathInfo *info)
{
    RoceNet *net = roce_net_of(link);
    RocePeer *peer = roce_peer_find(net, ends->sgid, ends->dgid);

    for (RoceCarrierKind kind = 0; kind < ROCE_CARRIERS; kind++) {
        RdmaLinkKind link_kind = roce_carrier_link_kind(kind);
        g_autofree char *reason = NULL;

        if (!net->carriers[kind].ops) {
            continue;
        }
        if (!peer) {
            reason = g_strdup("nothing has been sent to the peer lately, or "
                              "there are too many peers");
        } else if (!roce_peer_has_mac(peer, ends->dmac)) {
            reason = g_strdup("the peer is known under another MAC");
        } else if (!peer->paths[kind].up) {
            reason = roce_path_why_not(&peer->paths[kind]);
        } else {
            IpPort far = { peer->paths[kind].far.ip };

            info->kind = link_kind;
            info->via = g_strdup(ip_port_text(&far).text);
            return true;
        }
        roce_info_add_reason(info, link_kind, reason);
    }
    if (roce_net_requires_tls(net, ends->dgid)) {
        info->kind = RDMA_LINK_NOTHING;
        roce_info_add_reason(info, RDMA_LINK_ETHERNET,
                             "it has no TLS, and the peer is outside "
                             "tls-exempt");
        return true;
    }
    return false;
}

static void roce_net_close(RoceLink *link)
{
    RoceNet *net = roce_net_of(link);

    while (net->num_peers) {
        roce_peer_free(QTAILQ_FIRST(&net->peers));
    }
    roce_callers_finalize(net);
    roce_tls_policy_finalize(net);
    for (RoceCarrierKind kind = 0; kind < ROCE_CARRIERS; kind++) {
        RoceCarrier *carrier = &net->carriers[kind];

        if (carrier->listener) {
            carrier->ops->stop(carrier);
        }
        roce_tls_finalize(&carrier->tls);
    }
    g_clear_pointer(&net->allowed, g_array_unref);
    g_free(net);
}

static void roce_net_carrier_lost(RoceCarrier *carrier)
{
    RoceNet *net = carrier->owner;
    RocePeer *peer;

    QTAILQ_FOREACH(peer, &net->peers, next) {
        roce_path_close(&peer->paths[carrier->kind], "the adapter has gone");
    }
}

static bool roce_net_listen(RoceNet *net, Error **errp)
{
    ERRP_GUARD();

    for (RoceCarrierKind kind = 0; kind < ROCE_CARRIERS; kind++) {
        RoceCarrier *carrier = &net->carriers[kind];

        carrier->kind = kind;
        carrier->owner = net;
        carrier->arrived = roce_caller_arrived;
        carrier->lost = roce_net_carrier_lost;
        if (carrier->ops && !carrier->ops->listen(carrier, errp)) {
            error_prepend(errp, "host-link=%s:%s: ", roce_carrier_name(kind),
                          ip_port_text(&carrier->address).text);
            return false;
        }
    }
    return true;
}

static RoceLink *roce_net_open(RoceLinks *links, Error **errp)
{
    static RocePortUser without_link = {
        .receive = roce_net_ignore_adverts, .own_type = ROCE_NON_IP_TYPE,
    };
    RoceNet *net;

    if (!roce_net_is_wanted(OBJECT(links->dev->qdev))) {
        roce_port_add_user(&links->port, &without_link);
        return NULL;
    }
    net = g_new0(RoceNet, 1);
    net->links = links;
    QTAILQ_INIT(&net->peers);
    QTAILQ_INIT(&net->due);
    QTAILQ_INIT(&net->busy);
    roce_callers_init(net);
    roce_tls_policy_init(net);
    if (!roce_net_read_options(net, errp) || !roce_net_listen(net, errp)) {
        roce_net_close(&net->link);
        return NULL;
    }
    links->seeks_peers = true;
    net->port_user.receive = roce_net_take_frame;
    net->port_user.own_type = ROCE_NON_IP_TYPE;
    roce_port_add_user(&links->port, &net->port_user);
    return &net->link;
}

static const RoceLinkOps roce_net_ops = {
    .rank = ROCE_RANK_BETWEEN_HOSTS,
    .options = roce_net_options,
    .check_options = roce_net_check_options,
    .open = roce_net_open,
    .close = roce_net_close,
    .queue_to = roce_net_queue_to,
    .describe = roce_net_describe,
    .list_peers = roce_net_list_peers,
    .explain = roce_net_explain,
    .run = roce_net_run,
    .flush = roce_net_flush,
    .needs_encryption = roce_net_needs_encryption,
    .running_changed = roce_net_forget_stale_peers,
    .gids_changed = roce_net_forget_stale_peers,
};

static void roce_net_register(void)
{
    roce_link_register(&roce_net_ops);
}

type_init(roce_net_register)
