/*
 * Locks, which the host's kernel keeps, so that they hold between nodes
 *
 * A lock of flock() belongs to an open file, here as in the guest. A record
 * lock belongs to a process, for which we open the file once more.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "server.h"
#include <sys/file.h>

typedef struct Locker {
    const Handle *handle;   /* by which it first took a lock */
    uint64_t owner;
    int fd;
} Locker;

static GList *lockers;

static Locker *locker_of(const Node *node, uint64_t owner)
{
    for (GList *item = lockers; item; item = item->next) {
        Locker *locker = item->data;

        if (locker->handle->node == node && locker->owner == owner) {
            return locker;
        }
    }
    return NULL;
}

static void locker_end(Locker *locker)
{
    lockers = g_list_remove(lockers, locker);
    close(locker->fd);
    g_free(locker);
}

static int locker_fd(const Handle *handle, uint64_t owner)
{
    Locker *locker = locker_of(handle->node, owner);
    int fd = -1;

    if (locker) {
        return locker->fd;
    }
    /* The process may go on to lock by a handle of the other kind. */
    if (handle->node->share->writable) {
        fd = open(path_of(handle->fd), O_RDWR);
    }
    if (fd < 0) {
        fd = open(path_of(handle->fd), fcntl(handle->fd, F_GETFL) & O_ACCMODE);
    }
    if (fd < 0) {
        return -ENOLCK;
    }
    locker = g_new(Locker, 1);
    *locker = (Locker) { handle, owner, fd };
    lockers = g_list_prepend(lockers, locker);
    return fd;
}

static struct flock range_of(const struct fuse_file_lock *lock)
{
    return (struct flock) {
        .l_type = lock->type,
        .l_start = lock->start,
        .l_len = lock->end >= INT64_MAX ? 0 : lock->end - lock->start + 1,
    };
}

int lock_set(Handle *handle, const struct fuse_lk_in *lock)
{
    struct flock range = range_of(&lock->lk);
    int fd;

    if (lock->lk_flags & FUSE_LK_FLOCK) {
        int kind = range.l_type == F_RDLCK ? LOCK_SH :
                   range.l_type == F_WRLCK ? LOCK_EX : LOCK_UN;

        return result_of(flock(handle->fd, kind | LOCK_NB));
    }
    fd = locker_fd(handle, lock->owner);
    return fd < 0 ? fd : result_of(fcntl(fd, F_OFD_SETLK, &range));
}

int lock_get(Handle *handle, const struct fuse_lk_in *lock,
             struct fuse_file_lock *conflict)
{
    Locker *locker = locker_of(handle->node, lock->owner);
    struct flock range = range_of(&lock->lk);

    if (fcntl(locker ? locker->fd : handle->fd, F_OFD_GETLK, &range)) {
        return -errno;
    }
    *conflict = (struct fuse_file_lock) {
        .type = range.l_type,
        .start = range.l_start,
        .end = range.l_len ? range.l_start + range.l_len - 1 : INT64_MAX,
    };
    return 0;
}

void locks_end_of_owner(const Node *node, uint64_t owner)
{
    Locker *locker = locker_of(node, owner);

    if (locker) {
        locker_end(locker);
    }
}

/* These are the guest's own locks of open files, which no close() has ended. */
void locks_end_of_handle(const Handle *handle)
{
    GList *next;

    for (GList *item = lockers; item; item = next) {
        next = item->next;
        if (((Locker *)item->data)->handle == handle) {
            locker_end(item->data);
        }
    }
}
