/*
 * pvrdma-files CLAIMS [NAME ro|rw FOLDER]...: the shares and the lab's messages
 *
 * CLAIMS is a file that all servers of one lab share, for mappings.c.
 * Standard input is a socket of the lab's, which file_server.py describes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "server.h"
#include <err.h>
#include <inttypes.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <glib-unix.h>

static gboolean take_message(int lab, GIOCondition condition, void *unused)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control;
    char text[32] = {};
    struct msghdr message = {
        .msg_iov = &(struct iovec) { text, sizeof(text) - 1 },
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    uint64_t request;
    int socket;

    if (recvmsg(lab, &message, 0) <= 0) {
        exit(EXIT_SUCCESS);
    }
    if (!strcmp(text, "serve") && message.msg_controllen) {
        memcpy(&socket, CMSG_DATA(&control.header), sizeof(socket));
        connection_add(socket);
    } else if (!strcmp(text, "reset")) {
        connections_reset();
    } else if (sscanf(text, "interrupt %" SCNu64, &request) == 1) {
        connections_interrupt(request);
    } else {
        errx(EXIT_FAILURE, "cannot do '%s'", text);
    }
    return G_SOURCE_CONTINUE;
}

int main(int argc, char **argv)
{
    GArray *shares = g_array_new(false, false, sizeof(Share));
    struct rlimit files;

    for (int i = 2; i + 2 < argc; i += 3) {
        Share share = {
            .name = argv[i],
            .writable = !strcmp(argv[i + 1], "rw"),
            .fd = open(argv[i + 2], O_PATH | O_DIRECTORY),
        };

        if (share.fd < 0) {
            err(EXIT_FAILURE, "%s", argv[i + 2]);
        }
        g_array_append_val(shares, share);
    }
    /* Each file that the guest knows in a writable share takes one. */
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    /* The guest has applied its own. */
    umask(0);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    nodes_init(shares);
    mappings_init(argv[1]);
    handles_init();
    g_unix_fd_add(STDIN_FILENO, G_IO_IN | G_IO_HUP, take_message, NULL);
    g_main_loop_run(g_main_loop_new(NULL, false));
    return EXIT_SUCCESS;
}
