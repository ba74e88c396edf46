/*
 * The life of a path: opening it, noticing that it is silent, and closing it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net.h"

#define OPENING_MS      2000

/* After this much silence a path is in doubt, and then it is given up. */
#define DOUBT_TICKS     3
#define MAX_SILENT_TICKS 10

/* After each failure in a row, the backoff doubles. */
typedef struct RoceBackoff {
    int64_t first_ms;
    int64_t longest_ms;
} RoceBackoff;

static const RoceBackoff after_opening = { 100, 4000 };
/* A silent path may still carry a greeting, and then stall traffic again. */
static const RoceBackoff after_silence = { 4000, 64000 };

/* A path that has been up for this long has its backoff reset. */
#define STEADY_MS       10000

void roce_path_set_polled(RocePath *path, bool polled)
{
    if (polled != path->polled) {
        path->polled = polled;
        path->peer->net->num_polled += polled ? 1 : -1;
        path->carrier->ops->watch(path->conn, !polled);
    }
}

static void roce_path_back_off(RocePath *path, RoceBackoff backoff)
{
    path->backoff_ms = CLAMP(path->backoff_ms * 2, backoff.first_ms,
                             backoff.longest_ms);
    path->backoff_ends_ms = roce_net_now_ms() + path->backoff_ms;
}

/* A peer that has moved to another host need not wait. */
bool roce_path_is_backing_off(const RocePath *path, const RdmaGid *ip)
{
    return roce_net_now_ms() < path->backoff_ends_ms &&
           IN6_ARE_ADDR_EQUAL(ip, &path->far.ip);
}

static void roce_path_leave_turns(RocePath *path)
{
    roce_path_set_polled(path, false);
    if (QTAILQ_IN_USE(path, busy)) {
        QTAILQ_REMOVE(&path->peer->net->busy, path, busy);
    }
    /* Senders that wait for a first connection keep their time limit. */
    if (path->up) {
        roce_tx_queue_set_full(&path->queue, false);
    }
}

void roce_path_close(RocePath *path, const char *why)
{
    RocePeer *peer = path->peer;
    bool was_up = path->up;

    if (!path->conn) {
        return;
    }
    trace_roce_host_path_down(roce_carrier_name(path->carrier->kind),
                              gid_text(&peer->gid).text, why);
    g_free(path->failure);
    path->failure = g_strdup(why);
    roce_path_leave_turns(path);
    timer_del(path->timer);
    roce_tls_policy_connection_ends(path->conn);
    path->carrier->ops->close(g_steal_pointer(&path->conn));
    path->up = false;

    if (!was_up) {
        roce_path_back_off(path, after_opening);
        return;
    }
    if (roce_net_now_ms() - path->came_up_ms >= STEADY_MS) {
        path->backoff_ms = 0;
    }
    /* The peer may have moved, and will then have new addresses. */
    if (!roce_peer_best_path(peer)) {
        ROCE_FOREACH_PATH(opening, peer) {
            roce_path_close(opening, "the peer may have moved");
        }
        roce_peer_start_afresh(peer);
    }
}

static void roce_path_tick(RocePath *path)
{
    if (path->awaits_receipt) {
        path->silent_ticks++;
    }
    /* The paths may share a cable, so have both ends time them all at once. */
    if (path->silent_ticks == DOUBT_TICKS) {
        roce_peer_probe(path->peer);
        roce_peer_advertise(path->peer, (RoceSecret) {});
    }
    if (path->silent_ticks == MAX_SILENT_TICKS) {
        roce_conn_fail(path->conn, "it has stopped carrying");
        roce_path_close(path, path->conn->failure);
        roce_path_back_off(path, after_silence);
        return;
    }
    if (path->owes_receipt) {
        roce_path_signal(path, ROCE_SIGNAL_RECEIPT);
    }
    if (path->one_sided_ticks) {
        path->one_sided_ticks--;
    }
    if (!path->awaits_receipt) {
        path->active_ticks--;
    }
    if (path->active_ticks) {
        timer_mod(path->timer, roce_net_now_ms() + ROCE_TICK_MS);
    }
}

static void roce_path_timer(void *opaque)
{
    RocePath *path = opaque;

    if (path->up) {
        roce_path_tick(path);
    } else {
        roce_path_close(path, "the far end has not answered in time");
    }
}

/* The acceptor has checked the dialer's greeting before it answered. */
static bool roce_path_answer_is_good(const RocePath *path)
{
    const RoceGreeting *greeting = &path->conn->greeting;
    RoceSecret proof = roce_proof(&path->peer->advert.token,
                                  ROCE_PROOF_OF_ACCEPTOR);

    return roce_banner_is_ours(&greeting->banner) &&
           roce_secrets_match(&greeting->proof, &proof);
}

static void roce_path_come_up(RocePath *path)
{
    trace_roce_host_path_up(roce_carrier_name(path->carrier->kind),
                            gid_text(&path->peer->gid).text,
                            ip_port_text(&path->far).text);
    timer_del(path->timer);
    g_clear_pointer(&path->failure, g_free);
    path->up = true;
    path->came_up_ms = roce_net_now_ms();
    path->owes_receipt = path->awaits_receipt = path->unflushed = false;
    path->silent_ticks = path->active_ticks = path->one_sided_ticks = 0;
    roce_tx_queue_set_full(&path->queue, false);
    roce_tls_policy_path_is_up(path);
}

static void roce_path_notify(RoceConn *conn)
{
    RocePath *path = conn->owner;

    /* No turn will come to read the connection. */
    if (!path->queue.links->dev->running) {
        roce_conn_fail(conn, "the device has stopped");
    }
    if (conn->open && !path->up && roce_peer_we_dial(path->peer) &&
        !roce_path_answer_is_good(path)) {
        roce_conn_fail(conn, "what has answered is not the peer's device");
    }
    if (conn->failure) {
        roce_path_close(path, conn->failure);
        return;
    }
    if (!conn->open) {
        return;
    }
    if (!path->up) {
        roce_path_come_up(path);
    }
    path->unread = true;
    roce_path_mark_busy(path);
}

/* Give the path a connection that has just been dialed or answered. */
void roce_path_attach(RocePath *path, RoceConn *conn)
{
    path->conn = conn;
    path->far = conn->far;
    conn->owner = path;
    conn->notify = roce_path_notify;
    timer_mod(path->timer, roce_net_now_ms() + OPENING_MS);
    roce_path_notify(conn);
}

void roce_path_init(RocePath *path, RocePeer *peer, RoceCarrier *carrier)
{
    *path = (RocePath) {
        .peer = peer,
        .carrier = carrier,
        .timer = timer_new_ms(QEMU_CLOCK_REALTIME, roce_path_timer, path),
    };
    roce_tx_queue_init(&path->queue, peer->net->links, roce_path_send);
    /* The carrier paces itself, and its RTT may be long. */
    path->queue.cwnd_factor = ROCE_MAX_CWND_FACTOR;
}

void roce_path_finalize(RocePath *path)
{
    roce_path_close(path, "the peer has been forgotten");
    roce_tx_queue_finalize(&path->queue);
    timer_free(path->timer);
    g_free(path->failure);
}
