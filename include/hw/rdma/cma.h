/*
 * The host's connection manager (CMA), through librdmacm
 *
 * In a file that includes this header, every function that begins with rdma_ is
 * librdmacm's. The lint checks that.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_CMA_H
#define HW_RDMA_CMA_H

#include <rdma/rdma_cma.h>
#include "hw/rdma/socket-address.h"
#include "qemu/main-loop.h"

typedef struct CmaLookup CmaLookup;

/* An ID cannot be destroyed until its event is acknowledged, so we copy it. */
typedef struct CmaEvent {
    struct rdma_cm_event event;
    void *context;      /* a copy, as the CM thread may destroy the ID */
    uint8_t private_data[UINT8_MAX];
} CmaEvent;

/* Each of these five sets errno if it fails. None of them waits. */
struct rdma_event_channel *cma_channel_new(IOHandler *on_event, void *opaque);
bool cma_event_take(struct rdma_event_channel *channel, CmaEvent *copy);
struct rdma_cm_id *cma_id_new(struct rdma_event_channel *channel,
                              void *context);
bool cma_listen(struct rdma_cm_id *id, const IpPort *address, int backlog);
bool cma_resolve(struct rdma_cm_id *id, const RdmaGid *from, const IpPort *to,
                 int timeout_ms);
/* Stop taking events. Any thread may then destroy the channel. */
void cma_channel_stop(struct rdma_event_channel *channel);

/*
 * Where ibacm runs, rdma_resolve_route() waits for ibacm's answer, which can
 * take seconds. So such calls are jobs of the CM thread, which runs jobs one at
 * a time and in order. A job must touch nothing of QEMU's.
 */
void cma_thread_run(void (*function)(void *opaque), void *opaque);

/*
 * The route comes as an event of the ID. If the call itself fails, the main
 * loop calls `failed` instead. *lookup is set for as long as the CM thread may
 * use the ID.
 */
void cma_lookup_start(CmaLookup **lookup, struct rdma_cm_id *id,
                      int timeout_ms,
                      void (*failed)(void *opaque, int error),
                      void *opaque);
/* Cancel `failed`. Only a job of the CM thread may then destroy the ID. */
void cma_lookup_abandon(CmaLookup **lookup);

#endif
