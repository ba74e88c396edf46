/*
 * Connections that others make, until they have proved who they are
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/prefix.h"
#include "net.h"

#define MAX_STRANGERS   64
#define PATIENCE_MS     2000

static void roce_stranger_refuse(RoceConn *conn, const char *why)
{
    RoceHost *host = conn->carrier->owner;

    trace_roce_host_refuse(roce_carrier_name(conn->carrier->kind),
                           rdma_socket_address_text(&conn->far).text, why);
    host->links->dev->counters[RDMA_COUNT_REFUSED_CONNECTIONS]++;
    roce_secrecy_connection_ends(conn);
    conn->carrier->ops->close(conn);
}

static RoceStranger *roce_stranger_at(RoceHost *host, unsigned index)
{
    return &g_array_index(host->strangers, RoceStranger, index);
}

static void roce_stranger_dismiss(RoceHost *host, unsigned index,
                                  const char *why)
{
    roce_stranger_refuse(roce_stranger_at(host, index)->conn, why);
    g_array_remove_index(host->strangers, index);
}

static void roce_strangers_expire(void *opaque)
{
    RoceHost *host = opaque;

    while (host->strangers->len) {
        int64_t expires_ms = roce_stranger_at(host, 0)->expires_ms;

        if (expires_ms > roce_host_now_ms()) {
            timer_mod(host->stranger_timer, expires_ms);
            return;
        }
        roce_stranger_dismiss(host, 0, "it has not greeted in time");
    }
}

/* The host that has the most gives up its oldest, so a flood harms no other. */
static void roce_strangers_make_room(RoceHost *host)
{
    unsigned chosen = 0, most = 0;

    for (unsigned i = 0; i < host->strangers->len; i++) {
        const RdmaGid *ip = &roce_stranger_at(host, i)->conn->far.ip;
        unsigned count = 0;

        for (unsigned j = i; j < host->strangers->len; j++) {
            RoceConn *other = roce_stranger_at(host, j)->conn;

            count += IN6_ARE_ADDR_EQUAL(&other->far.ip, ip);
        }
        if (count > most) {
            most = count;
            chosen = i;
        }
    }
    roce_stranger_dismiss(host, chosen, "too many have yet to greet");
}

static RocePeer *roce_peer_by_proof(RoceHost *host, const RoceSecret *proof)
{
    RocePeer *peer;

    QTAILQ_FOREACH(peer, &host->peers, next) {
        if (!roce_peer_we_dial(peer) &&
            roce_secrets_match(&peer->dialers_proof, proof)) {
            return peer;
        }
    }
    return NULL;
}

/* Returns why the connection cannot be that peer's, or NULL. */
static const char *roce_stranger_objection(RoceConn *conn, RocePeer *peer)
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
     * the caller is right and our connection is dead, the probe will show that.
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
    if (roce_path_is_resting(path, &conn->far.ip)) {
        return "that path has just failed";
    }
    if (!roce_peer_may_connect(peer)) {
        return "there have been too many connections lately";
    }
    return NULL;
}

static void roce_stranger_judge(RoceHost *host, RoceConn *conn)
{
    RocePeer *peer = roce_peer_by_proof(host, &conn->greeting.proof);
    const char *objection = roce_stranger_objection(conn, peer);
    RoceGreeting answer;

    if (objection) {
        roce_stranger_refuse(conn, objection);
        return;
    }
    peer->session = conn->greeting.session;
    answer = roce_greeting(peer, &peer->token, ROCE_PROOF_OF_ACCEPTOR);
    conn->carrier->ops->answer(conn, &answer);
    roce_path_attach(&peer->paths[conn->carrier->kind], conn);
}

static void roce_stranger_notify(RoceConn *conn)
{
    RoceHost *host = conn->carrier->owner;
    unsigned index = 0;

    while (roce_stranger_at(host, index)->conn != conn) {
        index++;
    }
    if (conn->failure) {
        roce_stranger_dismiss(host, index, conn->failure);
    } else if (conn->greeted) {
        g_array_remove_index(host->strangers, index);
        roce_stranger_judge(host, conn);
    }
}

void roce_stranger_arrived(RoceConn *conn)
{
    RoceHost *host = conn->carrier->owner;
    RoceStranger stranger = { conn, roce_host_now_ms() + PATIENCE_MS };

    if (!rdma_prefixes_cover(host->allowed, &conn->far.ip)) {
        roce_stranger_refuse(conn, "it is outside host-link-allow");
        return;
    }
    if (conn->greeted) {
        roce_stranger_judge(host, conn);
        return;
    }
    if (host->strangers->len == MAX_STRANGERS) {
        roce_strangers_make_room(host);
    }
    conn->notify = roce_stranger_notify;
    g_array_append_val(host->strangers, stranger);
    timer_mod_anticipate(host->stranger_timer, stranger.expires_ms);
}

void roce_strangers_init(RoceHost *host)
{
    host->strangers = g_array_new(false, false, sizeof(RoceStranger));
    host->stranger_timer = timer_new_ms(QEMU_CLOCK_REALTIME,
                                        roce_strangers_expire, host);
}

void roce_strangers_finalize(RoceHost *host)
{
    while (host->strangers->len) {
        roce_stranger_dismiss(host, 0, "the device is going");
    }
    timer_free(host->stranger_timer);
    g_array_unref(host->strangers);
}
