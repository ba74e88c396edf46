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
typedef struct CmaLookup CmaLookup;

/* The function must touch nothing of QEMU's. */
void cma_thread_run(void (*function)(void *opaque), void *opaque);

/*
 * The route comes as an event of the ID. If the call itself fails, the main
 * loop calls `failed` instead. *lookup is set for as long as the thread may use
 * the ID.
 */
void cma_lookup_start(CmaLookup **lookup, struct rdma_cm_id *id,
                      int timeout_ms,
                      void (*failed)(void *opaque, int error),
                      void *opaque);
/* Nothing more is heard of it. Only a job of the thread may destroy its ID. */
void cma_lookup_abandon(CmaLookup **lookup);

#endif
