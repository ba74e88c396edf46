/*
 * The local link: how devices on one host find each other in a directory
 *
 * Each device listens on a socket that is named after its MAC. A device holds
 * its MAC by locking a file, so the lock goes if the process dies.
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

int roce_shm_dir_open(const char *path, Error **errp)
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

/* The directory's own path may be too long for sun_path, so go by our fd. */
static struct sockaddr_un roce_shm_address(RoceShm *shm, MACAddr mac)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };

    snprintf(address.sun_path, sizeof(address.sun_path),
             "/proc/self/fd/%d/" ROCE_SHM_SOCKET, shm->dir, mac_text(mac).text);
    return address;
}

int roce_shm_connect(RoceShm *shm, MACAddr mac)
{
    struct sockaddr_un address = roce_shm_address(shm, mac);
    int fd = qemu_socket(AF_UNIX, SOCKET_TYPE, 0);

    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address))) {
        close(fd);
        return -1;
    }
    return fd;
}

static bool roce_shm_lock(RoceShm *shm, Error **errp)
{
    const char *dir = shm->dir_path;
    RdmaText mac = mac_text(shm->mac);
    g_autofree char *name = g_strconcat(mac.text, ".lock", NULL);

    shm->lock = openat(shm->dir, name, O_RDONLY | O_CREAT | O_NOFOLLOW |
                       O_NONBLOCK | O_CLOEXEC, 0660);
    if (shm->lock < 0) {
        error_setg_errno(errp, errno, "local-dir: cannot create %s/%s", dir,
                         name);
        return false;
    }
    if (flock(shm->lock, LOCK_EX | LOCK_NB)) {
        error_setg(errp, "local-dir: another device in '%s' has MAC %s: give "
                   "each vmxnet3 a mac= of its own", dir, mac.text);
        close(shm->lock);
        return false;
    }
    return true;
}

bool roce_shm_listen(RoceShm *shm, Error **errp)
{
    struct sockaddr_un address = roce_shm_address(shm, shm->mac);
    int fd;

    if (!roce_shm_lock(shm, errp)) {
        return false;
    }
    /* A device that died may have left its socket behind. */
    unlink(address.sun_path);
    fd = qemu_socket(AF_UNIX, SOCKET_TYPE, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) ||
        listen(fd, ROCE_SHM_MAX_PEERS)) {
        error_setg_errno(errp, errno, "local-dir: cannot listen in '%s'",
                         shm->dir_path);
        close(fd);
        close(shm->lock);
        return false;
    }
    shm->listener = fd;
    return true;
}

void roce_shm_stop_listening(RoceShm *shm)
{
    struct sockaddr_un address = roce_shm_address(shm, shm->mac);

    unlink(address.sun_path);
    qemu_set_fd_handler(shm->listener, NULL, NULL, NULL);
    close(shm->listener);
    close(shm->lock);
    shm->listener = -1;
}
