/*
 * Callers: incoming connections, until their greeting proves who they are
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net.h"

#define MAX_CALLERS     64
#define GREETING_MS     2000

static void roce_caller_refuse(RoceConn *conn, const char *why)
{
    RoceNet *net = conn->carrier->owner;

    trace_roce_host_refuse(roce_carrier_name(conn->carrier->kind),
                           ip_port_text(&conn->far).text, why);
    net->links->dev->counters[RDMA_COUNT_REFUSED_CONNECTIONS]++;
    roce_tls_policy_connection_ends(conn);
    conn->carrier->ops->close(conn);
}

static RoceCaller *roce_caller_at(RoceNet *net, unsigned index)
{
    return &g_array_index(net->callers, RoceCaller, index);
}

static void roce_caller_dismiss(RoceNet *net, unsigned index,
                                const char *why)
{
    roce_caller_refuse(roce_caller_at(net, index)->conn, why);
    g_array_remove_index(net->callers, index);
}

static void roce_callers_expire(void *opaque)
{
    RoceNet *net = opaque;

    while (net->callers->len) {
        int64_t expires_ms = roce_caller_at(net, 0)->expires_ms;

        if (expires_ms > roce_net_now_ms()) {
            timer_mod(net->caller_timer, expires_ms);
            return;
        }
        roce_caller_dismiss(net, 0, "it has not greeted in time");
    }
}

/* The host with most callers loses its oldest, so a flood harms no other. */
static void roce_callers_make_room(RoceNet *net)
{
    unsigned chosen = 0, most = 0;

    for (unsigned i = 0; i < net->callers->len; i++) {
        const RdmaGid *ip = &roce_caller_at(net, i)->conn->far.ip;
        unsigned count = 0;

        for (unsigned j = i; j < net->callers->len; j++) {
            RoceConn *other = roce_caller_at(net, j)->conn;

            count += IN6_ARE_ADDR_EQUAL(&other->far.ip, ip);
        }
        if (count > most) {
            most = count;
            chosen = i;
        }
    }
    roce_caller_dismiss(net, chosen, "too many have yet to greet");
}

static RocePeer *roce_peer_by_proof(RoceNet *net, const RoceSecret *proof)
{
    RocePeer *peer;

    QTAILQ_FOREACH(peer, &net->peers, next) {
        if (!roce_peer_we_dial(peer) &&
            roce_secrets_match(&peer->dialers_proof, proof)) {
            return peer;
        }
    }
    return NULL;
}

/* Returns why the connection cannot be that peer's, or NULL. */
static const char *roce_caller_objection(RoceConn *conn, RocePeer *peer)
{
    RocePath *path;
    bool same_dialer;

    if (!roce_banner_is_ours(&conn->greeting.banner)) {
        return "its greeting is not of our protocol and version";
    }
    if (!peer) {
        return "it lacks the token";
    }
    /*
     * A token that has been overheard must not win a place beside the peer. If
     * our connection to the peer is in fact dead, the probe will find out.
     */
    path = &peer->paths[conn->carrier->kind];
    same_dialer = roce_secrets_match(&conn->greeting.session, &peer->session);
    if (path->conn || (roce_peer_has_connection(peer) && !same_dialer)) {
        roce_peer_probe(peer);
        return "the peer is connected already";
    }
    if (roce_path_hazard(path)) {
        return roce_path_hazard(path);
    }
    if (roce_path_is_backing_off(path, &conn->far.ip)) {
        return "that path has just failed";
    }
    if (!roce_peer_may_connect(peer)) {
        return "there have been too many connections lately";
    }
    return NULL;
}

static void roce_caller_judge(RoceNet *net, RoceConn *conn)
{
    RocePeer *peer = roce_peer_by_proof(net, &conn->greeting.proof);
    const char *objection = roce_caller_objection(conn, peer);
    RoceGreeting answer;

    if (objection) {
        roce_caller_refuse(conn, objection);
        return;
    }
    peer->session = conn->greeting.session;
    answer = roce_greeting(peer, &peer->token, ROCE_PROOF_OF_ACCEPTOR);
    conn->carrier->ops->answer(conn, &answer);
    roce_path_attach(&peer->paths[conn->carrier->kind], conn);
}

static void roce_caller_notify(RoceConn *conn)
{
    RoceNet *net = conn->carrier->owner;
    unsigned index = 0;

    while (roce_caller_at(net, index)->conn != conn) {
        index++;
    }
    if (conn->failure) {
        roce_caller_dismiss(net, index, conn->failure);
    } else if (conn->greeted) {
        g_array_remove_index(net->callers, index);
        roce_caller_judge(net, conn);
    }
}

void roce_caller_arrived(RoceConn *conn)
{
    RoceNet *net = conn->carrier->owner;
    RoceCaller caller = { conn, roce_net_now_ms() + GREETING_MS };

    if (!ip_prefixes_cover(net->allowed, &conn->far.ip)) {
        roce_caller_refuse(conn, "it is outside host-link-allow");
        return;
    }
    if (conn->greeted) {
        roce_caller_judge(net, conn);
        return;
    }
    if (net->callers->len == MAX_CALLERS) {
        roce_callers_make_room(net);
    }
    conn->notify = roce_caller_notify;
    g_array_append_val(net->callers, caller);
    timer_mod_anticipate(net->caller_timer, caller.expires_ms);
}

void roce_callers_init(RoceNet *net)
{
    net->callers = g_array_new(false, false, sizeof(RoceCaller));
    net->caller_timer = timer_new_ms(QEMU_CLOCK_REALTIME,
                                     roce_callers_expire, net);
}

void roce_callers_finalize(RoceNet *net)
{
    while (net->callers->len) {
        roce_caller_dismiss(net, 0, "the device is going");
    }
    timer_free(net->caller_timer);
    g_array_unref(net->callers);
}
