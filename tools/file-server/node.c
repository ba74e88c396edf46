/*
 * The files that the guest knows, and what it is told of them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "server.h"
#include <linux/magic.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#define FOR_LONG_SECONDS 86400

/* The guest has its own, and the host's hold its processes' secrets. */
static const char *const private_paths[] = { "/dev", "/run" };
static struct stat private_folders[G_N_ELEMENTS(private_paths)];

static const GArray *shares;
static GHashTable *by_id, *by_key;
static Node top = { .id = FUSE_ROOT_ID, .type = S_IFDIR, .fd = -1 };

static void node_clear(void *opaque)
{
    Node *node = opaque;

    if (node->fd >= 0) {
        close(node->fd);
    }
    g_clear_pointer(&node->parent, node_release);
    g_free(node->key);
    g_free(node->name);
}

void node_release(Node *node)
{
    g_rc_box_release_full(node, node_clear);
}

void nodes_init(const GArray *all)
{
    shares = all;
    by_id = g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL,
                                  (GDestroyNotify)node_release);
    by_key = g_hash_table_new(g_str_hash, g_str_equal);
    for (int i = 0; i < G_N_ELEMENTS(private_paths); i++) {
        stat(private_paths[i], &private_folders[i]);
    }
}

void nodes_forget_all(void)
{
    g_hash_table_remove_all(by_key);
    g_hash_table_remove_all(by_id);
}

Node *node_by_id(uint64_t id)
{
    return id == FUSE_ROOT_ID ? &top : g_hash_table_lookup(by_id, &id);
}

void node_forget(uint64_t id, uint64_t lookups)
{
    Node *node = g_hash_table_lookup(by_id, &id);

    if (!node) {
        return;
    }
    node->lookups -= MIN(lookups, node->lookups);
    if (!node->lookups) {
        if (g_hash_table_lookup(by_key, node->key) == node) {
            g_hash_table_remove(by_key, node->key);
        }
        g_hash_table_remove(by_id, &id);
    }
}

const char *path_of(int fd)
{
    static char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return path;
}

static bool is_private(int fd, const struct stat *facts)
{
    struct statfs system;

    for (int i = 0; i < G_N_ELEMENTS(private_folders); i++) {
        if (is_same_file(facts, &private_folders[i])) {
            return true;
        }
    }
    /* These have no device, and can be mounted anywhere, as in a chroot. */
    return !major(facts->st_dev) && !fstatfs(fd, &system) &&
           (system.f_type == PROC_SUPER_MAGIC || system.f_type == SYSFS_MAGIC);
}

static Fd child_open(const Node *parent, const char *name)
{
    g_auto(Fd) folder = -1;
    struct stat facts;

    if (!parent->share || parent->hidden) {
        return -ENOENT;
    }
    folder = node_find(parent);
    if (folder < 0) {
        return folder;
    }
    /* The host can have put something else in the place of a path. */
    if (parent->parent && (fstat(folder, &facts) ||
                           is_private(folder, &facts))) {
        return -ENOENT;
    }
    return result_of(openat(folder, name, O_PATH | O_NOFOLLOW));
}

Fd node_find(const Node *node)
{
    return node->parent ? child_open(node->parent, node->name)
                        : result_of(dup(node->fd));
}

Fd node_open(const Node *node)
{
    return node->fd >= 0 ? result_of(dup(node->fd)) : node_find(node);
}

/* The guest sees one file system, where the host may have several. */
uint64_t inode_number(dev_t device, ino_t inode)
{
    static GArray *devices;
    uint64_t index = 0;

    devices = devices ?: g_array_new(false, false, sizeof(dev_t));
    while (index < devices->len &&
           g_array_index(devices, dev_t, index) != device) {
        index++;
    }
    if (index == devices->len) {
        g_array_append_val(devices, device);
    }
    return inode ^ index << 48;
}

static struct fuse_attr report(Request *r, Node *node, const struct stat *facts)
{
    /* Unless we are root, all that the guest's users make has to be ours. */
    bool is_callers = node->share && node->share->writable && geteuid() &&
                      facts->st_uid == geteuid();

    node->reported = *facts;
    return (struct fuse_attr) {
        .ino = inode_number(facts->st_dev, facts->st_ino),
        .size = facts->st_size,
        .blocks = facts->st_blocks,
        .atime = facts->st_atim.tv_sec,
        .atimensec = facts->st_atim.tv_nsec,
        .mtime = facts->st_mtim.tv_sec,
        .mtimensec = facts->st_mtim.tv_nsec,
        .ctime = facts->st_ctim.tv_sec,
        .ctimensec = facts->st_ctim.tv_nsec,
        .mode = facts->st_mode,
        .nlink = facts->st_nlink,
        .uid = is_callers ? r->header.uid : facts->st_uid,
        .gid = is_callers ? r->header.gid : facts->st_gid,
        .rdev = facts->st_rdev,
        .blksize = facts->st_blksize,
    };
}

/*
 * What another node has written must show at once. A change of the host's other
 * files shows when they are opened, and else within a second.
 */
static uint64_t attributes_last(const Node *node)
{
    if (node->share && node->share->writable) {
        return 0;
    }
    return node->type == S_IFREG ? 1 : FOR_LONG_SECONDS;
}

static const Share *share_named(const char *name)
{
    for (unsigned i = 0; i < shares->len; i++) {
        if (!strcmp(g_array_index(shares, Share, i).name, name)) {
            return &g_array_index(shares, Share, i);
        }
    }
    return NULL;
}

static bool node_can_stand_for(const Node *node, const struct stat *facts)
{
    struct stat open;

    if (node->type != (facts->st_mode & S_IFMT)) {
        return false;
    }
    return node->fd < 0 ||
           (!fstat(node->fd, &open) && is_same_file(&open, facts));
}

static Node *node_for(Node *parent, const Share *share, const char *name,
                      Fd *fd, const struct stat *facts)
{
    static uint64_t last_id = FUSE_ROOT_ID;
    g_autofree char *key = share->writable
        ? g_strdup_printf("%s %ju %ju", share->name, (uintmax_t)facts->st_dev,
                          (uintmax_t)facts->st_ino)
        : g_strdup_printf("%ju/%s", (uintmax_t)parent->id, name);
    Node *node = g_hash_table_lookup(by_key, key);

    if (node && node_can_stand_for(node, facts)) {
        return node;
    }
    node = g_rc_box_new(Node);
    *node = (Node) {
        .id = ++last_id,
        .key = g_steal_pointer(&key),
        .share = share,
        .type = facts->st_mode & S_IFMT,
        .hidden = (parent != &top || !share->writable) &&
                  is_private(*fd, facts),
        .fd = -1,
    };
    if (share->writable || parent == &top) {
        node->fd = *fd;
        *fd = -1;
    } else {
        node->parent = g_rc_box_acquire(parent);
        node->name = g_strdup(name);
    }
    g_hash_table_insert(by_id, &node->id, node);
    g_hash_table_replace(by_key, node->key, node);
    return node;
}

int node_look_up(Request *r, const char *name, Node **found)
{
    const Share *share = r->node->share ?: share_named(name);
    struct fuse_entry_out *entry;
    g_auto(Fd) fd = -1;
    struct stat facts;
    Node *node;

    if (!share) {
        return -ENOENT;
    }
    fd = r->node == &top ? result_of(dup(share->fd))
                         : child_open(r->node, name);
    if (fd < 0) {
        return fd;
    }
    if (fstat(fd, &facts)) {
        return -errno;
    }
    node = node_for(r->node, share, name, &fd, &facts);
    node->lookups++;
    entry = reply_add(r, sizeof(*entry));
    entry->nodeid = node->id;
    entry->entry_valid = share->writable && r->node != &top ? 0
                                                            : FOR_LONG_SECONDS;
    entry->attr_valid = attributes_last(node);
    entry->attr = report(r, node, &facts);
    if (found) {
        *found = node;
    }
    return 0;
}

int op_getattr(Request *r)
{
    struct stat facts = { .st_mode = S_IFDIR | 0755, .st_nlink = 2 };
    struct fuse_attr_out *out = reply_add(r, sizeof(*out));

    if (r->node != &top) {
        g_auto(Fd) fd = node_open(r->node);

        if (fd < 0) {
            return fd;
        }
        if (fstat(fd, &facts)) {
            return -errno;
        }
    }
    if ((facts.st_mode & S_IFMT) != r->node->type) {
        return -ESTALE;
    }
    out->attr_valid = attributes_last(r->node);
    out->attr = report(r, r->node, &facts);
    return 0;
}

int op_statfs(Request *r)
{
    struct fuse_statfs_out *out = reply_add(r, sizeof(*out));
    struct statfs system = { .f_bsize = 4096, .f_namelen = NAME_MAX };

    if (r->node != &top) {
        g_auto(Fd) fd = node_open(r->node);

        if (fd < 0) {
            return fd;
        }
        if (fstatfs(fd, &system)) {
            return -errno;
        }
    }
    out->st = (struct fuse_kstatfs) {
        .blocks = system.f_blocks,
        .bfree = system.f_bfree,
        .bavail = system.f_bavail,
        .files = system.f_files,
        .ffree = system.f_ffree,
        .bsize = system.f_bsize,
        .namelen = system.f_namelen,
        .frsize = system.f_frsize,
    };
    return 0;
}
