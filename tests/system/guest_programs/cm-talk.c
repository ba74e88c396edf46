/*
 * cm-talk serve|call ADDRESS PORT [SOURCE]: checks what rdma_cm
 * tells each end of connections that are accepted, rejected and ended
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

enum { CALLER_HANGS_UP, SERVER_HANGS_UP, REJECTED, SCENES };
enum { REQUEST_BYTES = 56, ACCEPT_BYTES = 196, REJECT_BYTES = 148 };

#define REASON_CONSUMER 28

static struct rdma_event_channel *channel;
static struct rdma_cm_event seen;
static uint8_t seen_data[256];

static struct sockaddr *address_of(const char *host, const char *port)
{
    struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE }, *info;

    MUST(!rdma_getaddrinfo(host, port, &hints, &info));
    return info->ai_src_addr;
}

static void expect(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    do {
        MUST(!rdma_get_cm_event(channel, &event));
        seen = *event;
        memset(seen_data, 0, sizeof(seen_data));
        if (event->param.conn.private_data) {
            memcpy(seen_data, event->param.conn.private_data,
                   event->param.conn.private_data_len);
        }
        MUST(!rdma_ack_cm_event(event));
    } while (seen.event == RDMA_CM_EVENT_TIMEWAIT_EXIT);
    if (seen.event != type) {
        printf("%s %d\n", rdma_event_str(seen.event), seen.status);
        exit(1);
    }
}

static const uint8_t *data_for(int scene, size_t size)
{
    static uint8_t data[256];

    for (size_t i = 0; i < size; i++) {
        data[i] = 1 + scene + size + 3 * i;
    }
    return data;
}

static void check_data(int scene, size_t size)
{
    MUST(!memcmp(seen_data, data_for(scene, size), size));
}

static void create_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr qp = {
        .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC,
    };

    MUST(!rdma_create_qp(id, NULL, &qp));
}

static void end(struct rdma_cm_id *id, bool hangs_up)
{
    MUST(!hangs_up || !rdma_disconnect(id));
    expect(RDMA_CM_EVENT_DISCONNECTED);
    MUST(hangs_up || !rdma_disconnect(id));
    rdma_destroy_qp(id);
    MUST(!rdma_destroy_id(id));
}

static void print_peer(struct rdma_cm_id *id)
{
    struct rdma_addr *ends = &id->route.addr;
    int family = ends->dst_addr.sa_family;
    void *ip = &ends->dst_sin6.sin6_addr;
    char text[INET6_ADDRSTRLEN];

    if (family == AF_INET) {
        ip = &ends->dst_sin.sin_addr;
    }
    printf("called by %s\n", inet_ntop(family, ip, text, sizeof(text)));
}

static void serve(int scene)
{
    struct rdma_cm_id *id;

    expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    id = seen.id;
    print_peer(id);
    check_data(scene, REQUEST_BYTES);
    MUST(seen.param.conn.responder_resources == 4);
    MUST(seen.param.conn.initiator_depth == 3);
    MUST(seen.param.conn.retry_count == 6);
    MUST(seen.param.conn.rnr_retry_count == 5);
    if (scene == REJECTED) {
        MUST(!rdma_reject(id, data_for(scene, REJECT_BYTES), REJECT_BYTES));
        MUST(!rdma_destroy_id(id));
        return;
    }
    if (scene == CALLER_HANGS_UP) {
        sleep(atoi(getenv("SECONDS_TO_ACCEPT") ?: "0"));
    }
    create_qp(id);
    MUST(!rdma_accept(id, &(struct rdma_conn_param) {
        data_for(scene, ACCEPT_BYTES), ACCEPT_BYTES, .responder_resources = 2,
        .initiator_depth = 1, .rnr_retry_count = 4,
    }));
    expect(RDMA_CM_EVENT_ESTABLISHED);
    end(id, scene == SERVER_HANGS_UP);
}

static void call(int scene, struct sockaddr *from, struct sockaddr *to)
{
    struct rdma_cm_id *id;

    MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    MUST(!rdma_resolve_addr(id, from, to, 10000));
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    MUST(!rdma_resolve_route(id, 10000));
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    create_qp(id);
    MUST(!rdma_connect(id, &(struct rdma_conn_param) {
        data_for(scene, REQUEST_BYTES), REQUEST_BYTES, .responder_resources = 3,
        .initiator_depth = 4, .retry_count = 6, .rnr_retry_count = 5,
    }));
    if (scene == REJECTED) {
        expect(RDMA_CM_EVENT_REJECTED);
        MUST(seen.status == REASON_CONSUMER);
        check_data(scene, REJECT_BYTES);
        return;
    }
    expect(RDMA_CM_EVENT_ESTABLISHED);
    check_data(scene, ACCEPT_BYTES);
    MUST(seen.param.conn.responder_resources == 1);
    MUST(seen.param.conn.initiator_depth == 2);
    MUST(seen.param.conn.rnr_retry_count == 4);
    end(id, scene == CALLER_HANGS_UP);
}

int main(int argc, char **argv)
{
    struct rdma_cm_id *listener;
    bool serves;

    MUST(argc >= 4);
    serves = !strcmp(argv[1], "serve");
    channel = rdma_create_event_channel();
    MUST(channel);
    if (serves) {
        MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
        MUST(!rdma_bind_addr(listener, address_of(argv[2], argv[3])));
        MUST(!rdma_listen(listener, 1));
    }
    for (int scene = 0; scene < SCENES; scene++) {
        if (serves) {
            serve(scene);
        } else {
            call(scene, argv[4] ? address_of(argv[4], "0") : NULL,
                 address_of(argv[2], argv[3]));
        }
    }
    puts("as expected");
    return 0;
}
