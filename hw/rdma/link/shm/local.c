/*
 * The local link: shared memory to devices on the same host
 *
 * A device is published in the directory only while its VM runs, since the two
 * ends of a migration have one MAC.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "local.h"

#define RESUME_NS NANOSECONDS_PER_SECOND

static RoceLocal *roce_local_of(RoceLink *link)
{
    return container_of(link, RoceLocal, link);
}

static void roce_local_accept(void *opaque)
{
    RoceLocal *local = opaque;
    int fd = accept4(local->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd >= 0) {
        roce_inbound_add(local, fd);
    } else if (errno == EMFILE || errno == ENFILE) {
        /*
         * The listener would stay readable, so stop watching it for a while.
         * Peers that wait there see no GID of ours, and use Ethernet.
         */
        trace_roce_local_refuse("out of file descriptors");
        qemu_set_fd_handler(local->listener, NULL, NULL, NULL);
        timer_mod(local->resume_timer, roce_now() + RESUME_NS);
    }
}

static void roce_local_watch_listener(void *opaque)
{
    RoceLocal *local = opaque;

    qemu_set_fd_handler(local->listener, roce_local_accept, NULL, local);
}

static bool roce_local_publish(RoceLocal *local, Error **errp)
{
    RoceNic nic;

    if (local->listener >= 0 || !roce_port_nic(&local->links->port, &nic)) {
        return true;
    }
    local->mac = nic.configured_mac;
    if (!roce_local_listen(local, errp)) {
        return false;
    }
    roce_local_watch_listener(local);
    return true;
}

static void roce_local_withdraw(RoceLocal *local)
{
    if (local->listener >= 0) {
        timer_del(local->resume_timer);
        roce_local_stop_listening(local);
    }
    roce_inbound_close_all(local);
    roce_outbound_close_all(local);
}

static void roce_local_running_changed(RoceLink *link)
{
    RoceLocal *local = roce_local_of(link);
    Error *err = NULL;

    if (!local->links->dev->vm_running) {
        roce_local_withdraw(local);
    } else if (!roce_local_publish(local, &err)) {
        /* A guest can bring us here at will, so we warn only once. */
        warn_report_once("using Ethernet alone: %s", error_get_pretty(err));
        error_free(err);
    }
}

static RoceTxQueue *roce_local_queue_to(RoceLink *link, const RoceEnds *ends)
{
    RoceLocal *local = roce_local_of(link);

    /* Multicast always goes by Ethernet, which also reaches local peers. */
    if (local->listener < 0 || rdma_gid_is_multicast(ends->dgid) ||
        !roce_port_is_up(&local->links->port)) {
        return NULL;
    }
    return roce_outbound_route(local, ends->dgid, ends->dmac);
}

static bool roce_local_explain(RoceLink *link, const RoceEnds *ends,
                               RdmaPathInfo *path)
{
    return roce_outbound_explain(roce_local_of(link), ends, path);
}

static void roce_local_recall(RoceLink *link, const void *user)
{
    roce_outbound_recall_all(roce_local_of(link), user);
}

static void roce_local_ram_removed(RAMBlockNotifier *notifier, void *host,
                                   size_t size, size_t max_size)
{
    roce_outbound_forget_ram(container_of(notifier, RoceLocal, ram_notifier),
                             host);
}

static bool roce_local_run(RoceLink *link)
{
    RoceLocal *local = roce_local_of(link);
    bool more = roce_inbound_run_all(local);

    roce_outbound_check_room(local);
    return more;
}

static void roce_local_flush(RoceLink *link)
{
    roce_outbound_publish_all(roce_local_of(link));
}

static void roce_local_describe(RoceLink *link, RdmaLinkInfoList **list)
{
    roce_outbound_describe(roce_local_of(link), list);
}

static void roce_local_gids_changed(RoceLink *link)
{
    roce_inbound_show_gids_to_all(roce_local_of(link));
}

static void roce_local_close(RoceLink *link)
{
    RoceLocal *local = roce_local_of(link);

    roce_local_withdraw(local);
    ram_block_notifier_remove(&local->ram_notifier);
    timer_free(local->resume_timer);
    close(local->dir);
    g_free(local);
}

static RoceLink *roce_local_open(RoceLinks *links, Error **errp)
{
    RoceLocal *local;
    int dir;

    if (!links->config->local_dir) {
        return NULL;
    }
    dir = roce_local_dir_open(links->config->local_dir, errp);
    if (dir < 0) {
        return NULL;
    }
    local = g_new(RoceLocal, 1);
    *local = (RoceLocal) { .links = links, .dir = dir, .listener = -1 };
    QTAILQ_INIT(&local->inbound);
    local->resume_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL,
                                       roce_local_watch_listener, local);
    local->ram_notifier.ram_block_removed = roce_local_ram_removed;
    ram_block_notifier_add(&local->ram_notifier);

    /*
     * Publish now, so that a MAC which is taken fails the command line. The
     * destination of a migration must wait until the source has withdrawn.
     */
    if (!runstate_check(RUN_STATE_INMIGRATE) &&
        !roce_local_publish(local, errp)) {
        roce_local_close(&local->link);
        return NULL;
    }
    return &local->link;
}

static const RoceLinkOps roce_local_ops = {
    .rank = ROCE_RANK_LOCAL,
    .open = roce_local_open,
    .close = roce_local_close,
    .queue_to = roce_local_queue_to,
    .explain = roce_local_explain,
    .describe = roce_local_describe,
    .run = roce_local_run,
    .flush = roce_local_flush,
    .recall = roce_local_recall,
    .running_changed = roce_local_running_changed,
    .gids_changed = roce_local_gids_changed,
};

static void roce_local_register(void)
{
    roce_link_register(&roce_local_ops);
}

type_init(roce_local_register)
