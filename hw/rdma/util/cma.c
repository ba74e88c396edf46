/*
 * A thread for the calls of librdmacm that can wait
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <rdma/rdma_cma.h>
#include "hw/rdma/cma.h"
#include "qemu/main-loop.h"

typedef struct RdmaCmJob {
    void (*function)(void *opaque);
    void *opaque;
} RdmaCmJob;

struct RdmaRouteLookup {
    RdmaRouteLookup **owner;    /* NULL once it has been abandoned */
    void (*failed)(void *opaque, int error);
    void *opaque;

    /* These are the thread's. */
    struct rdma_cm_id *id;
    int timeout_ms;
    int error;
};

static void *rdma_cm_thread(void *jobs)
{
    for (;;) {
        g_autofree RdmaCmJob *job = g_async_queue_pop(jobs);

        job->function(job->opaque);
    }
    return NULL;
}

/* One serves all devices, as librdmacm talks to ibacm under one lock. */
void rdma_cm_thread_run(void (*function)(void *opaque), void *opaque)
{
    static GAsyncQueue *jobs;
    RdmaCmJob job = { function, opaque };

    if (!jobs) {
        QemuThread thread;

        jobs = g_async_queue_new();
        qemu_thread_create(&thread, "pvrdma-cm", rdma_cm_thread, jobs,
                           QEMU_THREAD_DETACHED);
    }
    g_async_queue_push(jobs, g_memdup2(&job, sizeof(job)));
}

static void rdma_route_lookup_done(void *opaque)
{
    g_autofree RdmaRouteLookup *lookup = opaque;

    if (!lookup->owner) {
        return;
    }
    *lookup->owner = NULL;
    if (lookup->error) {
        lookup->failed(lookup->opaque, lookup->error);
    }
}

static void rdma_route_lookup_run(void *opaque)
{
    RdmaRouteLookup *lookup = opaque;

    if (qatomic_read(&lookup->owner) &&
        rdma_resolve_route(lookup->id, lookup->timeout_ms)) {
        lookup->error = errno;
    }
    aio_bh_schedule_oneshot(qemu_get_aio_context(), rdma_route_lookup_done,
                            lookup);
}

void rdma_route_lookup_start(RdmaRouteLookup **lookup, struct rdma_cm_id *id,
                             int timeout_ms,
                             void (*failed)(void *opaque, int error),
                             void *opaque)
{
    assert(!*lookup);
    *lookup = g_new(RdmaRouteLookup, 1);
    **lookup = (RdmaRouteLookup) { lookup, failed, opaque, id, timeout_ms };
    rdma_cm_thread_run(rdma_route_lookup_run, *lookup);
}

void rdma_route_lookup_abandon(RdmaRouteLookup **lookup)
{
    qatomic_set(&(*lookup)->owner, NULL);
    *lookup = NULL;
}
