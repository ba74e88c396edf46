/*
 * inline-sends serve|call ADDRESS PORT late|early: the client posts inline
 * SENDs from one buffer, which it rewrites after each. The server posts its
 * receives after all of them, or before. It prints how many arrived intact.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"

#define MESSAGES 100
#define SIZE     200

static void compose(uint8_t *message, int number)
{
    for (int i = 0; i < SIZE; i++) {
        message[i] = number + i;
    }
}

static void post_receives(struct ibv_qp *qp, struct ibv_mr *mr)
{
    for (int number = 0; number < MESSAGES; number++) {
        post_receive_at(qp, mr, number * SIZE, SIZE, number);
    }
}

static void post_sends(struct ibv_qp *qp, struct ibv_mr *mr)
{
    for (int number = 0; number < MESSAGES; number++) {
        struct ibv_sge sge = { (uintptr_t)mr->addr, SIZE, mr->lkey };
        struct ibv_send_wr *refused, wr = {
            .wr_id = number, .sg_list = &sge, .num_sge = 1,
            .opcode = IBV_WR_SEND,
            .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
        };

        compose(mr->addr, number);
        MUST(!ibv_post_send(qp, &wr, &refused));
        memset(mr->addr, 0xee, SIZE);
    }
}

static int count_intact(const uint8_t *messages)
{
    uint8_t expected[SIZE];
    int intact = 0;

    for (int number = 0; number < MESSAGES; number++) {
        compose(expected, number);
        if (!memcmp(messages + number * SIZE, expected, SIZE)) {
            intact++;
        }
    }
    return intact;
}

/* Soft-RoCE must be asked for inline data, and vmw_pvrdma refuses to be. */
static int inline_bytes_to_ask_for(const End *end)
{
    const char *name = ibv_get_device_name(end->context->device);

    return strstr(name, "pvrdma") ? 0 : SIZE;
}

int main(int argc, char **argv)
{
    End end = open_end(argc, argv, 1);
    bool late = !strcmp(end.more[0], "late");
    struct ibv_mr *mr = new_region(&end, MESSAGES * SIZE);
    struct ibv_qp *qp = new_plain_qp(&end, MESSAGES,
                                     inline_bytes_to_ask_for(&end));
    int peer = meet(&end);

    connect_qp(peer, qp, 0, (Retries) { .timeout = 14, .count = 7 });
    if (end.serves && !late) {
        post_receives(qp, mr);
    }
    barrier(peer);
    if (!end.serves) {
        post_sends(qp, mr);
    }
    barrier(peer);
    if (end.serves && late) {
        post_receives(qp, mr);
    }

    for (int number = 0; number < MESSAGES; number++) {
        struct ibv_wc wc = sleep_for_one(qp->send_cq);

        MUST(wc.wr_id == number);
        MUST(!end.serves || wc.byte_len == SIZE);
    }
    /* The server's QP must stay until the client has had every answer. */
    barrier(peer);
    if (end.serves) {
        printf("%d of %d intact\n", count_intact(mr->addr), MESSAGES);
    }
    return 0;
}
