/*
 * The RDMA carrier: what its two files share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_NET_RDMA_H
#define HW_RDMA_ROCE_NET_RDMA_H

#include "hw/rdma/cma.h"
#include "carrier.h"

/* No more empty messages can be under way than return all of the credits. */
#define ROCE_RDMA_EMPTY_MESSAGES \
    (ROCE_RDMA_CREDITS / ROCE_RDMA_CREDITS_RETURNED)

/* A slot is the buffer for one message. */
#define ROCE_RDMA_SEND_SLOTS ROCE_RDMA_CREDITS
#define ROCE_RDMA_RECV_SLOTS (ROCE_RDMA_CREDITS + ROCE_RDMA_EMPTY_MESSAGES)

typedef struct RoceRdmaMessage {
    uint32_t slot;
    uint32_t size;
} RoceRdmaMessage;

typedef struct RoceRdma {
    RoceConn conn;
    RoceGreeting own_greeting;
    struct rdma_event_channel *events;  /* NULL until a caller is answered */
    struct rdma_cm_id *id;
    CmaLookup *lookup;            /* while another thread uses `id` */
    uint8_t *slots;                     /* send slots come first */
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct ibv_comp_channel *completions;
    struct ibv_cq *cq;
    bool watched;
    bool armed;

    /* These count messages to send: completed <= posted <= filling. */
    uint32_t completed;
    uint32_t posted;
    uint32_t filling;
    uint32_t send_sizes[ROCE_RDMA_SEND_SLOTS];
    uint32_t credits;
    uint32_t credits_owed;
    uint32_t empty_messages_out;

    /* Messages that have come. The counters wrap: consumed <= arrived. */
    RoceRdmaMessage inbox[ROCE_RDMA_CREDITS];
    uint32_t consumed;
    uint32_t arrived;
    uint32_t offset;                    /* in the oldest message */
} RoceRdma;

static inline RoceRdma *roce_rdma_of(RoceConn *conn)
{
    return container_of(conn, RoceRdma, conn);
}

/* rdma-queue.c */
bool roce_rdma_fail(RoceRdma *r, int error, const char *what);
bool roce_rdma_queue_create(RoceRdma *r);
void roce_rdma_queue_destroy(RoceRdma *r);

void *roce_rdma_reserve(RoceConn *conn, size_t size);
void roce_rdma_flush(RoceConn *conn);
bool roce_rdma_has_room(RoceConn *conn);
void *roce_rdma_peek(RoceConn *conn, size_t size);
void roce_rdma_consume(RoceConn *conn, size_t size);
void roce_rdma_watch(RoceConn *conn, bool wanted);

#endif
