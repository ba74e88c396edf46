/*
 * A thread for the calls of librdmacm that can wait
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <rdma/rdma_cma.h>
#include "hw/rdma/cma.h"
#include "qemu/main-loop.h"

typedef struct CmaJob {
    void (*function)(void *opaque);
    void *opaque;
} CmaJob;

struct CmaLookup {
    CmaLookup **owner;    /* NULL once it has been abandoned */
    void (*failed)(void *opaque, int error);
    void *opaque;

    /* These are the thread's. */
    struct rdma_cm_id *id;
    int timeout_ms;
    int error;
};

static void *cma_thread(void *jobs)
{
    for (;;) {
        g_autofree CmaJob *job = g_async_queue_pop(jobs);

        job->function(job->opaque);
    }
    return NULL;
}

/* One serves all devices, as librdmacm talks to ibacm under one lock. */
void cma_thread_run(void (*function)(void *opaque), void *opaque)
{
    static GAsyncQueue *jobs;
    CmaJob job = { function, opaque };

    if (!jobs) {
        QemuThread thread;

        jobs = g_async_queue_new();
        qemu_thread_create(&thread, "pvrdma-cm", cma_thread, jobs,
                           QEMU_THREAD_DETACHED);
    }
    g_async_queue_push(jobs, g_memdup2(&job, sizeof(job)));
}

static void cma_lookup_done(void *opaque)
{
    g_autofree CmaLookup *lookup = opaque;

    if (!lookup->owner) {
        return;
    }
    *lookup->owner = NULL;
    if (lookup->error) {
        lookup->failed(lookup->opaque, lookup->error);
    }
}

static void cma_lookup_run(void *opaque)
{
    CmaLookup *lookup = opaque;

    if (qatomic_read(&lookup->owner) &&
        rdma_resolve_route(lookup->id, lookup->timeout_ms)) {
        lookup->error = errno;
    }
    aio_bh_schedule_oneshot(qemu_get_aio_context(), cma_lookup_done,
                            lookup);
}

void cma_lookup_start(CmaLookup **lookup, struct rdma_cm_id *id,
                      int timeout_ms,
                      void (*failed)(void *opaque, int error),
                      void *opaque)
{
    assert(!*lookup);
    *lookup = g_new(CmaLookup, 1);
    **lookup = (CmaLookup) { lookup, failed, opaque, id, timeout_ms };
    cma_thread_run(cma_lookup_run, *lookup);
}

void cma_lookup_abandon(CmaLookup **lookup)
{
    qatomic_set(&(*lookup)->owner, NULL);
    *lookup = NULL;
}
