/*
 * A thread for the calls of librdmacm that can wait
 *
 * Where ibacm runs, rdma_resolve_route() asks it and waits for its answer,
 * which can take seconds. The thread does its jobs one at a time, in order.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_CM_THREAD_H
#define HW_RDMA_CM_THREAD_H

struct rdma_cm_id;
typedef struct RdmaRouteLookup RdmaRouteLookup;

/* The function must touch nothing of QEMU's. */
void rdma_cm_thread_run(void (*function)(void *opaque), void *opaque);

/*
 * The route comes as an event of the ID. If the call itself fails, the main
 * loop calls `failed` instead. *lookup is set for as long as the thread may use
 * the ID.
 */
void rdma_route_lookup_start(RdmaRouteLookup **lookup, struct rdma_cm_id *id,
                             int timeout_ms,
                             void (*failed)(void *opaque, int error),
                             void *opaque);
/* Nothing more is heard of it. Only a job of the thread may destroy its ID. */
void rdma_route_lookup_abandon(RdmaRouteLookup **lookup);

#endif
