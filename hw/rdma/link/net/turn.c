/*
 * The host link's work in a turn
 *
 * The main loop watches each connection, and makes a path busy when it has
 * something. While the guest polls, a few lively paths are polled in its turns
 * instead, so that no other thread need wake. wake.h has the reasons.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net.h"

/* Each costs a system call in every turn. */
#define MAX_POLLED 4

static bool roce_path_should_be_polled(const RocePath *path)
{
    RoceHost *host = path->peer->host;

    if (rdma_wake_state(host->links->dev) != RDMA_WAKE_POLLING ||
        !path->lively_ticks || path->one_sided_ticks) {
        return false;
    }
    return path->polled || host->num_polled < MAX_POLLED;
}

bool roce_paths_receive(RoceHost *host)
{
    /* A guest that posts work must not wait for a system call that looks. */
    bool look = !rdma_wake_poll_is_coming(host->links->dev);
    bool more = false;
    RocePath *path;

    QTAILQ_FOREACH(path, &host->busy, busy) {
        if (path->unread || (path->polled && look)) {
            roce_path_set_polled(path, roce_path_should_be_polled(path));
            path->unread = roce_path_receive(path);
            more |= path->unread;
        }
    }
    /* The first may have used the whole budget, so another leads next time. */
    if (more) {
        path = QTAILQ_FIRST(&host->busy);
        QTAILQ_REMOVE(&host->busy, path, busy);
        QTAILQ_INSERT_TAIL(&host->busy, path, busy);
    }
    return more;
}

static void roce_path_flush(RocePath *path)
{
    const RoceCarrierOps *ops = path->carrier->ops;

    /* A path that is polled is sure of another turn. */
    if (path->polled && path->turns_to_flush) {
        path->turns_to_flush--;
    } else {
        ops->flush(path->conn);
        path->unflushed = false;
    }
    if (path->conn->failure) {
        roce_path_close(path, path->conn->failure);
        return;
    }
    if (path->queue.full && ops->has_room(path->conn)) {
        roce_tx_queue_set_full(&path->queue, false);
    }
    if (!path->unread && !path->polled) {
        QTAILQ_REMOVE(&path->peer->host->busy, path, busy);
    }
}

void roce_paths_flush(RoceHost *host)
{
    RocePath *path, *next;

    QTAILQ_FOREACH_SAFE(path, &host->busy, busy, next) {
        roce_path_flush(path);
    }
    if (!QTAILQ_EMPTY(&host->busy)) {
        rdma_wake_keep_looking(host->links->dev);
    }
}
