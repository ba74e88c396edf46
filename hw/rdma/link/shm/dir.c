/*
 * The local link: how devices on one host find each other in a directory
 *
 * Each listens on a socket that is named after its MAC. A device holds its MAC
 * by locking a file, so the lock goes if the process dies.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/file.h>
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/sockets.h"
#include "local.h"

#define SOCKET_TYPE (SOCK_SEQPACKET | SOCK_NONBLOCK)

int roce_local_dir_open(const char *path, Error **errp)
{
    int dir = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat st;

    if (dir < 0) {
        error_setg(errp, "local-dir: cannot open '%s' (%s): make it with "
                   "mkdir -m 700", path, strerror(errno));
        return -1;
    }
    if (fstat(dir, &st) || st.st_mode & S_IWOTH) {
        error_setg(errp, "local-dir: anybody can write to '%s', and so pose as "
                   "a peer: use a directory of its own, with chmod o-w", path);
        close(dir);
        return -1;
    }
    return dir;
}

/*
 * The path goes through our descriptor, since the directory's own may be too
 * long for a socket's address.
 */
static struct sockaddr_un roce_local_address(RoceLocal *local, MACAddr mac)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };

    snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/%s",
             local->dir, rdma_mac_text(mac).text);
    return address;
}

int roce_local_connect(RoceLocal *local, MACAddr mac)
{
    struct sockaddr_un address = roce_local_address(local, mac);
    int fd = qemu_socket(AF_UNIX, SOCKET_TYPE, 0);

    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address))) {
        close(fd);
        return -1;
    }
    return fd;
}

static bool roce_local_lock(RoceLocal *local, Error **errp)
{
    const char *dir = local->links->config->local_dir;
    RdmaText mac = rdma_mac_text(local->mac);
    g_autofree char *name = g_strconcat(mac.text, ".lock", NULL);

    local->lock = openat(local->dir, name, O_RDONLY | O_CREAT | O_NOFOLLOW |
                         O_NONBLOCK | O_CLOEXEC, 0660);
    if (local->lock < 0) {
        error_setg_errno(errp, errno, "local-dir: cannot create %s/%s", dir,
                         name);
        return false;
    }
    if (flock(local->lock, LOCK_EX | LOCK_NB)) {
        error_setg(errp, "local-dir: another device in '%s' has MAC %s: give "
                   "each vmxnet3 a mac= of its own", dir, mac.text);
        close(local->lock);
        return false;
    }
    return true;
}

bool roce_local_listen(RoceLocal *local, Error **errp)
{
    struct sockaddr_un address = roce_local_address(local, local->mac);
    int fd;

    if (!roce_local_lock(local, errp)) {
        return false;
    }
    /* A device that died may have left its socket behind. */
    unlink(address.sun_path);
    fd = qemu_socket(AF_UNIX, SOCKET_TYPE, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) ||
        listen(fd, ROCE_LOCAL_MAX_PEERS)) {
        error_setg_errno(errp, errno, "local-dir: cannot listen in '%s'",
                         local->links->config->local_dir);
        close(fd);
        close(local->lock);
        return false;
    }
    local->listener = fd;
    return true;
}

void roce_local_stop_listening(RoceLocal *local)
{
    struct sockaddr_un address = roce_local_address(local, local->mac);

    unlink(address.sun_path);
    qemu_set_fd_handler(local->listener, NULL, NULL, NULL);
    close(local->listener);
    close(local->lock);
    local->listener = -1;
}
