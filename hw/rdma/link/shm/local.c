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

static void roce_shm_accept(void *opaque)
{
    RoceShm *shm = opaque;
    int fd = accept4(shm->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd >= 0) {
        roce_inbound_add(shm, fd);
    } else if (errno == EMFILE || errno == ENFILE) {
        /*
         * The listener would stay readable, so stop watching it for a while.
         * Peers in its backlog see no GID of ours, and use Ethernet.
         */
        trace_roce_local_refuse("out of file descriptors");
        qemu_set_fd_handler(shm->listener, NULL, NULL, NULL);
        timer_mod(shm->resume_timer, roce_now() + RESUME_NS);
    }
}

static void roce_shm_watch_listener(void *opaque)
{
    RoceShm *shm = opaque;

    qemu_set_fd_handler(shm->listener, roce_shm_accept, NULL, shm);
}

static bool roce_shm_publish(RoceShm *shm, Error **errp)
{
    RoceNic nic;

    if (shm->listener >= 0 || !roce_port_nic(&shm->links->port, &nic)) {
        return true;
    }
    shm->mac = nic.configured_mac;
    if (!roce_shm_listen(shm, errp)) {
        return false;
    }
    roce_shm_watch_listener(shm);
    return true;
}

static void roce_shm_withdraw(RoceShm *shm)
{
    if (shm->listener >= 0) {
        timer_del(shm->resume_timer);
        roce_shm_stop_listening(shm);
    }
    roce_inbound_close_all(shm);
    roce_outbound_close_all(shm);
}

static void roce_shm_running_changed(RoceLink *link)
{
    RoceShm *shm = roce_shm_of(link);
    Error *err = NULL;

    if (!shm->links->dev->vm_running) {
        roce_shm_withdraw(shm);
    } else if (!roce_shm_publish(shm, &err)) {
        /* A guest can bring us here at will, so we warn only once. */
        warn_report_once("using Ethernet alone: %s", error_get_pretty(err));
        error_free(err);
    }
}

static RoceTxQueue *roce_shm_queue_to(RoceLink *link, const RoceEnds *ends)
{
    RoceShm *shm = roce_shm_of(link);

    /* Multicast always goes by Ethernet, which also reaches local peers. */
    if (shm->listener < 0 || gid_is_multicast(ends->dgid) ||
        !roce_port_is_up(&shm->links->port)) {
        return NULL;
    }
    return roce_outbound_route(shm, ends->dgid, ends->dmac);
}

static void roce_shm_ram_removed(RAMBlockNotifier *notifier, void *hva,
                                 size_t size, size_t max_size)
{
    roce_outbound_forget_ram(container_of(notifier, RoceShm, ram_notifier),
                             hva);
}

static bool roce_shm_run(RoceLink *link)
{
    RoceShm *shm = roce_shm_of(link);
    bool more = roce_inbound_run_all(shm);

    roce_outbound_check_room(shm);
    return more;
}

static void roce_shm_close(RoceLink *link)
{
    RoceShm *shm = roce_shm_of(link);

    roce_shm_withdraw(shm);
    ram_block_notifier_remove(&shm->ram_notifier);
    timer_free(shm->resume_timer);
    close(shm->dir);
    g_free(shm);
}

static RoceLink *roce_shm_open(RoceLinks *links, Error **errp)
{
    Object *device = OBJECT(links->dev->qdev);
    const char *path = roce_link_option(device, "local-dir");
    RoceShm *shm;
    int dir;

    if (!path) {
        return NULL;
    }
    dir = roce_shm_dir_open(path, errp);
    if (dir < 0) {
        return NULL;
    }
    shm = g_new(RoceShm, 1);
    *shm = (RoceShm) {
        .links = links,
        .dir_path = path,
        .is_direct = roce_link_option_is_on(device, "local-direct"),
        .dir = dir,
        .listener = -1,
    };
    QTAILQ_INIT(&shm->inbound);
    shm->resume_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL,
                                     roce_shm_watch_listener, shm);
    shm->ram_notifier.ram_block_removed = roce_shm_ram_removed;
    ram_block_notifier_add(&shm->ram_notifier);

    /*
     * Publish now, so that a MAC which is taken fails the command line. The
     * destination of a migration must wait until the source has withdrawn.
     */
    if (!runstate_check(RUN_STATE_INMIGRATE) &&
        !roce_shm_publish(shm, errp)) {
        roce_shm_close(&shm->link);
        return NULL;
    }
    return &shm->link;
}

static const RoceLinkOption roce_shm_options[] = {
    { "local-dir", "Directory in which devices of one host meet, to exchange "
                   "RoCE traffic through shared memory" },
    { "local-direct", "Copy payloads straight from a local peer's RAM, which "
                      "lets each QEMU read all of it (default: off)", true },
    {}
};

static bool roce_shm_check_options(Object *device, bool has_adapter,
                                   Error **errp)
{
    bool has_dir = roce_link_option(device, "local-dir");

    if (has_dir && has_adapter) {
        error_setg(errp, "local-dir is for the built-in transport: drop it, or "
                   "drop ibdev");
        return false;
    }
    if (!has_dir && roce_link_option_is_on(device, "local-direct")) {
        error_setg(errp, "local-direct is for the local link: add "
                   "local-dir=DIR, or drop it");
        return false;
    }
    return true;
}

static const RoceLinkOps roce_shm_ops = {
    .rank = ROCE_RANK_ONE_HOST,
    .options = roce_shm_options,
    .check_options = roce_shm_check_options,
    .open = roce_shm_open,
    .close = roce_shm_close,
    .queue_to = roce_shm_queue_to,
    .explain = roce_outbound_explain,
    .describe = roce_outbound_describe,
    .run = roce_shm_run,
    .flush = roce_outbound_publish_all,
    .running_changed = roce_shm_running_changed,
    .gids_changed = roce_inbound_show_gids_to_all,
};

static void roce_shm_register(void)
{
    roce_link_register(&roce_shm_ops);
}

type_init(roce_shm_register)
