/*
 * Finding a peer's host by advertisements, and dialing it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net/eth.h"
#include "qemu/iov.h"
#include "net.h"

/* A peer that is not our device never answers, so it is asked less and less. */
#define LONGEST_SEARCH_INTERVAL_MS  16000
#define REDIAL_INTERVAL_MS          1000

#define ADVERT_UDP_PORT     0xc000

static IpPort roce_path_advertised_address(const RocePath *path)
{
    const RoceAdvert *advert = &path->peer->advert;
    RoceCarrierKind kind = path->carrier->kind;
    IpPort address;

    memcpy(&address.ip, advert->carriers[kind].ip, sizeof(address.ip));
    address.port = le16_to_cpu(advert->carriers[kind].port);
    return address;
}

static char *roce_address_obstacle(const RocePath *path)
{
    IpPort far = roce_path_advertised_address(path);
    RdmaText text = ip_port_text(&far);

    if (!far.port) {
        return g_strdup("the peer does not offer it");
    }
    if (!ip_is_of_one_host(&far.ip) ||
        !ip_prefixes_cover(path->peer->net->allowed, &far.ip)) {
        return g_strdup_printf("%s is outside host-link-allow", text.text);
    }
    if (!gids_share_ip_version(&far.ip, &path->carrier->address.ip)) {
        return g_strdup_printf("%s is of another IP version", text.text);
    }
    return NULL;
}

char *roce_path_obstacle(const RocePath *path)
{
    const RoceAdvert *advert = &path->peer->advert;
    bool we_have_tls = path->carrier->tls.server;
    bool peer_has_tls = advert->flags & ROCE_ADVERT_TLS;

    if (!path->carrier->listening) {
        return g_strdup("the adapter has gone");
    }
    if (!path->peer->heard) {
        return g_strdup("the peer has not advertised our version of the link");
    }
    if (path->carrier->kind == ROCE_CARRIER_TCP &&
        roce_path_advertised_address(path).port &&
        we_have_tls != peer_has_tls) {
        return g_strdup_printf("only %s has tls-creds",
                               we_have_tls ? "this device" : "the peer");
    }
    if (roce_path_hazard(path)) {
        return g_strdup(roce_path_hazard(path));
    }
    return roce_address_obstacle(path);
}

/* Whether the path has no connection, and nothing known stands in its way */
static bool roce_path_is_wanted(const RocePath *path)
{
    g_autofree char *obstacle = NULL;

    if (!path->carrier->ops || path->conn) {
        return false;
    }
    obstacle = roce_path_obstacle(path);
    return !obstacle;
}

/* Every carrier is dialed, so that a second is ready when the first fails. */
static void roce_peer_dial(RocePeer *peer)
{
    if (!roce_peer_we_dial(peer) || !peer->confirmed) {
        return;
    }
    ROCE_FOREACH_PATH(path, peer) {
        IpPort far = roce_path_advertised_address(path);
        RoceCarrier *carrier = path->carrier;
        RoceGreeting greeting;

        if (!roce_path_is_wanted(path) ||
            roce_path_is_backing_off(path, &far.ip) ||
            !roce_peer_may_connect(peer)) {
            continue;
        }
        trace_roce_host_dial(roce_carrier_name(carrier->kind),
                             ip_port_text(&far).text);
        greeting = roce_greeting(peer, &peer->advert.token,
                                 ROCE_PROOF_OF_DIALER);
        roce_path_attach(path, carrier->ops->dial(carrier, &far, &greeting));
    }
}

/*
 * A connected dialer may have no traffic, so the acceptor prompts it to dial.
 */
static void roce_discovery_for_other_paths(RocePeer *peer)
{
    if (roce_peer_we_dial(peer)) {
        roce_peer_dial(peer);
        return;
    }
    ROCE_FOREACH_PATH(path, peer) {
        if (roce_path_is_wanted(path)) {
            roce_peer_advertise(peer, (RoceSecret) {});
        }
    }
}

/* Where TLS is required, nothing passes until the search has succeeded. */
static int roce_longest_search_interval_ms(const RocePeer *peer)
{
    if (roce_peer_requires_tls(peer)) {
        return REDIAL_INTERVAL_MS / 2;
    }
    return peer->heard ? REDIAL_INTERVAL_MS : LONGEST_SEARCH_INTERVAL_MS;
}

/* The guest is sending to the peer, so look now and then for a better path. */
void roce_discover(RocePeer *peer)
{
    /* This runs for each burst, so reuse the time that used_ms has just got. */
    int64_t now_ms = peer->used_ms;

    if (now_ms < peer->next_search_ms) {
        return;
    }
    if (roce_peer_has_connection(peer)) {
        peer->next_search_ms = now_ms + REDIAL_INTERVAL_MS;
        roce_discovery_for_other_paths(peer);
        return;
    }
    peer->next_search_ms = now_ms + peer->search_interval_ms;
    peer->search_interval_ms = MIN(peer->search_interval_ms * 2,
                                   roce_longest_search_interval_ms(peer));
    if (!QTAILQ_IN_USE(peer, due)) {
        /*
         * Only an IP frame crosses a router, and only a non-IP frame gets past
         * an adapter of the host. So requests take the two forms in turn.
         */
        if (!peer->confirmed) {
            peer->non_ip = peer->requests++ % 2;
        }
        roce_peer_advertise(peer, (RoceSecret) {});
    }
}

static bool roce_is_advert(const RoceBurst *packet)
{
    return packet->kind == ROCE_DATAGRAM && !packet->dest_qpn &&
           packet->qkey == ROCE_ADVERT_QKEY;
}

bool roce_discovery_claims(const RoceBurst *packet, const RoceFrameInfo *frame)
{
    return frame->type == ROCE_NON_IP_TYPE || roce_is_advert(packet);
}

static void roce_peer_take_advert(RocePeer *peer, const RoceAdvert *advert)
{
    bool has_our_token = roce_secrets_match(&advert->echo, &peer->token);
    bool is_reply = !roce_secrets_match(&advert->echo, &(RoceSecret) {});

    trace_roce_host_advertised(gid_text(&peer->gid).text, has_our_token);
    /* On a connection, an advert is a prompt, a forgery or a peer's restart. */
    if (roce_peer_has_connection(peer)) {
        roce_peer_probe(peer);
        roce_peer_dial(peer);
        return;
    }
    peer->advert = *advert;
    peer->heard = true;
    peer->confirmed = has_our_token;
    roce_peer_dial(peer);
    /*
     * Every request is answered. If the acceptor has asked, it also answers the
     * dialer's reply, since the dialer needs its own token echoed.
     */
    if (!is_reply || (has_our_token && !roce_peer_we_dial(peer))) {
        roce_peer_advertise(peer, advert->token);
    }
}

void roce_discovery_receive(RoceNet *net, const RoceBurst *packet,
                            const RoceFrameInfo *frame)
{
    RdmaDevice *dev = net->links->dev;
    RoceEnds ends = { &packet->route.dgid, &packet->route.sgid, frame->smac };
    RoceAdvert advert;
    RocePeer *peer;

    if (!roce_is_advert(packet) || packet->length < sizeof(advert) ||
        is_multicast_ether_addr(frame->smac.a) || gid_is_multicast(ends.dgid) ||
        !rdma_gid_is_bound(dev, ends.sgid) ||
        rdma_gid_is_bound(dev, ends.dgid)) {
        roce_drop(dev, RDMA_COUNT_DROP_MALFORMED, packet);
        return;
    }
    iov_to_buf(packet->iov, packet->iov_count, 0, &advert, sizeof(advert));
    /* A device with another version of the protocol is met on Ethernet. */
    if (!roce_banner_is_ours(&advert.banner)) {
        return;
    }
    peer = roce_peer_for_advert(net, &ends);
    if (peer) {
        peer->non_ip = frame->type == ROCE_NON_IP_TYPE;
        if (!roce_peer_has_connection(peer)) {
            peer->routers = RDMA_DEFAULT_HOP_LIMIT -
                            MIN(packet->route.hop_limit,
                                RDMA_DEFAULT_HOP_LIMIT);
        }
        roce_peer_take_advert(peer, &advert);
    }
}

static RoceAdvert roce_advert_for(const RocePeer *peer)
{
    const RoceCarrier *carriers = peer->net->carriers;
    RoceAdvert advert = {
        .banner = roce_banner(),
        .flags = carriers[ROCE_CARRIER_TCP].tls.server ? ROCE_ADVERT_TLS : 0,
        .token = peer->token,
        .echo = peer->echo,
    };

    for (RoceCarrierKind kind = 0; kind < ROCE_CARRIERS; kind++) {
        const IpPort *address = &carriers[kind].address;

        if (!carriers[kind].tls.server && roce_peer_requires_tls(peer)) {
            continue;
        }
        memcpy(advert.carriers[kind].ip, &address->ip, sizeof(address->ip));
        advert.carriers[kind].port = cpu_to_le16(address->port);
    }
    return advert;
}

/* An advertisement is not the guest's traffic, so it bypasses the transport. */
static void roce_advert_send(const RocePeer *peer)
{
    RocePort *port = &peer->net->links->port;
    RoceFrame frame;
    RoceAdvert advert = roce_advert_for(peer);
    struct iovec payload = { &advert, sizeof(advert) };
    RoceBurst packet = {
        .route = {
            .sgid = peer->own_gid,
            .dgid = peer->gid,
            .udp_port = ADVERT_UDP_PORT,
            .hop_limit = RDMA_DEFAULT_HOP_LIMIT,
        },
        .dmac = peer->mac,
        .kind = ROCE_DATAGRAM,
        .flags = ROCE_ONLY,
        .pkey = RDMA_DEFAULT_PKEY,
        .qkey = ROCE_ADVERT_QKEY,
        .packets = 1,
        .iov = &payload,
        .iov_count = 1,
        .length = sizeof(advert),
    };

    trace_roce_host_advertise(gid_text(&peer->gid).text);
    if (!roce_port_build_frame(port, &packet, &frame)) {
        return;
    }
    if (peer->non_ip) {
        stw_be_p(frame.bytes + 2 * ETH_ALEN, ROCE_NON_IP_TYPE);
    }
    roce_port_send(port, &frame);
}

void roce_discovery_send_adverts(RoceNet *net)
{
    RocePeer *peer;

    while ((peer = QTAILQ_FIRST(&net->due))) {
        QTAILQ_REMOVE(&net->due, peer, due);
        if (roce_port_is_up(&net->links->port)) {
            roce_advert_send(peer);
        }
    }
}
