/*
 * The events of the host's connection manager
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cm.h"

#define EVENTS_AT_ONCE  8

/* Keep what the host would give a QP of its own on the way to RTS. */
static bool cm_learn_path(CmConnection *conn)
{
    struct ibv_qp_attr rts = { .qp_state = IBV_QPS_RTS };
    int mask;

    conn->path.qp_state = IBV_QPS_RTR;
    conn->has_path = !rdma_init_qp_attr(conn->cm_id, &conn->path, &mask) &&
                     !rdma_init_qp_attr(conn->cm_id, &rts, &mask);
    conn->path.sq_psn = rts.sq_psn;
    conn->path.timeout = rts.timeout;
    return conn->has_path;
}

/* Returns the REQ or the REP that the peer has sent the host. */
static CmMessage cm_message_of(CmKind kind, const struct rdma_conn_param *param)
{
    CmMessage message = {
        .kind = kind,
        .qpn = param->qp_num,
        /* An event gives both depths from its receiver's point of view. */
        .responder_resources = param->initiator_depth,
        .initiator_depth = param->responder_resources,
        .flow_control = param->flow_control,
        .retry_count = param->retry_count,
        .rnr_retry_count = param->rnr_retry_count,
        .has_srq = param->srq,
    };

    memcpy(message.private_data, param->private_data, cm_private_bytes(kind));
    return message;
}

/* Returns the guest's address that host_ip stands for, or NULL. */
static const RdmaGid *cm_guest_gid(HcaCm *cm, const RdmaGid *host_ip)
{
    RdmaDevice *dev = cm->hca->backend.dev;

    for (const RdmaGid *gid = dev->gids; gid < dev->gids + RDMA_MAX_GIDS;
         gid++) {
        bool suits = cm->hca->config->native
                         ? IN6_ARE_ADDR_EQUAL(gid, host_ip)
                         : gids_share_ip_version(gid, host_ip);

        if (suits && ip_is_of_one_host(gid)) {
            return gid;
        }
    }
    return NULL;
}

/* Returns NULL if the caller is to be rejected. */
static CmConnection *cm_admit(HcaCm *cm, struct rdma_cm_id *id,
                              const CmListener *listener, const RdmaGid *peer)
{
    const RdmaGid *guest = cm_guest_gid(cm, &listener->address.ip);

    if (!cm_peer_is_allowed(cm, peer)) {
        cm_report_refusal(cm, peer,
                          "add the peer to cm-allow if it may reach the guest");
        return NULL;
    }
    if (roce_needs_encryption(cm->hca->builtin, peer)) {
        cm_report_refusal(cm, peer, CM_NO_TLS);
        return NULL;
    }
    if (!guest || !cm_host_id_is_on_our_port(cm, id)) {
        cm_report_refusal(cm, peer, "the guest has no address for it");
        return NULL;
    }
    return cm_connection_new(cm, guest, peer);
}

static void cm_peer_calls(HcaCm *cm, const struct rdma_cm_event *event)
{
    const CmListener *listener = cm_listener_of(cm, event->listen_id);
    IpPort peer = ip_port_of(
        rdma_get_peer_addr(event->id));
    CmConnection *conn = cm_admit(cm, event->id, listener, &peer.ip);
    CmMessage req = cm_message_of(CM_REQ, &event->param.conn);
    RdmaPort port = hca_port(&cm->hca->backend);

    if (!conn) {
        rdma_reject(event->id, NULL, 0);
        rdma_destroy_id(event->id);
        return;
    }
    conn->cm_id = event->id;
    conn->cm_id->context = conn;
    if (!cm_learn_path(conn)) {
        cm_connection_free(conn);
        return;
    }
    /* A REQ has both an IP and a path, and packets would follow the path. */
    if (memcmp(&conn->path.ah_attr.grh.dgid, &peer.ip, sizeof(peer.ip))) {
        cm_report_refusal(cm, &peer.ip, "its path leads to another address");
        cm_connection_free(conn);
        return;
    }
    req.service = CM_TCP_SERVICE | listener->guest_port;
    req.local_gid = peer.ip;
    req.local_port = peer.port;
    req.remote_gid = conn->own_gid;
    req.mtu_code = MIN(conn->path.path_mtu, ib_mtu_code(port.mtu_bytes));
    req.traffic_class = conn->path.ah_attr.grh.traffic_class;
    req.ack_timeout = conn->path.timeout;
    cm_connection_enter(conn, CM_OFFERED);
    cm_tell_guest(conn, &req);
}

static void cm_host_has_no_route(void *conn, int error)
{
    cm_refuse_guest(conn, CM_REASON_INVALID_GID,
                    "the host has no route to it from this port");
}

static void cm_host_has_found_peer(CmConnection *conn)
{
    if (cm_host_id_is_on_our_port(conn->cm, conn->cm_id)) {
        cma_lookup_start(&conn->lookup, conn->cm_id, CM_RESOLVE_MS,
                         cm_host_has_no_route, conn);
    } else {
        cm_host_has_no_route(conn, ENETUNREACH);
    }
}

static void cm_host_has_route(CmConnection *conn)
{
    struct rdma_conn_param parameters;
    CmMessage req;

    cm_message_read(&req, conn->request.bytes);
    parameters = cm_parameters_of(&req);
    if (rdma_connect(conn->cm_id, &parameters)) {
        cm_refuse_guest(conn, CM_REASON_UNSUPPORTED,
                        "the host cannot connect as the guest has asked");
    }
}

static void cm_peer_accepts(CmConnection *conn,
                            const struct rdma_conn_param *param)
{
    CmMessage rep = cm_message_of(CM_REP, param);

    /* If the peer has given up since, the host's next event says so. */
    if (cm_learn_path(conn)) {
        cm_peer_note(conn->cm, &conn->peer_gid, CM_PEER_FOREIGN);
        cm_connection_enter(conn, CM_ANSWERED);
        cm_tell_guest(conn, &rep);
    }
}

static void cm_peer_disconnects(CmConnection *conn)
{
    if (conn->state == CM_GUEST_SENT_DREQ) {
        cm_connection_enter(conn, CM_ENDED);
        cm_tell_guest(conn, &(CmMessage) { CM_DREP });
    } else {
        cm_connection_enter(conn, CM_PEER_SENT_DREQ);
        cm_tell_guest(conn, &(CmMessage) { CM_DREQ, .qpn = conn->guest_qpn });
    }
}

static void cm_connection_event(CmConnection *conn,
                                const struct rdma_cm_event *event)
{
    bool was_established = conn->state == CM_ESTABLISHED ||
                           conn->state == CM_GUEST_SENT_DREQ ||
                           conn->state == CM_PEER_SENT_DREQ;

    trace_verbs_cm_from_host(conn->our_id, rdma_event_str(event->event),
                             event->status);
    switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        cm_host_has_found_peer(conn);
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        cm_host_has_route(conn);
        break;
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
        cm_refuse_guest(conn, CM_REASON_INVALID_GID,
                        "the host cannot reach it");
        break;
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
        cm_peer_accepts(conn, &event->param.conn);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        cm_connection_enter(conn, CM_ESTABLISHED);
        cm_tell_guest(conn, &(CmMessage) { CM_RTU });
        break;
    case RDMA_CM_EVENT_REJECTED:
        cm_reject_guest(conn, event->status, &event->param.conn);
        break;
    case RDMA_CM_EVENT_UNREACHABLE:
        /* The guest's own timers run out too, as they would on bare metal. */
        cm_connection_enter(conn, CM_ENDED);
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
        cm_peer_disconnects(conn);
        break;
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        if (was_established) {
            cm_peer_disconnects(conn);
        } else {
            cm_reject_guest(conn, CM_REASON_NO_RESOURCES, NULL);
        }
        break;
    default:
        break;
    }
}

void cm_events_ready(void *opaque)
{
    HcaCm *cm = opaque;
    CmaEvent copy;

    for (int i = 0; i < EVENTS_AT_ONCE && cma_event_take(cm->events, &copy);
         i++) {
        struct rdma_cm_event *event = &copy.event;

        if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            cm_peer_calls(cm, event);
        } else if (copy.context == cm) {
            /* The connection has gone. The CM thread will destroy its ID. */
            continue;
        } else if (copy.context) {
            cm_connection_event(copy.context, event);
        } else if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL) {
            cm_listener_close(cm, cm_listener_of(cm, event->id));
        }
    }
}
