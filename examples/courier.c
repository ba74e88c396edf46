/*
 * A small RDMA client and server, which carry lines of text
 *
 *   courier serve PORT              prints each line that it receives, once
 *   courier send PORT ADDRESS...    sends the lines of its standard input
 *
 * When a connection fails, the client goes on by the server's next address.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <rdma/rdma_verbs.h>

#define RECEIVES        16
#define ACK_TIMEOUT     14      /* 4.096 us times 2 to this power */

/*
 * A line whose send has failed may have arrived all the same. Its sender and
 * its number let the server see that it has come twice.
 */
typedef struct Message {
    uint64_t sender;
    uint64_t number;
    char line[256];
} Message;

static const struct ibv_qp_init_attr queues = {
    .cap = { .max_send_wr = 1, .max_recv_wr = RECEIVES,
             .max_send_sge = 1, .max_recv_sge = 1 },
    .sq_sig_all = 1,
};

/* An rnr_retry_count of 7 would mean for ever. Each end sets its peer's. */
static struct rdma_conn_param retries = {
    .retry_count = 7,
    .rnr_retry_count = 6,
};

static void must(int failed, const char *what)
{
    if (failed) {
        err(1, "%s", what);
    }
}

static struct rdma_cm_id *open_endpoint(const char *address, const char *port)
{
    struct rdma_addrinfo hints = {
        .ai_flags = address ? 0 : RAI_PASSIVE,
        .ai_port_space = RDMA_PS_TCP,
    };
    struct ibv_qp_init_attr attr = queues;
    struct rdma_addrinfo *found;
    struct rdma_cm_id *id;

    must(rdma_getaddrinfo(address, port, &hints, &found), "getaddrinfo");
    must(rdma_create_ep(&id, found, NULL, &attr), "create an endpoint");
    rdma_freeaddrinfo(found);
    return id;
}

static void print_once(const Message *message)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static Message last;

    pthread_mutex_lock(&lock);
    if (message->sender != last.sender || message->number > last.number) {
        last = *message;
        printf("%.*s", (int)sizeof(last.line), last.line);
        fflush(stdout);
    }
    pthread_mutex_unlock(&lock);
}

static void *serve_connection(void *argument)
{
    struct rdma_cm_id *id = argument;
    Message messages[RECEIVES];
    struct ibv_mr *mr = rdma_reg_msgs(id, messages, sizeof(messages));
    struct ibv_wc wc;

    must(!mr, "register");
    for (Message *each = messages; each < messages + RECEIVES; each++) {
        must(rdma_post_recv(id, each, each, sizeof(*each), mr), "post");
    }
    must(rdma_accept(id, &retries), "accept");
    for (;;) {
        Message *message;

        must(rdma_get_recv_comp(id, &wc) != 1, "wait");
        if (wc.status != IBV_WC_SUCCESS) {
            break;
        }
        message = (Message *)(uintptr_t)wc.wr_id;
        print_once(message);
        must(rdma_post_recv(id, message, message, sizeof(*message), mr),
             "post");
    }
    warnx("a receive failed: %s", ibv_wc_status_str(wc.status));
    rdma_dereg_mr(mr);
    rdma_destroy_ep(id);
    return NULL;
}

static void serve(const char *port)
{
    struct rdma_cm_id *listener = open_endpoint(NULL, port);

    must(rdma_listen(listener, 0), "listen");
    for (;;) {
        struct rdma_cm_id *id;
        pthread_t thread;

        must(rdma_get_request(listener, &id), "wait for a client");
        must(pthread_create(&thread, NULL, serve_connection, id), "thread");
        pthread_detach(thread);
    }
}

static int read_next(Message *message)
{
    message->number++;
    return fgets(message->line, sizeof(message->line), stdin) != NULL;
}

/* Send this message and all later ones. Returns whether that has succeeded. */
static int send_by(const char *address, const char *port, Message *message)
{
    struct rdma_cm_id *id = open_endpoint(address, port);
    struct ibv_mr *mr = rdma_reg_msgs(id, message, sizeof(*message));
    uint8_t timeout = ACK_TIMEOUT;
    struct ibv_wc wc;

    must(!mr, "register");
    must(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT,
                         &timeout, sizeof(timeout)), "set the timeout");
    must(rdma_connect(id, &retries), "connect");
    do {
        must(rdma_post_send(id, NULL, message, sizeof(*message), mr, 0),
             "post");
        must(rdma_get_send_comp(id, &wc) != 1, "wait");
    } while (wc.status == IBV_WC_SUCCESS && read_next(message));

    if (wc.status != IBV_WC_SUCCESS) {
        warnx("a send to %s failed: %s", address, ibv_wc_status_str(wc.status));
    }
    rdma_dereg_mr(mr);
    rdma_destroy_ep(id);
    return wc.status == IBV_WC_SUCCESS;
}

int main(int argc, char **argv)
{
    Message message = { .sender = getpid() };

    if (argc == 3 && !strcmp(argv[1], "serve")) {
        serve(argv[2]);
    }
    if (argc < 4 || strcmp(argv[1], "send")) {
        errx(2, "usage: courier serve PORT, or courier send PORT ADDRESS...");
    }
    if (!read_next(&message)) {
        return 0;
    }
    for (int i = 3; i < argc; i++) {
        if (send_by(argv[i], argv[2], &message)) {
            return 0;
        }
    }
    return 1;
}
