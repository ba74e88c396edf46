/*
 * Carriers: the connections between hosts that the host link can use
 *
 * A carrier exchanges two greetings, and then bytes in both directions. It
 * knows nothing of peers or tokens, and none of its calls waits.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_NET_CARRIER_H
#define HW_RDMA_ROCE_NET_CARRIER_H

#include "crypto/tlscreds.h"
#include "hw/rdma/socket-address.h"
#include "io/channel-tls.h"
#include "qapi/error.h"
#include "../abi.h"

typedef struct RoceCarrier RoceCarrier;
typedef struct RoceConn RoceConn;

/* Each carrier's own state for a connection begins with this. */
struct RoceConn {
    RoceCarrier *carrier;
    IpPort far;
    RoceGreeting greeting;  /* the far end's, once `greeted` is set */
    bool greeted;
    bool open;              /* it can carry records */
    char *failure;          /* once this is set, it can only be closed */
    bool handshake_has_failed;  /* the TLS handshake */

    /* Called from the main loop. The callback may close `conn`. */
    void (*notify)(RoceConn *conn);
    void *owner;
};

typedef struct RoceCarrierOps {
    /* This fills in the port of carrier->address, if that was 0. */
    bool (*listen)(RoceCarrier *carrier, Error **errp);
    /* All connections have been closed before this is called. */
    void (*stop)(RoceCarrier *carrier);

    /* Returns a connection, which may have failed already. */
    RoceConn *(*dial)(RoceCarrier *carrier, const IpPort *to,
                      const RoceGreeting *greeting);
    /* Accept a connection that has greeted us. */
    void (*answer)(RoceConn *conn, const RoceGreeting *greeting);
    void (*close)(RoceConn *conn);

    /* The rest are for an open connection, and never call `notify`. */

    /* Returns the place for the next bytes to send, or NULL with no room. */
    void *(*reserve)(RoceConn *conn, size_t size);
    void (*flush)(RoceConn *conn);
    /* Whether there is room for the largest record and some small ones */
    bool (*has_room)(RoceConn *conn);
    /* Returns the next bytes if that many have come, and else NULL. */
    void *(*peek)(RoceConn *conn, size_t size);
    void (*consume)(RoceConn *conn, size_t size);
    /*
     * Say whether `notify` is wanted for new bytes and new room, as it is at
     * first. After turning it back on, peek until NULL is returned.
     */
    void (*watch)(RoceConn *conn, bool wanted);
} RoceCarrierOps;

/* QEMU's credentials serve either clients or servers, and we are both. */
typedef struct RoceTls {
    QCryptoTLSCreds *client;
    QCryptoTLSCreds *server;
} RoceTls;

struct RoceCarrier {
    const RoceCarrierOps *ops;  /* NULL if the device has no such carrier */
    RoceCarrierKind kind;
    IpPort address;  /* our own, from which we also dial */
    RoceTls tls;
    bool listening;
    /* A caller has connected. The callback may close `conn`. */
    void (*arrived)(RoceConn *conn);
    /* The carrier has stopped listening, and its connections must be closed. */
    void (*lost)(RoceCarrier *carrier);
    void *owner;
    void *listener;             /* the carrier's own state */
};

/* Only the first cause is kept. */
#define roce_conn_fail(conn, ...) \
    ((conn)->failure = (conn)->failure ?: g_strdup_printf(__VA_ARGS__))

/* Explain why the host has refused to listen at the carrier's address. */
static inline void roce_listen_error(int error, Error **errp)
{
    if (error == EADDRINUSE) {
        error_setg(errp, "the port is in use: name another, or leave it out to "
                   "have one chosen");
    } else if (error == EADDRNOTAVAIL) {
        error_setg(errp, "this host has no such address: name one that "
                   "'ip address' lists");
    } else if (error == EACCES) {
        error_setg(errp, "the port needs privileges: name one above 1023, or "
                   "leave it out to have one chosen");
    } else {
        error_setg_errno(errp, error, "cannot listen");
    }
}

/* tls.c */
bool roce_tls_init(RoceTls *tls, const char *id, Error **errp);
void roce_tls_finalize(RoceTls *tls);

extern const RoceCarrierOps roce_tcp_ops;
extern const RoceCarrierOps roce_rdma_ops;

#endif
