/*
 * Refusing a lock on a folder that other nodes have too
 *
 * FUSE passes the locks of files on to the host, but keeps those of folders in
 * the guest, where every node would be granted the same one.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "folder-locks.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define LOAD(field) \
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))

int folder_locks_watch(void)
{
    struct sock_filter steps[] = {
        LOAD(arch),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, __AUDIT_ARCH_64BIT, 0, 3),
        LOAD(nr),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_flock, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { sizeof(steps) / sizeof(steps[0]), steps };
    int watch = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                        SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);

    if (watch < 0) {
        err(EXIT_FAILURE, "seccomp");
    }
    return watch;
}

/* It asks no server, since the file may be on one that has gone. */
static bool look_at(const char *path, struct statx *facts)
{
    return !statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE, facts);
}

static bool is_shared_folder(unsigned thread, int fd)
{
    struct statx file, host;
    char path[64];

    snprintf(path, sizeof(path), "/proc/%u/fd/%d", thread, fd);
    return look_at(path, &file) && S_ISDIR(file.stx_mode) &&
           !access("/.lab/has-peers", F_OK) && look_at("/.lab/host", &host) &&
           file.stx_dev_major == host.stx_dev_major &&
           file.stx_dev_minor == host.stx_dev_minor;
}

void folder_locks_answer(int watch)
{
    struct seccomp_notif call = {};
    struct seccomp_notif_resp answer = {};

    /* Either of these fails if the caller has had a signal meanwhile. */
    if (ioctl(watch, SECCOMP_IOCTL_NOTIF_RECV, &call)) {
        return;
    }
    answer.id = call.id;
    if (is_shared_folder(call.pid, call.data.args[0])) {
        answer.error = -ENOLCK;
    } else {
        answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    }
    ioctl(watch, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}
