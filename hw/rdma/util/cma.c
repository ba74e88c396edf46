/*
 * The host's connection manager (CMA), through librdmacm
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <glib-unix.h>
#include "hw/rdma/cma.h"

typedef struct CmaJob {
    void (*function)(void *opaque);
    void *opaque;
} CmaJob;

struct CmaLookup {
    CmaLookup **owner;    /* NULL once the lookup is abandoned */
    void (*failed)(void *opaque, int error);
    void *opaque;

    /* The CM thread uses the fields below. */
    struct rdma_cm_id *id;
    int timeout_ms;
    int error;
};

struct rdma_event_channel *cma_channel_new(IOHandler *on_event, void *opaque)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();

    if (channel) {
        g_unix_set_fd_nonblocking(channel->fd, true, NULL);
        qemu_set_fd_handler(channel->fd, on_event, NULL, opaque);
    }
    return channel;
}

void cma_channel_stop(struct rdma_event_channel *channel)
{
    qemu_set_fd_handler(channel->fd, NULL, NULL, NULL);
}

bool cma_event_take(struct rdma_event_channel *channel, CmaEvent *copy)
{
    struct rdma_cm_event *event;
    struct rdma_conn_param *param = &copy->event.param.conn;

    if (rdma_get_cm_event(channel, &event)) {
        return false;
    }
    *copy = (CmaEvent) { *event, event->id->context };
    if (param->private_data) {
        memcpy(copy->private_data, param->private_data,
               param->private_data_len);
    }
    param->private_data = copy->private_data;
    rdma_ack_cm_event(event);
    return true;
}

struct rdma_cm_id *cma_id_new(struct rdma_event_channel *channel, void *context)
{
    struct rdma_cm_id *id;

    return rdma_create_id(channel, &id, context, RDMA_PS_TCP) ? NULL : id;
}

bool cma_listen(struct rdma_cm_id *id, const IpPort *address, int backlog)
{
    IpSockaddr own = ip_port_sockaddr(address);

    return !rdma_bind_addr(id, &own.any) && !rdma_listen(id, backlog);
}

bool cma_resolve(struct rdma_cm_id *id, const RdmaGid *from, const IpPort *to,
                 int timeout_ms)
{
    IpSockaddr own = ip_port_sockaddr(&(IpPort) { *from });
    IpSockaddr far = ip_port_sockaddr(to);

    return !rdma_resolve_addr(id, &own.any, &far.any, timeout_ms);
}

static void *cma_thread(void *jobs)
{
    for (;;) {
        g_autofree CmaJob *job = g_async_queue_pop(jobs);

        job->function(job->opaque);
    }
    return NULL;
}

/* One thread serves all devices, as librdmacm talks to ibacm under one lock. */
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
