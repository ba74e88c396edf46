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

#define FILE_BYTES      (ROCE_SHM_INDICES + ROCE_SHM_RING)
#define MAPPED_BYTES    (FILE_BYTES + ROCE_SHM_RING)
#define SEALS           (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

/* Some bytes, and a file that goes with them */
typedef struct Message {
    struct iovec iov;
    struct msghdr header;
    union {
        size_t aligned;
        char bytes[CMSG_LEN(sizeof(int))];  /* no room for a second file */
    } control;
} Message;

static void roce_message_init(Message *message, void *bytes, size_t size)
{
    *message = (Message) {
        .iov = { bytes, size },
        .header = {
            .msg_iov = &message->iov,
            .msg_iovlen = 1,
            .msg_control = message->control.bytes,
            .msg_controllen = sizeof(message->control.bytes),
        },
    };
}

bool roce_channel_send_file(RoceChannel *channel, const void *bytes,
                            size_t size, int fd)
{
    struct cmsghdr *rights;
    Message message;

    roce_message_init(&message, (void *)bytes, size);
    rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_len = CMSG_LEN(sizeof(fd));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
    return sendmsg(channel->socket, &message.header, MSG_NOSIGNAL) > 0;
}

/* Returns what recv() would. *fd is -1 if the message has no file. */
static ssize_t roce_channel_receive(RoceChannel *channel, void *bytes,
                                    size_t size, int *fd)
{
    struct cmsghdr *rights;
    Message message;
    ssize_t received;

    roce_message_init(&message, bytes, size);
    received = recvmsg(channel->socket, &message.header, MSG_CMSG_CLOEXEC);
    rights = received < 0 ? NULL : CMSG_FIRSTHDR(&message.header);
    *fd = -1;
    if (rights && rights->cmsg_type == SCM_RIGHTS &&
        rights->cmsg_len == CMSG_LEN(sizeof(*fd))) {
        memcpy(fd, CMSG_DATA(rights), sizeof(*fd));
    }
    return received;
}

static bool roce_channel_map(RoceChannel *channel, int fd)
{
    uint8_t *base = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
                         fd, 0);

    if (base == MAP_FAILED) {
        return false;
    }
    if (mmap(base + FILE_BYTES, ROCE_SHM_RING, PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED, fd, ROCE_SHM_INDICES) == MAP_FAILED) {
        munmap(base, MAPPED_BYTES);
        return false;
    }
    channel->indices = (RoceShmIndices *)base;
    channel->ring = base + ROCE_SHM_INDICES;
    channel->own_index = 0;
    return true;
}

bool roce_channel_offer(RoceChannel *channel)
{
    int fd = qemu_memfd_create("pvrdma-local", FILE_BYTES, false, 0, SEALS,
                               NULL);
    bool sent;

    if (fd < 0) {
        return false;
    }
    sent = roce_channel_map(channel, fd) &&
           roce_channel_send_file(channel, ROCE_SHM_GREETING,
                                  sizeof(ROCE_SHM_GREETING), fd);
    close(fd);
    return sent;
}

/* Touching memory that can shrink, or that needs huge pages, could kill us. */
uint64_t roce_file_safe_size(int fd, int more_seals)
{
    int needed = F_SEAL_SHRINK | more_seals;
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs fs;
    struct stat st;

    if (seals < 0 || (seals & needed) != needed || fstatfs(fd, &fs) ||
        fs.f_type != TMPFS_MAGIC || fstat(fd, &st)) {
        return 0;
    }
    return st.st_size;
}

/* Returns what is wrong with the offer, if anything. */
const char *roce_channel_accept(RoceChannel *channel)
{
    char greeting[sizeof(ROCE_SHM_GREETING)] = {};
    const char *reason = NULL;
    int fd;

    if (roce_channel_receive(channel, greeting, sizeof(greeting), &fd) < 0) {
        return "no greeting";
    }
    if (fd < 0) {
        return "no memory";
    }
    if (memcmp(greeting, ROCE_SHM_GREETING, sizeof(greeting))) {
        reason = "another protocol";
    } else if (roce_file_safe_size(fd, SEALS) != FILE_BYTES ||
               !roce_channel_map(channel, fd)) {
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

/*
 * False if the peer has gone. The caller closes signal->fd, if it asks for it.
 */
bool roce_channel_take_signal(RoceChannel *channel, RoceChannelSignal *signal)
{
    ssize_t size;
    char byte;

    if (signal) {
        size = roce_channel_receive(channel, &signal->byte, 1, &signal->fd);
    } else {
        size = recv(channel->socket, &byte, 1, 0);
    }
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
