/*
 * pvrdma-files: gives one guest of a lab the host's folders, by virtiofs
 *
 * virtiofsd cannot do this for a user without privileges. It then does not
 * keep a guest within its folder or out of /proc, it leaves locks to each
 * guest, and a guest that maps files sees sizes that are a second old.
 *
 * The guest's kernel is hostile. Each request is copied before it is read, and
 * the host resolves one checked name at a time, and never follows a link.
 *
 * The files, from the bottom up:
 *
 *   node.c     the files that the guest knows, and what it is told of them
 *   names.c    making, finding and removing names
 *   locks.c    locks, which hold between nodes
 *   mappings.c which node may map a file for writing
 *   handles.c  open files and folders
 *   request.c  checking a request of FUSE, and choosing its function
 *   queue.c    QEMU's connection, the virtqueues, and migration
 *   main.c     the shares, the lab's messages, and the main loop
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef FILE_SERVER_H
#define FILE_SERVER_H

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <glib.h>
#include <linux/fuse.h>

#define MAX_DATA    (512 * 1024)
#define MAX_MESSAGE (MAX_DATA + 4096)

/* The guest finds each as a folder of that name, at the top of its mount. */
typedef struct Share {
    const char *name;
    int fd;
    bool writable;
} Share;

/*
 * In a writable share, a node stands for one of the host's files. In another it
 * stands for a path: the guest lays an overlay over those, which cannot take a
 * new node for an old name when the host replaces a file.
 */
typedef struct Node {
    uint64_t id;
    uint64_t lookups;       /* that the guest has yet to forget */
    char *key;
    const Share *share;     /* NULL for the top */
    mode_t type;
    bool hidden;            /* a folder that shows as empty */
    int fd;                 /* O_PATH; a path has one only while it is open */
    unsigned appenders;     /* see reply_with_writable() */
    unsigned mappers;

    /* These are for a path. */
    struct Node *parent;
    char *name;
    unsigned handles;
    struct stat reported;   /* what the guest was last told */
    struct stat cached;     /* the file whose pages the guest may have */
    bool was_stale;         /* the last open has been refused */
} Node;

typedef struct Handle {
    uint64_t id;
    Node *node;
    int fd;
    bool appends;           /* fd has O_APPEND */
    bool is_appender;
    bool is_mapper;
} Handle;

typedef struct Request {
    struct fuse_in_header header;
    Node *node;
    const void *arguments;
    const char *names[2];
    const uint8_t *rest;    /* what follows those */
    size_t rest_size;
    uint8_t *reply;
    size_t reply_size;
} Request;

/* It returns 0 or a negative errno. */
typedef int Operation(Request *r);

/* With g_auto(), this closes the descriptor. A negative one is an errno. */
typedef int Fd;
G_DEFINE_AUTO_CLEANUP_FREE_FUNC(Fd, close, -1)

/* The result of a system call, or else its errno made negative */
static inline long result_of(long value)
{
    return value < 0 ? -errno : value;
}

static inline bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static inline void *reply_add(Request *r, size_t size)
{
    void *part = memset(r->reply + r->reply_size, 0, size);

    r->reply_size += size;
    return part;
}

/* node.c */
void nodes_init(const GArray *shares);
void nodes_forget_all(void);
Node *node_by_id(uint64_t id);
void node_forget(uint64_t id, uint64_t lookups);
void node_release(Node *node);
/* Returns an O_PATH descriptor of the file that has that name now. */
Fd node_find(const Node *node);
/* The same, but of the file that the guest has open, if it has. */
Fd node_open(const Node *node);
/* This name reaches an O_PATH descriptor's own file, even if that is a link. */
const char *path_of(int fd);
uint64_t inode_number(dev_t device, ino_t inode);
/* Adds the entry to the reply, and gives its node if `found` is not NULL. */
int node_look_up(Request *r, const char *name, Node **found);
Operation op_getattr, op_statfs;

/* names.c */
int file_create(Request *r, int flags, mode_t mode);
int file_drop_set_id(int fd);
Operation op_lookup, op_readlink, op_symlink, op_mknod, op_mkdir, op_unlink,
          op_rmdir, op_rename, op_rename2, op_link;

/* locks.c. A request that must wait gives -EAGAIN. */
int lock_set(Handle *handle, const struct fuse_lk_in *lock);
int lock_get(Handle *handle, const struct fuse_lk_in *lock,
             struct fuse_file_lock *conflict);
void locks_end_of_owner(const Node *node, uint64_t owner);
void locks_end_of_handle(const Handle *handle);

/* mappings.c */
void mappings_init(const char *path);
bool mapping_allow(Node *node);
void mapping_end(Node *node);

/* handles.c */
void handles_init(void);
void handles_close_all(void);
Operation op_open, op_create, op_read, op_write, op_readdir, op_flush, op_fsync,
          op_fallocate, op_release, op_setattr, op_getlk, op_setlk;

/* request.c. This leaves the reply, with its header, in `reply`. */
size_t request_serve(const uint8_t *message, size_t size, uint8_t *reply);
void session_end(void);

/* queue.c */
void connection_add(int socket);
/* Forget the guest, and the requests that wait. */
void connections_reset(void);
/* That request's thread has a signal, and so must wait no more. */
void connections_interrupt(uint64_t request);

#endif
