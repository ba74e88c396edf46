/*
 * Making, finding and removing names
 *
 * All but the first two work only in a writable share, whose nodes have an fd.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "server.h"

/* On the host, such a file would give its owner's rights to whoever ran it. */
#define SET_ID (S_ISUID | S_ISGID)

int op_lookup(Request *r)
{
    return node_look_up(r, r->names[0], NULL);
}

int op_readlink(Request *r)
{
    g_auto(Fd) fd = node_open(r->node);
    long length;

    if (fd < 0) {
        return fd;
    }
    length = result_of(readlinkat(fd, "", (char *)r->reply, PATH_MAX));
    r->reply_size = MAX(length, 0);
    return MIN(length, 0);
}

/*
 * The guest's root is the lab's user. Its other users keep their numbers where
 * the host allows that.
 */
static void give_to_caller(Request *r)
{
    if (r->header.uid &&
        fchownat(r->node->fd, r->names[0], r->header.uid, r->header.gid,
                 AT_SYMLINK_NOFOLLOW)) {
        return;
    }
}

static int reply_with_new_name(Request *r, int status)
{
    if (status) {
        return -errno;
    }
    give_to_caller(r);
    return node_look_up(r, r->names[0], NULL);
}

int file_create(Request *r, int flags, mode_t mode)
{
    int fd = result_of(openat(r->node->fd, r->names[0],
                              flags | O_CREAT | O_EXCL,
                              mode & ALLPERMS & ~SET_ID));

    if (fd >= 0) {
        give_to_caller(r);
    }
    return fd;
}

/* Linux does this at a write, but not for root. */
int file_drop_set_id(int fd)
{
    struct stat facts;

    if (fstat(fd, &facts)) {
        return -errno;
    }
    if (!(facts.st_mode & SET_ID) || geteuid()) {
        return 0;
    }
    return result_of(fchmod(fd, facts.st_mode & ALLPERMS & ~SET_ID));
}

int op_symlink(Request *r)
{
    return reply_with_new_name(r, symlinkat(r->names[1], r->node->fd,
                                            r->names[0]));
}

int op_mknod(Request *r)
{
    const struct fuse_mknod_in *in = r->arguments;

    if (!S_ISREG(in->mode) && !S_ISFIFO(in->mode) && !S_ISSOCK(in->mode)) {
        return -EPERM;
    }
    return reply_with_new_name(r, mknodat(r->node->fd, r->names[0],
                                          in->mode & ~SET_ID, 0));
}

int op_mkdir(Request *r)
{
    const struct fuse_mkdir_in *in = r->arguments;

    return reply_with_new_name(r, mkdirat(r->node->fd, r->names[0], in->mode));
}

int op_unlink(Request *r)
{
    return result_of(unlinkat(r->node->fd, r->names[0], 0));
}

int op_rmdir(Request *r)
{
    return result_of(unlinkat(r->node->fd, r->names[0], AT_REMOVEDIR));
}

/* Returns NULL unless it is in the request's share, and so writable too. */
static Node *neighbour(Request *r, uint64_t id)
{
    Node *node = node_by_id(id);

    return node && node->share == r->node->share && !node->hidden ? node : NULL;
}

static int move(Request *r, uint64_t folder_id, unsigned flags)
{
    Node *folder = neighbour(r, folder_id);

    if (!folder) {
        return -EXDEV;
    }
    /* The third flag would leave a device behind. */
    if (flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE)) {
        return -EINVAL;
    }
    return result_of(renameat2(r->node->fd, r->names[0], folder->fd,
                               r->names[1], flags));
}

int op_rename(Request *r)
{
    const struct fuse_rename_in *in = r->arguments;

    return move(r, in->newdir, 0);
}

int op_rename2(Request *r)
{
    const struct fuse_rename2_in *in = r->arguments;

    return move(r, in->newdir, in->flags);
}

int op_link(Request *r)
{
    const struct fuse_link_in *in = r->arguments;
    Node *file = neighbour(r, in->oldnodeid);

    if (!file) {
        return -EXDEV;
    }
    if (linkat(AT_FDCWD, path_of(file->fd), r->node->fd, r->names[0],
               AT_SYMLINK_FOLLOW)) {
        return -errno;
    }
    return node_look_up(r, r->names[0], NULL);
}
