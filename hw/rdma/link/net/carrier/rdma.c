/*
 * The RDMA carrier: listening, dialing and closing, through librdmacm
 *
 * The greetings travel as the private data of the request and of its answer.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/adapter-node.h"
#include "qemu/main-loop.h"
#include "qemu/thread.h"
#include "qemu/timer.h"
#include "rdma.h"

#define RESOLVE_MS      2000
#define LISTEN_AGAIN_MS 1000
#define MAX_RETRIES     7

typedef struct RoceRdmaListener {
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;      /* NULL while the adapter is away */
    AdapterNodeWatch *node_watch;
    QEMUTimer *timer;
} RoceRdmaListener;

static void *roce_rdma_destroy(void *opaque)
{
    RoceRdma *r = opaque;

    if (r->conn.open) {
        rdma_disconnect(r->id);
    }
    roce_rdma_queue_destroy(r);
    g_clear_pointer(&r->id, rdma_destroy_id);
    g_clear_pointer(&r->events, rdma_destroy_event_channel);
    g_free(r->conn.failure);
    g_free(r);
    return NULL;
}

static void roce_rdma_destroy_after_lookup(void *r)
{
    roce_rdma_destroy(r);
}

static void roce_rdma_close(RoceConn *conn)
{
    RoceRdma *r = roce_rdma_of(conn);
    QemuThread thread;

    /* A caller that has not been answered has only its ID. */
    if (!r->events) {
        if (r->id) {
            rdma_reject(r->id, NULL, 0);
        }
        roce_rdma_destroy(r);
        return;
    }
    cma_channel_stop(r->events);
    if (r->completions) {
        qemu_set_fd_handler(r->completions->fd, NULL, NULL, NULL);
    }
    if (r->lookup) {
        cma_lookup_abandon(&r->lookup);
        cma_thread_run(roce_rdma_destroy_after_lookup, r);
        return;
    }
    /* Destroying can block in the kernel on a far end that has gone. */
    qemu_thread_create(&thread, "pvrdma-hang-up", roce_rdma_destroy, r,
                       QEMU_THREAD_DETACHED);
}

static struct rdma_conn_param roce_rdma_parameters(RoceRdma *r)
{
    return (struct rdma_conn_param) {
        .private_data = &r->own_greeting,
        .private_data_len = sizeof(r->own_greeting),
        .retry_count = MAX_RETRIES,
        .rnr_retry_count = MAX_RETRIES,
    };
}

/* A greeting that is too short is left with zeroes, and so is refused. */
static void roce_rdma_take_greeting(RoceRdma *r,
                                    const struct rdma_conn_param *param)
{
    if (param->private_data_len >= sizeof(r->conn.greeting)) {
        memcpy(&r->conn.greeting, param->private_data,
               sizeof(r->conn.greeting));
    }
    r->conn.greeted = true;
}

static void roce_rdma_has_no_route(void *opaque, int error)
{
    RoceRdma *r = opaque;

    roce_rdma_fail(r, error, "find a route");
    r->conn.notify(&r->conn);
}

static void roce_rdma_take_event(RoceRdma *r, const struct rdma_cm_event *event)
{
    struct rdma_conn_param parameters = roce_rdma_parameters(r);

    switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        cma_lookup_start(&r->lookup, r->id, RESOLVE_MS,
                         roce_rdma_has_no_route, r);
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        if (roce_rdma_queue_create(r) && rdma_connect(r->id, &parameters)) {
            roce_rdma_fail(r, errno, "connect");
        }
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        if (!r->conn.greeted) {
            roce_rdma_take_greeting(r, &event->param.conn);
        }
        r->conn.open = true;
        break;
    case RDMA_CM_EVENT_REJECTED:
        roce_conn_fail(&r->conn, "the far end has refused the connection");
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
        roce_conn_fail(&r->conn, "the far end has closed the connection");
        break;
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        roce_conn_fail(&r->conn, "the adapter has been removed");
        break;
    default:
        roce_conn_fail(&r->conn, "the host reports %s",
                       rdma_event_str(event->event));
        break;
    }
}

static void roce_rdma_event_ready(void *opaque)
{
    RoceRdma *r = opaque;
    CmaEvent copy;

    if (cma_event_take(r->events, &copy)) {
        roce_rdma_take_event(r, &copy.event);
    } else if (errno != EAGAIN && errno != EINTR) {
        roce_rdma_fail(r, errno, "hear from the host");
    }
    r->conn.notify(&r->conn);
}

static RoceRdma *roce_rdma_new(RoceCarrier *carrier,
                               const IpPort *far)
{
    RoceRdma *r = g_new0(RoceRdma, 1);

    r->conn = (RoceConn) { carrier, *far };
    return r;
}

static RoceConn *roce_rdma_dial(RoceCarrier *carrier,
                                const IpPort *to,
                                const RoceGreeting *greeting)
{
    RoceRdma *r = roce_rdma_new(carrier, to);

    r->own_greeting = *greeting;
    r->events = cma_channel_new(roce_rdma_event_ready, r);
    r->id = r->events ? cma_id_new(r->events, NULL) : NULL;
    if (!r->id || !cma_resolve(r->id, &carrier->address.ip, to, RESOLVE_MS)) {
        roce_rdma_fail(r, errno, "dial");
    }
    return &r->conn;
}

/* Its own event channel lets another thread destroy the connection. */
static void roce_rdma_answer(RoceConn *conn, const RoceGreeting *greeting)
{
    RoceRdma *r = roce_rdma_of(conn);
    struct rdma_conn_param parameters = roce_rdma_parameters(r);

    r->own_greeting = *greeting;
    r->events = cma_channel_new(roce_rdma_event_ready, r);
    if (!r->events || rdma_migrate_id(r->id, r->events) ||
        !roce_rdma_queue_create(r) || rdma_accept(r->id, &parameters)) {
        roce_rdma_fail(r, errno, "accept");
    }
}

static void roce_rdma_lose_listener(void *opaque)
{
    RoceCarrier *carrier = opaque;
    RoceRdmaListener *listener = carrier->listener;

    carrier->listening = false;
    carrier->lost(carrier);
    g_clear_pointer(&listener->id, rdma_destroy_id);
    timer_mod(listener->timer,
              qemu_clock_get_ms(QEMU_CLOCK_REALTIME) + LISTEN_AGAIN_MS);
}

static void roce_rdma_listener_ready(void *opaque)
{
    RoceCarrier *carrier = opaque;
    RoceRdmaListener *listener = carrier->listener;
    CmaEvent copy;
    struct rdma_cm_event *event = &copy.event;
    IpPort far;
    RoceRdma *r;

    if (!cma_event_take(listener->events, &copy)) {
        return;
    }
    /* Any other event means that the adapter or its address has changed. */
    if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST) {
        roce_rdma_lose_listener(carrier);
        return;
    }
    far = ip_port_of(rdma_get_peer_addr(event->id));
    r = roce_rdma_new(carrier, &far);
    r->id = event->id;
    roce_rdma_take_greeting(r, &event->param.conn);
    carrier->arrived(&r->conn);
}

static void roce_rdma_no_adapter(Error **errp)
{
    error_setg(errp, "no RDMA adapter of this host has that address: name one "
               "of an interface that 'rdma link' lists, or use tcp: alone");
}

static bool roce_rdma_bind(RoceCarrier *carrier, Error **errp)
{
    RoceRdmaListener *listener = carrier->listener;
    struct ibv_context *adapter;

    listener->id = cma_id_new(listener->events, NULL);
    if (!listener->id ||
        !cma_listen(listener->id, &carrier->address, SOMAXCONN)) {
        if (errno == ENODEV) {
            roce_rdma_no_adapter(errp);
        } else {
            roce_listen_error(errno, errp);
        }
        return false;
    }
    /* Binding succeeds for a loopback address, or an adapter that is going. */
    adapter = listener->id->verbs;
    if (!adapter || !adapter_node_exists(adapter->device->dev_name)) {
        roce_rdma_no_adapter(errp);
        return false;
    }
    listener->node_watch = adapter_node_watch_new(
        adapter->device->dev_name, roce_rdma_lose_listener, carrier);
    carrier->address.port = ntohs(rdma_get_src_port(listener->id));
    carrier->listening = true;
    return true;
}

static void roce_rdma_listen_again(void *opaque)
{
    RoceCarrier *carrier = opaque;
    RoceRdmaListener *listener = carrier->listener;
    /* librdmacm closes an adapter that has gone only when it lists them all. */
    struct ibv_context **adapters = rdma_get_devices(NULL);

    if (adapters) {
        rdma_free_devices(adapters);
    }
    g_clear_pointer(&listener->node_watch, adapter_node_watch_free);
    if (!roce_rdma_bind(carrier, NULL)) {
        roce_rdma_lose_listener(carrier);
    }
}

static bool roce_rdma_listen(RoceCarrier *carrier, Error **errp)
{
    RoceRdmaListener *listener = g_new0(RoceRdmaListener, 1);

    /* Without this, libibverbs keeps what it had of an adapter that goes. */
    g_setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", false);
    carrier->listener = listener;
    listener->timer = timer_new_ms(QEMU_CLOCK_REALTIME, roce_rdma_listen_again,
                                   carrier);
    listener->events = cma_channel_new(roce_rdma_listener_ready, carrier);
    if (!listener->events) {
        error_setg(errp, "this host has no RDMA adapter that QEMU can use "
                   "(%s): see 'rdma link', load rdma_ucm and give access to "
                   "/dev/infiniband, or use tcp: alone", strerror(errno));
        return false;
    }
    return roce_rdma_bind(carrier, errp);
}

static void roce_rdma_stop(RoceCarrier *carrier)
{
    g_autofree RoceRdmaListener *listener = carrier->listener;

    g_clear_pointer(&listener->node_watch, adapter_node_watch_free);
    g_clear_pointer(&listener->id, rdma_destroy_id);
    if (listener->events) {
        cma_channel_stop(listener->events);
        rdma_destroy_event_channel(listener->events);
    }
    timer_free(listener->timer);
}

const RoceCarrierOps roce_rdma_ops = {
    .listen = roce_rdma_listen,
    .stop = roce_rdma_stop,
    .dial = roce_rdma_dial,
    .answer = roce_rdma_answer,
    .close = roce_rdma_close,
    .reserve = roce_rdma_reserve,
    .flush = roce_rdma_flush,
    .has_room = roce_rdma_has_room,
    .peek = roce_rdma_peek,
    .consume = roce_rdma_consume,
    .watch = roce_rdma_watch,
};
