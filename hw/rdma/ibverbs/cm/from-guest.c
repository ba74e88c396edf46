/*
 * The guest's CM messages, and the timeouts of a connection
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cm.h"

#define TICKS_PER_SECOND (1000 / CM_TICK_MS)
#define PROBING_TICKS   TICKS_PER_SECOND
/* Silence would end in a refusal, so a busy guest is given this long. */
#define LONG_PROBING_TICKS (10 * TICKS_PER_SECOND)
/* Linux gives up on a CM message after about this long. */
#define WAITING_TICKS   (70 * TICKS_PER_SECOND)
#define ENDED_TICKS     (20 * TICKS_PER_SECOND)

static HcaCm *cm_of_tap(RoceMadTap *tap)
{
    return container_of(tap, HcaCm, tap);
}

/* The peer will aim its packets at this QPN, so the QP must be the guest's. */
static bool cm_take_guest_qpn(CmConnection *conn, const CmMessage *message)
{
    if (message->qpn == RDMA_GSI_QPN ||
        !hca_guest_has_qp(conn->cm->hca, message->qpn)) {
        cm_refuse_guest(conn, CM_REASON_NO_QP,
                        "the guest has named a QP that is not its own");
        return false;
    }
    conn->guest_qpn = message->qpn;
    return true;
}

static bool cm_request_is_sound(CmConnection *conn, const CmMessage *req)
{
    if (!cm_peer_is_allowed(conn->cm, &conn->peer_gid)) {
        cm_refuse_guest(conn, CM_REASON_INVALID_GID,
                        "add the peer to cm-allow if the guest may reach it");
        return false;
    }
    if (roce_needs_encryption(conn->cm->hca->builtin, &conn->peer_gid)) {
        cm_refuse_guest(conn, CM_REASON_INVALID_GID, CM_NO_TLS);
        return false;
    }
    if (req->transport != CM_TRANSPORT_RC) {
        cm_refuse_guest(conn, CM_REASON_INVALID_TRANSPORT,
                        "the host connects only RC QPs");
        return false;
    }
    if ((req->service & ~(uint64_t)UINT16_MAX) != CM_TCP_SERVICE) {
        cm_refuse_guest(conn, CM_REASON_INVALID_SERVICE,
                        "the host connects only ports of RDMA_PS_TCP");
        return false;
    }
    return cm_take_guest_qpn(conn, req);
}

/* from-host.c goes on when the host has found the peer. */
static void cm_call_by_host(CmConnection *conn)
{
    IpPort own = {}, peer = { conn->peer_gid };
    CmMessage req;
    uint8_t tos;

    cm_message_read(&req, conn->request.bytes);
    if (!cm_request_is_sound(conn, &req)) {
        return;
    }
    if (!hca_host_ip(conn->cm->hca, &conn->own_gid, &own.ip)) {
        cm_refuse_guest(conn, CM_REASON_INVALID_GID,
                        "the host's port has no address to connect from");
        return;
    }
    conn->cm_id = cm_host_id_new(conn->cm, conn);
    if (!conn->cm_id) {
        cm_refuse_guest(conn, CM_REASON_NO_RESOURCES, "the host needs the "
                        "module rdma_ucm, and QEMU needs access to "
                        ADAPTER_NODES "/rdma_cm");
        return;
    }
    peer.port = req.service - CM_TCP_SERVICE;
    tos = req.traffic_class;
    cm_connection_enter(conn, CM_CALLING);
    if (rdma_set_option(conn->cm_id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos,
                        sizeof(tos)) ||
        !cma_resolve(conn->cm_id, &own.ip, &peer, CM_RESOLVE_MS)) {
        cm_refuse_guest(conn, CM_REASON_INVALID_GID,
                        "the host cannot look for the peer");
    }
}

static void cm_call_by_ethernet(CmConnection *conn)
{
    RdmaBackend *builtin = conn->cm->hca->builtin;
    RoceMad request = conn->request;

    cm_connection_free(conn);
    roce_mad_send(builtin, &request);
}

static void cm_probe(CmConnection *conn)
{
    RoceMad probe = conn->request;

    cm_probe_write(probe.bytes);
    roce_mad_send(conn->cm->hca->builtin, &probe);
}

/* Bare-metal peers often cannot answer by the guests' Ethernet. */
static void cm_peer_is_silent(CmConnection *conn)
{
    bool is_allowed = cm_peer_is_allowed(conn->cm, &conn->peer_gid);

    if (conn->ticks < (is_allowed ? PROBING_TICKS : LONG_PROBING_TICKS)) {
        cm_probe(conn);
    } else if (cm_peer_was_ours(conn->cm, &conn->peer_gid)) {
        cm_call_by_ethernet(conn);
    } else {
        cm_call_by_host(conn);
    }
}

static bool cm_guest_calls(HcaCm *cm, const RoceMad *mad,
                           const CmMessage *req)
{
    CmPeerKind kind = cm_peer_kind(cm, &mad->peer_gid);
    CmConnection *conn;

    if (kind == CM_PEER_OURS || !req->local_id) {
        return false;
    }
    conn = cm_connection_new(cm, &mad->own_gid, &mad->peer_gid);
    if (!conn) {
        RoceMad answer = *mad;

        cm_message_write(&(CmMessage) {
            CM_REJ, req->transaction, .remote_id = req->local_id,
            .rejects = CM_REJECTS_REQ, .reason = CM_REASON_NO_RESOURCES,
        }, answer.bytes);
        roce_mad_deliver(cm->hca->builtin, &answer);
        return true;
    }
    conn->guest_id = req->local_id;
    conn->transaction = req->transaction;
    conn->request = *mad;
    cm_connection_enter(conn, CM_PROBING);
    if (kind == CM_PEER_FOREIGN) {
        cm_call_by_host(conn);
    } else {
        cm_probe(conn);
    }
    return true;
}

static void cm_guest_accepts(CmConnection *conn, const CmMessage *rep)
{
    struct rdma_conn_param parameters = cm_parameters_of(rep);
    struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
    int mask;

    conn->guest_id = rep->local_id;
    if (!cm_take_guest_qpn(conn, rep)) {
        return;
    }
    cm_connection_enter(conn, CM_ACCEPTED);
    if (!rdma_accept(conn->cm_id, &parameters)) {
        return;
    }
    /* No event tells us if the caller gave up before the guest's REP. */
    if (rdma_init_qp_attr(conn->cm_id, &attr, &mask)) {
        cm_reject_guest(conn, CM_REASON_TIMEOUT, NULL);
    } else {
        cm_refuse_guest(conn, CM_REASON_UNSUPPORTED,
                        "the host cannot accept as the guest has asked");
    }
}

static void cm_guest_rejects(CmConnection *conn, const CmMessage *rej)
{
    if (conn->state == CM_OFFERED || conn->state == CM_ANSWERED) {
        rdma_reject(conn->cm_id, rej->private_data, cm_private_bytes(CM_REJ));
    }
    cm_connection_free(conn);
}

static void cm_guest_disconnects(CmConnection *conn, const CmMessage *dreq)
{
    conn->transaction = dreq->transaction;
    if (conn->state == CM_GUEST_SENT_DREQ) {
        return;
    }
    if (conn->state == CM_ESTABLISHED && !rdma_disconnect(conn->cm_id)) {
        cm_connection_enter(conn, CM_GUEST_SENT_DREQ);
        return;
    }
    cm_connection_enter(conn, CM_ENDED);
    cm_tell_guest(conn, &(CmMessage) { CM_DREP });
}

static void cm_take_message(CmConnection *conn, const CmMessage *message)
{
    CmKind kind = message->kind;

    trace_verbs_cm_from_guest(conn->our_id, kind);
    if (kind == CM_REP && conn->state == CM_OFFERED) {
        cm_guest_accepts(conn, message);
    } else if (kind == CM_RTU && conn->state == CM_ANSWERED) {
        /* On failure, an event of the host's CM follows and says why. */
        rdma_establish(conn->cm_id);
        cm_connection_enter(conn, CM_ESTABLISHED);
    } else if (kind == CM_REJ) {
        cm_guest_rejects(conn, message);
    } else if (kind == CM_DREQ) {
        cm_guest_disconnects(conn, message);
    } else if (kind == CM_DREP && conn->state == CM_PEER_SENT_DREQ) {
        rdma_disconnect(conn->cm_id);
        cm_connection_free(conn);
    } else if (kind == CM_MRA && (conn->state == CM_OFFERED ||
                                  conn->state == CM_ANSWERED)) {
        /*
         * The guest asks for more time. The host's kernel sends the peer an MRA
         * by itself, when the peer repeats its message.
         */
        conn->ticks = 0;
    } else if (kind == CM_REQ || kind == CM_REP) {
        /* A repeat means that the guest has missed any answer of ours. */
        cm_tell_guest_again(conn);
    }
}

/* Before our first answer, the guest knows only its own ID. */
static CmConnection *cm_connection_for(HcaCm *cm, const RoceMad *mad,
                                       const CmMessage *message)
{
    CmConnection *conn;

    QTAILQ_FOREACH(conn, &cm->connections, next) {
        bool is_named = message->remote_id
                            ? message->remote_id == conn->our_id
                            : conn->guest_id &&
                              message->local_id == conn->guest_id;

        if (is_named && IN6_ARE_ADDR_EQUAL(&conn->peer_gid, &mad->peer_gid)) {
            return conn;
        }
    }
    return NULL;
}

bool cm_mad_leaving(RoceMadTap *tap, const RoceMad *mad)
{
    HcaCm *cm = cm_of_tap(tap);
    CmConnection *conn;
    CmMessage message;

    if (!cm_message_read(&message, mad->bytes)) {
        return false;
    }
    conn = cm_connection_for(cm, mad, &message);
    if (conn) {
        cm_take_message(conn, &message);
        return true;
    }
    return message.kind == CM_REQ && cm_guest_calls(cm, mad, &message);
}

/* Sending can deliver at once, and so change the list. */
static CmConnection *cm_next_probing(HcaCm *cm, const RdmaGid *peer)
{
    CmConnection *conn;

    QTAILQ_FOREACH(conn, &cm->connections, next) {
        if (conn->state == CM_PROBING &&
            IN6_ARE_ADDR_EQUAL(&conn->peer_gid, peer)) {
            return conn;
        }
    }
    return NULL;
}

bool cm_mad_arriving(RoceMadTap *tap, const RoceMad *mad)
{
    HcaCm *cm = cm_of_tap(tap);
    bool is_answer = cm_is_answer_to_probe(mad->bytes);
    CmConnection *conn;

    if (!is_answer && !mad->from_our_device) {
        return false;
    }
    cm_peer_note(cm, &mad->peer_gid,
                 mad->from_our_device ? CM_PEER_OURS : CM_PEER_FOREIGN);
    while ((conn = cm_next_probing(cm, &mad->peer_gid))) {
        if (mad->from_our_device) {
            cm_call_by_ethernet(conn);
        } else {
            cm_call_by_host(conn);
        }
    }
    return is_answer;
}

void cm_connection_tick(CmConnection *conn)
{
    if (conn->state == CM_PROBING) {
        cm_peer_is_silent(conn);
    } else if (conn->state == CM_ENDED) {
        if (conn->ticks >= ENDED_TICKS) {
            cm_connection_free(conn);
        }
    } else if (conn->ticks >= WAITING_TICKS) {
        cm_reject_guest(conn, CM_REASON_TIMEOUT, NULL);
    } else if (conn->ticks % TICKS_PER_SECOND == 0) {
        /* The guest may have had no receive posted, or have been stopped. */
        cm_tell_guest_again(conn);
    }
}
