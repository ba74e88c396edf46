/*
 * The TCP carrier: what its two files share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_NET_TCP_H
#define HW_RDMA_ROCE_NET_TCP_H

#include "carrier.h"

/* The bytes from `start` to `end` are waiting. */
typedef struct RoceTcpBuffer {
    uint8_t *bytes;
    size_t start;
    size_t end;
} RoceTcpBuffer;

/* A connection goes through these in order, and skips those that it lacks. */
typedef enum RoceTcpStage {
    ROCE_TCP_CONNECTING,
    ROCE_TCP_HANDSHAKING,   /* QEMU's TLS code watches the socket */
    ROCE_TCP_GREETING,
    ROCE_TCP_OPEN,
} RoceTcpStage;

typedef struct RoceTcp {
    RoceConn conn;
    int fd;
    QIOChannel *channel;    /* of the socket, or of TLS on top of it */
    RoceTcpStage stage;
    bool dialed;
    bool abandoned;         /* closed during the handshake */
    RoceGreeting own_greeting;
    size_t greeting_bytes;  /* received so far of the far end's greeting */

    RoceTcpBuffer out;
    RoceTcpBuffer in;
    bool drained;           /* the last read has emptied the socket */
    bool watched;
    IOHandler *on_readable; /* these two are what the main loop has now */
    IOHandler *on_writable;
} RoceTcp;

static inline RoceTcp *roce_tcp_of(RoceConn *conn)
{
    return container_of(conn, RoceTcp, conn);
}

/* tcp-stream.c */
void roce_tcp_set_handlers(RoceTcp *tcp, IOHandler *on_readable,
                           IOHandler *on_writable);
void roce_tcp_fail(RoceTcp *tcp, Error *err);
size_t roce_tcp_read(RoceTcp *tcp, void *bytes, size_t size);
size_t roce_tcp_write(RoceTcp *tcp, const void *bytes, size_t size);
void roce_tcp_open(RoceTcp *tcp);

void *roce_tcp_reserve(RoceConn *conn, size_t size);
void roce_tcp_flush(RoceConn *conn);
bool roce_tcp_has_room(RoceConn *conn);
void *roce_tcp_peek(RoceConn *conn, size_t size);
void roce_tcp_consume(RoceConn *conn, size_t size);
void roce_tcp_watch(RoceConn *conn, bool wanted);

#endif
