/*
 * atomic-counter ADDRESS serve|count: the client adds 1 to the server's counter
 * until /tmp/enough exists. Each side prints the total that it arrives at.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"
#include <rdma/rdma_cma.h>

static uint64_t word;

static struct rdma_cm_id *endpoint(const char *address, int flags)
{
    struct rdma_addrinfo hints = {
        .ai_flags = flags, .ai_port_space = RDMA_PS_TCP,
    }, *info;
    struct ibv_qp_init_attr qp = { .cap = { 1, 1, 1, 1 }, .sq_sig_all = 1 };
    struct rdma_cm_id *id;

    MUST(!rdma_getaddrinfo(address, "7471", &hints, &info));
    MUST(!rdma_create_ep(&id, info, NULL, &qp));
    return id;
}

static struct ibv_mr *register_word(struct rdma_cm_id *id)
{
    struct ibv_mr *mr = ibv_reg_mr(id->pd, &word, sizeof(word),
                                   IBV_ACCESS_LOCAL_WRITE |
                                   IBV_ACCESS_REMOTE_ATOMIC);

    MUST(mr);
    return mr;
}

static uint64_t serve(const char *address)
{
    struct rdma_cm_id *listener = endpoint(address, RAI_PASSIVE), *id;
    struct rdma_cm_event *disconnected;
    Place place = { (uintptr_t)&word };
    struct rdma_conn_param reply = { &place, sizeof(place), 1, 1 };

    MUST(!rdma_listen(listener, 1) && !rdma_get_request(listener, &id));
    place.key = register_word(id)->rkey;
    MUST(!rdma_accept(id, &reply));
    MUST(!rdma_get_cm_event(id->channel, &disconnected));
    return word;
}

static uint64_t count(const char *address)
{
    struct rdma_cm_id *id = endpoint(address, 0);
    struct ibv_sge sge = {
        (uintptr_t)&word, sizeof(word), register_word(id)->lkey,
    };
    struct ibv_send_wr *refused, add = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
        .wr.atomic.compare_add = 1,
    };
    uint64_t total = 0;
    struct ibv_wc wc;
    Place place;

    MUST(!rdma_connect(id, NULL));
    memcpy(&place, id->event->param.conn.private_data, sizeof(place));
    add.wr.atomic.remote_addr = place.addr;
    add.wr.atomic.rkey = place.key;
    do {
        MUST(!ibv_post_send(id->qp, &add, &refused));
        while (!ibv_poll_cq(id->send_cq, 1, &wc)) {
            continue;
        }
        MUST(wc.status == IBV_WC_SUCCESS);
        MUST(word == total++);
    } while (access("/tmp/enough", F_OK));
    MUST(!rdma_disconnect(id));
    return total;
}

int main(int argc, char **argv)
{
    MUST(argc == 3);
    printf("%" PRIu64 "\n",
           (strcmp(argv[2], "serve") ? count : serve)(argv[1]));
    return 0;
}
