/*
 * The local link: a channel's socket and its shared memory
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/magic.h>
#include <sys/vfs.h>
#include "qemu/main-loop.h"
#include "qemu/memfd.h"
#include "local.h"

#define FILE_BYTES      (ROCE_LOCAL_INDICES + ROCE_LOCAL_RING)
#define MAPPED_BYTES    (FILE_BYTES + ROCE_LOCAL_RING)
#define SEALS           (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

typedef struct Greeting {
    char text[sizeof(ROCE_LOCAL_GREETING)];
    struct iovec iov;
    struct msghdr message;
    union {
        size_t aligned;
        char bytes[CMSG_LEN(sizeof(int))];  /* no room for a second file */
    } control;
} Greeting;

static void roce_greeting_init(Greeting *greeting)
{
    *greeting = (Greeting) {
        .iov = { greeting->text, sizeof(greeting->text) },
        .message = {
            .msg_iov = &greeting->iov,
            .msg_iovlen = 1,
            .msg_control = greeting->control.bytes,
            .msg_controllen = sizeof(greeting->control.bytes),
        },
    };
}

static bool roce_channel_map(RoceChannel *channel, int fd)
{
    uint8_t *base = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
                         fd, 0);

    if (base == MAP_FAILED) {
        return false;
    }
    if (mmap(base + FILE_BYTES, ROCE_LOCAL_RING, PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED, fd, ROCE_LOCAL_INDICES) == MAP_FAILED) {
        munmap(base, MAPPED_BYTES);
        return false;
    }
    channel->indices = (RoceLocalIndices *)base;
    channel->ring = base + ROCE_LOCAL_INDICES;
    channel->own_index = 0;
    return true;
}

bool roce_channel_offer(RoceChannel *channel)
{
    int fd = qemu_memfd_create("pvrdma-local", FILE_BYTES, false, 0, SEALS,
                               NULL);
    struct cmsghdr *rights;
    Greeting greeting;
    bool sent;

    if (fd < 0) {
        return false;
    }
    roce_greeting_init(&greeting);
    strcpy(greeting.text, ROCE_LOCAL_GREETING);
    rights = CMSG_FIRSTHDR(&greeting.message);
    rights->cmsg_len = CMSG_LEN(sizeof(fd));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
    sent = roce_channel_map(channel, fd) &&
           sendmsg(channel->socket, &greeting.message, MSG_NOSIGNAL) > 0;
    close(fd);
    return sent;
}

/* Touching memory that can shrink, or that needs huge pages, could kill us. */
static bool roce_memory_is_safe(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs fs;
    struct stat st;

    return seals >= 0 && (seals & SEALS) == SEALS &&
           !fstatfs(fd, &fs) && fs.f_type == TMPFS_MAGIC &&
           !fstat(fd, &st) && st.st_size == FILE_BYTES;
}

/* Returns what is wrong with the offer, if anything. */
const char *roce_channel_accept(RoceChannel *channel)
{
    const char *reason = NULL;
    struct cmsghdr *rights;
    Greeting greeting;
    int fd;

    roce_greeting_init(&greeting);
    if (recvmsg(channel->socket, &greeting.message, MSG_CMSG_CLOEXEC) < 0) {
        return "no greeting";
    }
    rights = CMSG_FIRSTHDR(&greeting.message);
    if (!rights || rights->cmsg_type != SCM_RIGHTS ||
        rights->cmsg_len != CMSG_LEN(sizeof(fd))) {
        return "no memory";
    }
    memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    if (memcmp(greeting.text, ROCE_LOCAL_GREETING, sizeof(greeting.text))) {
        reason = "another protocol";
    } else if (!roce_memory_is_safe(fd) || !roce_channel_map(channel, fd)) {
        reason = "unusable memory";
    }
    close(fd);
    return reason;
}

/* A full socket is no error: the peer has unread signals already. */
void roce_channel_signal(RoceChannel *channel)
{
    if (channel->socket >= 0) {
        send(channel->socket, "", 1, MSG_NOSIGNAL);
    }
}

/* False if the peer has gone. */
bool roce_channel_take_signals(RoceChannel *channel)
{
    char byte;
    ssize_t size = recv(channel->socket, &byte, 1, 0);

    return size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
}

void roce_channel_hang_up(RoceChannel *channel)
{
    if (channel->socket >= 0) {
        qemu_set_fd_handler(channel->socket, NULL, NULL, NULL);
        close(channel->socket);
        channel->socket = -1;
    }
}

void roce_channel_close(RoceChannel *channel)
{
    roce_channel_hang_up(channel);
    if (channel->indices) {
        munmap(channel->indices, MAPPED_BYTES);
        channel->indices = NULL;
    }
}
