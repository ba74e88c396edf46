/*
 * A connection through the host: its states, and its messages to the guest
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cm.h"

#define MAX_CONNECTIONS 4096

/* The low half of a GUID is the connection's ID. */
#define GUID_PREFIX     0x0270766300000000ULL

struct rdma_cm_id *cm_host_id_new(HcaCm *cm, void *context)
{
    cm->events = cm->events ?: cma_channel_new(cm_events_ready, cm);
    return cm->events ? cma_id_new(cm->events, context) : NULL;
}

/* The host chooses an adapter by address, and two can share an address. */
bool cm_host_id_is_on_our_port(HcaCm *cm, struct rdma_cm_id *id)
{
    const HcaConfig *config = cm->hca->config;

    return id->verbs && id->port_num == config->ibport &&
           !strcmp(ibv_get_device_name(id->verbs->device), config->ibdev);
}

static void cm_connection_set_timer(CmConnection *conn)
{
    timer_mod(conn->timer, qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) + CM_TICK_MS);
}

static void cm_connection_timer(void *opaque)
{
    CmConnection *conn = opaque;

    conn->ticks++;
    cm_connection_set_timer(conn);
    cm_connection_tick(conn);
}

static void cm_host_id_destroy(void *id)
{
    rdma_destroy_id(id);
}

/* The host sends the peer whatever REJ or DREQ is still due. */
static void cm_connection_leave_host(CmConnection *conn)
{
    if (conn->lookup) {
        cma_lookup_abandon(&conn->lookup);
        conn->cm_id->context = conn->cm;
        cma_thread_run(cm_host_id_destroy, g_steal_pointer(&conn->cm_id));
    } else if (conn->cm_id) {
        g_clear_pointer(&conn->cm_id, rdma_destroy_id);
        hca_count_call(conn->cm->hca);
    }
    conn->has_path = false;
}

void cm_connection_free(CmConnection *conn)
{
    cm_connection_leave_host(conn);
    QTAILQ_REMOVE(&conn->cm->connections, conn, next);
    conn->cm->num_connections--;
    timer_free(conn->timer);
    g_free(conn);
}

static bool cm_make_room(HcaCm *cm)
{
    CmConnection *conn;

    if (cm->num_connections < MAX_CONNECTIONS) {
        return true;
    }
    QTAILQ_FOREACH(conn, &cm->connections, next) {
        if (conn->state == CM_ENDED) {
            cm_connection_free(conn);
            return true;
        }
    }
    return false;
}

CmConnection *cm_connection_new(HcaCm *cm, const RdmaGid *own_gid,
                                const RdmaGid *peer_gid)
{
    CmConnection *conn;

    if (!cm_make_room(cm)) {
        cm_report_refusal(cm, peer_gid, "there are 4096 connections already");
        return NULL;
    }
    cm->last_id = cm->last_id % UINT32_MAX + 1;
    conn = g_new(CmConnection, 1);
    *conn = (CmConnection) {
        .cm = cm,
        .own_gid = *own_gid,
        .peer_gid = *peer_gid,
        .our_id = cm->last_id,
        .transaction = cm->last_id,
        .timer = timer_new_ms(QEMU_CLOCK_VIRTUAL, cm_connection_timer, conn),
    };
    QTAILQ_INSERT_TAIL(&cm->connections, conn, next);
    cm->num_connections++;
    return conn;
}

void cm_connection_enter(CmConnection *conn, CmState state)
{
    /* The host has timers of its own for what it waits for. */
    bool waits_for_host = state == CM_CALLING || state == CM_ACCEPTED ||
                          state == CM_ESTABLISHED ||
                          state == CM_GUEST_SENT_DREQ;

    conn->state = state;
    conn->ticks = 0;
    conn->has_told = false;
    if (state == CM_ENDED) {
        cm_connection_leave_host(conn);
    }
    if (waits_for_host) {
        timer_del(conn->timer);
    } else {
        cm_connection_set_timer(conn);
    }
}

void cm_tell_guest_again(CmConnection *conn)
{
    if (conn->has_told) {
        roce_mad_deliver(conn->cm->hca->builtin, &conn->told);
    }
}

void cm_tell_guest(CmConnection *conn, CmMessage *message)
{
    trace_verbs_cm_to_guest(conn->our_id, message->kind);
    message->transaction = conn->transaction;
    message->local_id = conn->our_id;
    message->remote_id = conn->guest_id;
    /*
     * The guest takes a second use of a GUID and a QPN for a stale connection.
     * The host has already checked for stale connections, so each connection
     * has a GUID of its own.
     */
    message->guid = GUID_PREFIX | conn->our_id;
    conn->told = (RoceMad) { conn->own_gid, conn->peer_gid };
    cm_message_write(message, conn->told.bytes);
    conn->has_told = true;
    cm_tell_guest_again(conn);
}

void cm_reject_guest(CmConnection *conn, uint16_t reason,
                     const struct rdma_conn_param *from_peer)
{
    bool is_calling = conn->state == CM_PROBING || conn->state == CM_CALLING;
    CmMessage rej = {
        .kind = CM_REJ,
        .rejects = is_calling ? CM_REJECTS_REQ : CM_REJECTS_OTHER,
        /* Without the guest's ID, only a timeout is matched, by our GUID. */
        .reason = conn->guest_id ? reason : CM_REASON_TIMEOUT,
    };

    if (from_peer && from_peer->private_data) {
        memcpy(rej.private_data, from_peer->private_data,
               MIN(from_peer->private_data_len, cm_private_bytes(CM_REJ)));
    }
    cm_connection_enter(conn, CM_ENDED);
    cm_tell_guest(conn, &rej);
}

void cm_refuse_guest(CmConnection *conn, uint16_t reason, const char *why)
{
    cm_report_refusal(conn->cm, &conn->peer_gid, why);
    cm_reject_guest(conn, reason, NULL);
}

/* The result points into the message, which is a REQ or a REP. */
struct rdma_conn_param cm_parameters_of(const CmMessage *message)
{
    return (struct rdma_conn_param) {
        .private_data = message->private_data,
        .private_data_len = cm_private_bytes(message->kind),
        .responder_resources = message->responder_resources,
        .initiator_depth = message->initiator_depth,
        .flow_control = message->flow_control,
        .retry_count = message->retry_count,
        .rnr_retry_count = message->rnr_retry_count,
        .srq = message->has_srq,
        .qp_num = message->qpn,
    };
}
