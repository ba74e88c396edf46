/*
 * The TCP carrier: listening, dialing, TLS and the greetings
 *
 * QEMU's own calls would connect in a thread, and could not choose the source
 * address or tell why a port was refused. So the sockets are made here, and
 * then given to a QIOChannel.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <netinet/tcp.h>
#include "io/net-listener.h"
#include "qemu/main-loop.h"
#include "qemu/memalign.h"
#include "tcp.h"

/* Bytes that wait in the kernel count against a QP's timeout, so keep few. */
#define MAX_UNSENT      (512 * KiB)

static void roce_tcp_set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

/* Returns -1, with errno set, if it fails. */
static int roce_tcp_socket_at(const IpPort *address)
{
    IpSockaddr own = ip_port_sockaddr(address);
    int fd = socket(own.any.sa_family,
                    SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0) {
        return -1;
    }
    roce_tcp_set_option(fd, SOL_SOCKET, SO_REUSEADDR, true);
    if (bind(fd, &own.any, sizeof(own))) {
        int error = errno;

        close(fd);
        errno = error;
        return -1;
    }
    return fd;
}

static RoceTcp *roce_tcp_new(RoceCarrier *carrier, int fd,
                             const IpPort *far)
{
    RoceTcp *tcp = g_new(RoceTcp, 1);

    *tcp = (RoceTcp) { .conn = { carrier, *far }, .fd = fd };
    return tcp;
}

static void roce_tcp_free(RoceTcp *tcp)
{
    if (tcp->channel) {
        object_unref(tcp->channel);
    } else if (tcp->fd >= 0) {
        close(tcp->fd);
    }
    qemu_vfree(tcp->in.bytes);
    qemu_vfree(tcp->out.bytes);
    g_free(tcp->conn.failure);
    g_free(tcp);
}

static void roce_tcp_close(RoceConn *conn)
{
    /* A reset tells the far end at once, even behind bytes that are stuck. */
    static const struct linger reset = { .l_onoff = true };
    RoceTcp *tcp = roce_tcp_of(conn);

    roce_tcp_set_handlers(tcp, NULL, NULL);
    if (tcp->stage == ROCE_TCP_HANDSHAKING) {
        /* This makes the handshake fail, and its callback frees `tcp`. */
        tcp->abandoned = true;
        shutdown(tcp->fd, SHUT_RDWR);
        return;
    }
    if (conn->failure) {
        setsockopt(tcp->fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
    }
    roce_tcp_free(tcp);
}

/* The greeting is sent first, so the socket has room for all of it. */
static void roce_tcp_greet(RoceTcp *tcp, const RoceGreeting *greeting)
{
    if (roce_tcp_write(tcp, greeting, sizeof(*greeting)) != sizeof(*greeting)) {
        roce_conn_fail(&tcp->conn, "the greeting could not be sent");
    }
}

static void roce_tcp_read_greeting(void *opaque)
{
    RoceTcp *tcp = opaque;
    RoceConn *conn = &tcp->conn;

    if (!conn->failure) {
        tcp->greeting_bytes += roce_tcp_read(
            tcp, (uint8_t *)&conn->greeting + tcp->greeting_bytes,
            sizeof(conn->greeting) - tcp->greeting_bytes);
    }
    conn->greeted = tcp->greeting_bytes == sizeof(conn->greeting);
    if (conn->greeted && tcp->dialed) {
        roce_tcp_open(tcp);
    }
    conn->notify(conn);
}

/* After a failure the socket is shut down, so that its handler runs. */
static void roce_tcp_begin_greetings(RoceTcp *tcp)
{
    tcp->stage = ROCE_TCP_GREETING;
    if (tcp->dialed && !tcp->conn.failure) {
        roce_tcp_greet(tcp, &tcp->own_greeting);
    }
    if (tcp->conn.failure) {
        shutdown(tcp->fd, SHUT_RDWR);
    }
    roce_tcp_set_handlers(tcp, roce_tcp_read_greeting, NULL);
}

static void roce_tcp_handshake_done(QIOTask *task, void *opaque)
{
    RoceTcp *tcp = opaque;
    Error *err = NULL;

    if (qio_task_propagate_error(task, &err)) {
        tcp->conn.handshake_has_failed = true;
        roce_tcp_fail(tcp, err);
    }
    if (tcp->abandoned) {
        roce_tcp_free(tcp);
    } else {
        roce_tcp_begin_greetings(tcp);
    }
}

/* A server's certificate must name the IP address that was dialed. */
static QIOChannelTLS *roce_tcp_new_tls(RoceTcp *tcp, Error **errp)
{
    const RoceTls *tls = &tcp->conn.carrier->tls;
    IpPort server = { tcp->conn.far.ip };

    if (!tcp->dialed) {
        return qio_channel_tls_new_server(tcp->channel, tls->server, NULL,
                                          errp);
    }
    return qio_channel_tls_new_client(tcp->channel, tls->client,
                                      ip_port_text(&server).text,
                                      errp);
}

static void roce_tcp_connected(RoceTcp *tcp)
{
    QIOChannelTLS *tls = NULL;
    Error *err = NULL;

    roce_tcp_set_option(tcp->fd, IPPROTO_TCP, TCP_NODELAY, true);
    roce_tcp_set_option(tcp->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, MAX_UNSENT);
    if (tcp->dialed) {
        tcp->channel = QIO_CHANNEL(qio_channel_socket_new_fd(tcp->fd, &err));
    }
    if (tcp->channel && tcp->conn.carrier->tls.server) {
        tls = roce_tcp_new_tls(tcp, &err);
    }
    if (err) {
        roce_tcp_fail(tcp, err);
    }
    if (!tls) {
        roce_tcp_begin_greetings(tcp);
        return;
    }
    object_unref(tcp->channel);
    tcp->channel = QIO_CHANNEL(tls);
    tcp->stage = ROCE_TCP_HANDSHAKING;
    roce_tcp_set_handlers(tcp, NULL, NULL);
    qio_channel_tls_handshake(tls, roce_tcp_handshake_done, tcp, NULL, NULL);
}

static void roce_tcp_connect_ended(void *opaque)
{
    RoceTcp *tcp = opaque;
    socklen_t size = sizeof(int);
    int error = 0;

    getsockopt(tcp->fd, SOL_SOCKET, SO_ERROR, &error, &size);
    if (error) {
        roce_conn_fail(&tcp->conn, "%s", strerror(error));
        tcp->conn.notify(&tcp->conn);
    } else {
        roce_tcp_connected(tcp);
    }
}

static RoceConn *roce_tcp_dial(RoceCarrier *carrier,
                               const IpPort *to,
                               const RoceGreeting *greeting)
{
    IpPort from = { carrier->address.ip };
    IpSockaddr far = ip_port_sockaddr(to);
    RoceTcp *tcp = roce_tcp_new(carrier, -1, to);

    tcp->dialed = true;
    tcp->own_greeting = *greeting;
    tcp->fd = roce_tcp_socket_at(&from);
    if (tcp->fd < 0 ||
        (connect(tcp->fd, &far.any, sizeof(far)) && errno != EINPROGRESS)) {
        roce_conn_fail(&tcp->conn, "%s", strerror(errno));
    } else {
        roce_tcp_set_handlers(tcp, NULL, roce_tcp_connect_ended);
    }
    return &tcp->conn;
}

static void roce_tcp_answer(RoceConn *conn, const RoceGreeting *greeting)
{
    roce_tcp_greet(roce_tcp_of(conn), greeting);
    roce_tcp_open(roce_tcp_of(conn));
}

/* A caller that is turned away, or says nothing, costs no TLS session. */
static void roce_tcp_caller_readable(void *opaque)
{
    roce_tcp_connected(opaque);
}

static void roce_tcp_accept(QIONetListener *listener, QIOChannelSocket *caller,
                            void *opaque)
{
    RoceCarrier *carrier = opaque;
    IpPort far = ip_port_of((struct sockaddr *)&caller->remoteAddr);
    RoceTcp *tcp = roce_tcp_new(carrier, caller->fd, &far);

    tcp->channel = QIO_CHANNEL(object_ref(caller));
    qio_channel_set_blocking(tcp->channel, false, NULL);
    roce_tcp_set_handlers(tcp, roce_tcp_caller_readable, NULL);
    carrier->arrived(&tcp->conn);
}

static bool roce_tcp_listen(RoceCarrier *carrier, Error **errp)
{
    int fd = roce_tcp_socket_at(&carrier->address);
    g_autoptr(QIOChannelSocket) socket = NULL;

    if (fd < 0 || listen(fd, SOMAXCONN)) {
        roce_listen_error(errno, errp);
        close(fd);
        return false;
    }
    socket = qio_channel_socket_new_fd(fd, &error_abort);
    carrier->address = ip_port_of((struct sockaddr *)&socket->localAddr);
    carrier->listening = true;
    carrier->listener = qio_net_listener_new();
    qio_net_listener_add(carrier->listener, socket);
    qio_net_listener_set_client_func(carrier->listener, roce_tcp_accept,
                                     carrier, NULL);
    return true;
}

static void roce_tcp_stop(RoceCarrier *carrier)
{
    qio_net_listener_disconnect(carrier->listener);
    object_unref(carrier->listener);
}

const RoceCarrierOps roce_tcp_ops = {
    .listen = roce_tcp_listen,
    .stop = roce_tcp_stop,
    .dial = roce_tcp_dial,
    .answer = roce_tcp_answer,
    .close = roce_tcp_close,
    .reserve = roce_tcp_reserve,
    .flush = roce_tcp_flush,
    .has_room = roce_tcp_has_room,
    .peek = roce_tcp_peek,
    .consume = roce_tcp_consume,
    .watch = roce_tcp_watch,
};
