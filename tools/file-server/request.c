/*
 * Checking a request of FUSE, and choosing its function
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "server.h"

/* This is the version that brought virtiofs. */
#define MINOR_VERSION 31

void session_end(void)
{
    handles_close_all();
    nodes_forget_all();
}

static int op_init(Request *r)
{
    const struct fuse_init_in *in = r->arguments;
    struct fuse_init_out *out = reply_add(r, sizeof(*out));

    session_end();
    *out = (struct fuse_init_out) {
        .major = FUSE_KERNEL_VERSION,
        .minor = MINOR_VERSION,
        .max_readahead = in->max_readahead,
        .flags = in->flags & (FUSE_ASYNC_READ | FUSE_BIG_WRITES |
                              FUSE_POSIX_LOCKS | FUSE_FLOCK_LOCKS |
                              FUSE_AUTO_INVAL_DATA | FUSE_PARALLEL_DIROPS |
                              FUSE_MAX_PAGES),
        .max_write = MAX_DATA,
        .time_gran = 1,
        .max_pages = MAX_DATA / 4096,
    };
    return 0;
}

static int op_destroy(Request *r)
{
    session_end();
    return 0;
}

static int op_forget(Request *r)
{
    const struct fuse_forget_in *in = r->arguments;

    node_forget(r->header.nodeid, in->nlookup);
    return 0;
}

#define SIZE(type) sizeof(struct fuse_##type##_in)

/* What is left out gets ENOSYS, and the guest's kernel then does without it. */
static const struct {
    Operation *function;
    size_t arguments;
    int names;
    bool writes;
} operations[] = {
    [FUSE_INIT] = { op_init, 4 * sizeof(uint32_t) },
    [FUSE_DESTROY] = { op_destroy },
    [FUSE_FORGET] = { op_forget, SIZE(forget) },
    [FUSE_LOOKUP] = { op_lookup, 0, 1 },
    [FUSE_GETATTR] = { op_getattr },
    [FUSE_STATFS] = { op_statfs },
    [FUSE_READLINK] = { op_readlink },
    [FUSE_OPEN] = { op_open, SIZE(open) },
    [FUSE_OPENDIR] = { op_open, SIZE(open) },
    [FUSE_READ] = { op_read, SIZE(read) },
    [FUSE_READDIR] = { op_readdir, SIZE(read) },
    [FUSE_FLUSH] = { op_flush, SIZE(flush) },
    [FUSE_FSYNC] = { op_fsync, SIZE(fsync) },
    [FUSE_FSYNCDIR] = { op_fsync, SIZE(fsync) },
    [FUSE_RELEASE] = { op_release, SIZE(release) },
    [FUSE_RELEASEDIR] = { op_release, SIZE(release) },
    [FUSE_GETLK] = { op_getlk, SIZE(lk) },
    [FUSE_SETLK] = { op_setlk, SIZE(lk) },
    [FUSE_SETLKW] = { op_setlk, SIZE(lk) },

    [FUSE_SETATTR] = { op_setattr, SIZE(setattr), 0, true },
    [FUSE_WRITE] = { op_write, SIZE(write), 0, true },
    [FUSE_FALLOCATE] = { op_fallocate, SIZE(fallocate), 0, true },
    [FUSE_CREATE] = { op_create, SIZE(create), 1, true },
    [FUSE_MKNOD] = { op_mknod, SIZE(mknod), 1, true },
    [FUSE_MKDIR] = { op_mkdir, SIZE(mkdir), 1, true },
    [FUSE_SYMLINK] = { op_symlink, 0, 2, true },
    [FUSE_LINK] = { op_link, SIZE(link), 1, true },
    [FUSE_UNLINK] = { op_unlink, 0, 1, true },
    [FUSE_RMDIR] = { op_rmdir, 0, 1, true },
    [FUSE_RENAME] = { op_rename, SIZE(rename), 2, true },
    [FUSE_RENAME2] = { op_rename2, SIZE(rename2), 2, true },
};

static const void *take(Request *r, size_t size)
{
    const void *part = r->rest;

    if (size > r->rest_size) {
        return NULL;
    }
    r->rest += size;
    r->rest_size -= size;
    return part;
}

/* No name may lead out of its folder. */
static bool take_names(Request *r, int count)
{
    for (int i = 0; i < count; i++) {
        const char *name = take(r, strnlen((char *)r->rest, r->rest_size) + 1);
        bool is_target = r->header.opcode == FUSE_SYMLINK && i == 1;

        if (!name || (!is_target && (strchr(name, '/') || !strcmp(name, ".") ||
                                     !strcmp(name, "..")))) {
            return false;
        }
        r->names[i] = name;
    }
    return true;
}

static int carry_out(Request *r)
{
    uint32_t code = r->header.opcode;
    const Share *share;

    if (code >= G_N_ELEMENTS(operations) || !operations[code].function) {
        return -ENOSYS;
    }
    /* The guest names no node when it begins or ends. */
    r->node = node_by_id(r->header.nodeid ?: FUSE_ROOT_ID);
    if (!r->node) {
        return -ESTALE;
    }
    r->arguments = take(r, operations[code].arguments);
    if (!r->arguments || !take_names(r, operations[code].names)) {
        return -EINVAL;
    }
    share = r->node->share;
    if (operations[code].writes &&
        (!share || !share->writable || r->node->hidden)) {
        return -EROFS;
    }
    return operations[code].function(r);
}

size_t request_serve(const uint8_t *message, size_t size, uint8_t *reply)
{
    struct fuse_out_header *out = (struct fuse_out_header *)reply;
    Request r = {
        .rest = message, .rest_size = size, .reply = (uint8_t *)(out + 1),
    };
    const struct fuse_in_header *header = take(&r, sizeof(*header));
    int status = -EINVAL;

    if (header) {
        r.header = *header;
        status = carry_out(&r);
    }
    *out = (struct fuse_out_header) {
        .len = sizeof(*out) + (status ? 0 : r.reply_size),
        .error = status,
        .unique = r.header.unique,
    };
    return out->len;
}
