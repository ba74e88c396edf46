/*
 * Open files and folders
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "server.h"
#include <dirent.h>

static GHashTable *handles;

static void handle_free(void *opaque)
{
    Handle *handle = opaque;
    Node *node = handle->node;

    locks_end_of_handle(handle);
    close(handle->fd);
    node->appenders -= handle->is_appender;
    if (handle->is_mapper) {
        mapping_end(node);
    }
    if (!--node->handles && node->parent && node->fd >= 0) {
        close(node->fd);
        node->fd = -1;
    }
    node_release(node);
    g_free(handle);
}

void handles_init(void)
{
    handles = g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL,
                                    handle_free);
}

void handles_close_all(void)
{
    g_hash_table_remove_all(handles);
}

static Handle *reply_with_handle(Request *r, Node *node, int fd, uint32_t flags)
{
    static uint64_t last_id;
    struct fuse_open_out *out = reply_add(r, sizeof(*out));
    Handle *handle = g_new(Handle, 1);

    *handle = (Handle) { ++last_id, g_rc_box_acquire(node), fd };
    node->handles++;
    g_hash_table_insert(handles, &handle->id, handle);
    *out = (struct fuse_open_out) { .fh = handle->id, .open_flags = flags };
    return handle;
}

/*
 * The guest drops its pages of the file at each open. It would cut an append at
 * their edges, where another node's could come between, so appends go past
 * them. That is safe only while no mapping can write those pages back.
 */
static void reply_with_writable(Request *r, Node *node, int fd, int flags)
{
    bool only_appends = (flags & (O_ACCMODE | O_APPEND)) ==
                        (O_WRONLY | O_APPEND);
    bool could_map = (flags & O_ACCMODE) == O_RDWR;
    bool is_appender = only_appends && !node->mappers;
    bool is_mapper = could_map && !node->appenders && mapping_allow(node);
    /* A guest refuses a shared mapping of a file that goes past its pages. */
    bool is_direct = is_appender || (could_map && !is_mapper);
    Handle *handle = reply_with_handle(r, node, fd,
                                       is_direct ? FOPEN_DIRECT_IO : 0);

    handle->is_appender = is_appender;
    handle->is_mapper = is_mapper;
    node->appenders += is_appender;
}

static Handle *handle_by_id(Request *r, uint64_t id)
{
    Handle *handle = g_hash_table_lookup(handles, &id);

    return handle && handle->node == r->node ? handle : NULL;
}

/* The arguments of each request to an open file begin with its handle. */
static Handle *handle_of(Request *r)
{
    return handle_by_id(r, *(const uint64_t *)r->arguments);
}

static int fd_of(Request *r)
{
    Handle *handle = handle_of(r);

    return handle ? handle->fd : -1;
}

static bool is_unchanged(const struct stat *a, const struct stat *b)
{
    return is_same_file(a, b) && a->st_size == b->st_size &&
           !memcmp(&a->st_ctim, &b->st_ctim, sizeof(a->st_ctim));
}

/* Opening a device or a pipe of the host's would be more than reading it. */
static int reopen(int file, int flags, struct stat *facts)
{
    if (fstat(file, facts)) {
        return -errno;
    }
    if (!S_ISREG(facts->st_mode) && !S_ISDIR(facts->st_mode)) {
        return -EACCES;
    }
    return result_of(open(path_of(file), flags & (O_ACCMODE | O_TRUNC)));
}

static int open_writable(Request *r, Node *node, int flags)
{
    struct stat facts;
    int fd = reopen(node->fd, flags, &facts), status = 0;

    if (fd < 0) {
        return fd;
    }
    if (flags & O_ACCMODE) {
        status = file_drop_set_id(fd);
    }
    if (status) {
        close(fd);
    } else {
        reply_with_writable(r, node, fd, flags);
    }
    return status;
}

/*
 * A program that the host has rebuilt must not run in its old form. ESTALE
 * makes the guest look the name up again, and then try once more.
 */
static int open_path(Request *r, Node *node)
{
    g_auto(Fd) file = node_find(node);
    struct stat facts;
    int fd = file < 0 ? file : reopen(file, O_RDONLY, &facts);
    bool is_cached;

    if (fd < 0) {
        return fd;
    }
    if (node->type == S_IFDIR && S_ISDIR(facts.st_mode)) {
        reply_with_handle(r, node, fd, 0);
        return 0;
    }
    /* A file that is being written will have changed again by then. */
    if (!is_unchanged(&facts, &node->reported) &&
        !(node->was_stale && is_same_file(&facts, &node->reported))) {
        node->was_stale = true;
        close(fd);
        return -ESTALE;
    }
    node->was_stale = false;
    if (node->fd < 0) {
        node->fd = file;
        file = -1;
    }
    is_cached = is_unchanged(&facts, &node->cached);
    node->cached = facts;
    reply_with_handle(r, node, fd, is_cached ? FOPEN_KEEP_CACHE : 0);
    return 0;
}

int op_open(Request *r)
{
    const struct fuse_open_in *in = r->arguments;
    Node *node = r->node;

    if (!node->share || node->hidden) {
        /* With no handle, a folder has no entries. */
        reply_add(r, sizeof(struct fuse_open_out));
        return node->type == S_IFDIR ? 0 : -EACCES;
    }
    if (node->share->writable) {
        return open_writable(r, node, in->flags & ~O_TRUNC);
    }
    return in->flags & O_ACCMODE ? -EROFS : open_path(r, node);
}

int op_create(Request *r)
{
    const struct fuse_create_in *in = r->arguments;
    int fd = file_create(r, in->flags & O_ACCMODE, in->mode), status;
    Node *node;

    /* Another node may have made the file since this one looked for it. */
    if (fd < 0 && (fd != -EEXIST || in->flags & O_EXCL)) {
        return fd;
    }
    status = node_look_up(r, r->names[0], &node);
    if (status) {
        close(fd);
        return status;
    }
    if (fd >= 0) {
        reply_with_writable(r, node, fd, in->flags);
        return 0;
    }
    status = node->type != S_IFREG || node->hidden
             ? -ESTALE : open_writable(r, node, in->flags);
    if (status) {
        node_forget(node->id, 1);
    }
    return status;
}

int op_read(Request *r)
{
    const struct fuse_read_in *in = r->arguments;
    long length = result_of(pread(fd_of(r), r->reply, MIN(in->size, MAX_DATA),
                                  in->offset));

    r->reply_size = MAX(length, 0);
    return MIN(length, 0);
}

int op_write(Request *r)
{
    const struct fuse_write_in *in = r->arguments;
    struct fuse_write_out *out = reply_add(r, sizeof(*out));
    /* The guest's idea of the file's end may miss what another node wrote. */
    bool appends = in->flags & O_APPEND &&
                   !(in->write_flags & FUSE_WRITE_CACHE);
    Handle *handle = handle_of(r);

    if (!handle || in->size > r->rest_size) {
        return -EINVAL;
    }
    if (appends != handle->appends &&
        fcntl(handle->fd, F_SETFL, appends ? O_APPEND : 0)) {
        return -errno;
    }
    handle->appends = appends;
    /* The guest would take a short write of a mapped page for a whole one. */
    while (out->size < in->size) {
        ssize_t length = pwrite(handle->fd, r->rest + out->size,
                                in->size - out->size, in->offset + out->size);

        if (length < 0) {
            return -errno;
        }
        out->size += length;
    }
    return 0;
}

int op_readdir(Request *r)
{
    const struct fuse_read_in *in = r->arguments;
    size_t room = MIN(in->size, MAX_DATA);
    g_autofree char *entries = g_malloc(room);
    int fd = fd_of(r);
    ssize_t length;

    if (!in->fh) {
        return 0;
    }
    length = lseek(fd, in->offset, SEEK_SET) < 0
             ? -1 : getdents64(fd, entries, room);
    if (length < 0) {
        return -errno;
    }
    for (char *at = entries; at < entries + length;) {
        struct dirent64 *host = (struct dirent64 *)at;
        size_t letters = strlen(host->d_name);
        size_t size = FUSE_DIRENT_ALIGN(FUSE_NAME_OFFSET + letters);
        struct fuse_dirent *entry;

        if (r->reply_size + size > room) {
            break;
        }
        entry = reply_add(r, size);
        entry->ino = inode_number(r->node->reported.st_dev, host->d_ino);
        entry->off = host->d_off;
        entry->namelen = letters;
        entry->type = host->d_type;
        memcpy(entry->name, host->d_name, letters);
        at += host->d_reclen;
    }
    return 0;
}

int op_flush(Request *r)
{
    const struct fuse_flush_in *in = r->arguments;

    locks_end_of_owner(r->node, in->lock_owner);
    /* A host's NFS reports a failed write only when the file is closed. */
    return result_of(close(dup(fd_of(r))));
}

int op_fsync(Request *r)
{
    return result_of(fsync(fd_of(r)));
}

int op_fallocate(Request *r)
{
    const struct fuse_fallocate_in *in = r->arguments;

    return result_of(fallocate(fd_of(r), in->mode, in->offset, in->length));
}

int op_release(Request *r)
{
    Handle *handle = handle_of(r);

    if (handle) {
        g_hash_table_remove(handles, &handle->id);
    }
    return 0;
}

static int set_mode(const Node *node, mode_t mode)
{
    mode_t set_id = node->type == S_IFDIR ? 0 : S_ISUID | S_ISGID;
    struct stat facts;

    if (fstat(node->fd, &facts)) {
        return -errno;
    }
    if (node->type == S_IFLNK || mode & set_id & ~facts.st_mode) {
        return -EPERM;
    }
    return result_of(chmod(path_of(node->fd), mode & ALLPERMS));
}

/* Programs that find themselves root give files away, and we may not be. */
static int set_owner(const Node *node, const struct fuse_setattr_in *in)
{
    int status = result_of(fchownat(node->fd, "",
                                    in->valid & FATTR_UID ? in->uid : -1,
                                    in->valid & FATTR_GID ? in->gid : -1,
                                    AT_EMPTY_PATH));

    return status == -EPERM || status == -EINVAL ? 0 : status;
}

static int set_size(Request *r, const struct fuse_setattr_in *in)
{
    Handle *handle = in->valid & FATTR_FH ? handle_by_id(r, in->fh) : NULL;
    struct stat facts;
    g_auto(Fd) fd = handle ? result_of(dup(handle->fd))
                           : reopen(r->node->fd, O_WRONLY, &facts);

    if (fd < 0) {
        return fd;
    }
    return result_of(ftruncate(fd, in->size)) ?: file_drop_set_id(fd);
}

static struct timespec time_to_set(bool is_given, bool is_now, uint64_t seconds,
                                   uint32_t ns)
{
    return (struct timespec) {
        seconds, !is_given ? UTIME_OMIT : is_now ? UTIME_NOW : ns,
    };
}

int op_setattr(Request *r)
{
    const struct fuse_setattr_in *in = r->arguments;
    struct timespec times[] = {
        time_to_set(in->valid & FATTR_ATIME, in->valid & FATTR_ATIME_NOW,
                    in->atime, in->atimensec),
        time_to_set(in->valid & FATTR_MTIME, in->valid & FATTR_MTIME_NOW,
                    in->mtime, in->mtimensec),
    };
    int status = 0;

    if (in->valid & (FATTR_UID | FATTR_GID)) {
        status = set_owner(r->node, in);
    }
    if (!status && in->valid & FATTR_MODE) {
        status = set_mode(r->node, in->mode);
    }
    if (!status && in->valid & FATTR_SIZE) {
        status = set_size(r, in);
    }
    if (!status && in->valid & (FATTR_ATIME | FATTR_MTIME)) {
        status = result_of(utimensat(AT_FDCWD, path_of(r->node->fd), times, 0));
    }
    return status ?: op_getattr(r);
}

int op_getlk(Request *r)
{
    struct fuse_lk_out *out = reply_add(r, sizeof(*out));
    Handle *handle = handle_of(r);

    return handle ? lock_get(handle, r->arguments, &out->lk) : -EBADF;
}

int op_setlk(Request *r)
{
    Handle *handle = handle_of(r);

    return handle ? lock_set(handle, r->arguments) : -EBADF;
}
