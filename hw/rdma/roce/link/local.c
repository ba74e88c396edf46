/*
 * The local link: how devices on one host find each other in a directory
 *
 * A device is published only while its VM runs, as the two ends of a migration
 * have one MAC. A lock file, which no dead process can hold, says who has it.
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

/* By way of the descriptor, since the directory's own path may be too long. */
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

static void roce_local_accept(void *opaque)
{
    RoceLocal *local = opaque;
    int fd = accept4(local->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd >= 0) {
        roce_inbound_add(local, fd);
    } else if (errno == EMFILE || errno == ENFILE) {
        /* Or we would spin. Those who wait see no GID, and use Ethernet. */
        trace_roce_local_refuse("out of file descriptors");
        qemu_set_fd_handler(local->listener, NULL, NULL, NULL);
    }
}

static bool roce_local_lock(RoceLocal *local, Error **errp)
{
    const char *dir = local->roce->config->local_dir;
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

bool roce_local_publish(RoceLocal *local, Error **errp)
{
    RdmaDevice *dev = roce_dev(local->roce);
    struct sockaddr_un address;
    RoceNic nic;
    int fd;

    if (local->listener >= 0 || !dev->frontend->get_nic(dev, &nic)) {
        return true;
    }
    local->mac = nic.configured_mac;
    if (!roce_local_lock(local, errp)) {
        return false;
    }
    address = roce_local_address(local, local->mac);
    unlink(address.sun_path);
    fd = qemu_socket(AF_UNIX, SOCKET_TYPE, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) ||
        listen(fd, ROCE_LOCAL_MAX_PEERS)) {
        error_setg_errno(errp, errno, "local-dir: cannot listen in '%s'",
                         local->roce->config->local_dir);
        close(fd);
        close(local->lock);
        return false;
    }
    local->listener = fd;
    qemu_set_fd_handler(fd, roce_local_accept, NULL, local);
    return true;
}

void roce_local_withdraw(RoceLocal *local)
{
    if (local->listener >= 0) {
        struct sockaddr_un address = roce_local_address(local, local->mac);

        unlink(address.sun_path);
        qemu_set_fd_handler(local->listener, NULL, NULL, NULL);
        close(local->listener);
        close(local->lock);
        local->listener = -1;
    }
    roce_inbound_close_all(local);
    roce_outbound_close_all(local);
}

RoceLocal *roce_local_new(Roce *roce, Error **errp)
{
    const char *path = roce->config->local_dir;
    int dir = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    RoceLocal *local;
    struct stat st;

    if (dir < 0) {
        error_setg(errp, "local-dir: cannot open '%s' (%s): make it with "
                   "mkdir -m 700", path, strerror(errno));
        return NULL;
    }
    if (fstat(dir, &st) || st.st_mode & S_IWOTH) {
        error_setg(errp, "local-dir: anybody can write to '%s', and so pose as "
                   "a peer: use a directory of its own, with chmod o-w", path);
        close(dir);
        return NULL;
    }
    local = g_new(RoceLocal, 1);
    *local = (RoceLocal) { .roce = roce, .dir = dir, .listener = -1 };
    QTAILQ_INIT(&local->inbound);
    return local;
}

void roce_local_free(RoceLocal *local)
{
    roce_local_withdraw(local);
    close(local->dir);
    g_free(local);
}
