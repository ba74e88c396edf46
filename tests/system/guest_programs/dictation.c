/*
 * dictation serve|call ADDRESS PORT: the client SENDs each line of its input,
 * and prints it with that SEND's status. The server prints each that arrives.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"

#define LINES 32
#define SIZE  64

static void take_down(struct ibv_qp *qp, struct ibv_mr *mr)
{
    for (int i = 0; i < LINES; i++) {
        post_receive_at(qp, mr, i * SIZE, SIZE, (uintptr_t)mr->addr + i * SIZE);
    }
    for (;;) {
        puts((char *)(uintptr_t)sleep_for_one(qp->recv_cq).wr_id);
    }
}

static void dictate(struct ibv_qp *qp, struct ibv_mr *mr)
{
    char *line = mr->addr;

    while (fgets(line, SIZE, stdin)) {
        struct ibv_sge sge = { (uintptr_t)line, SIZE, mr->lkey };
        struct ibv_send_wr *refused, wr = {
            .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
            .send_flags = IBV_SEND_SIGNALED,
        };
        struct ibv_wc wc;

        line[strcspn(line, "\n")] = '\0';
        MUST(!ibv_post_send(qp, &wr, &refused));
        while (!ibv_poll_cq(qp->send_cq, 1, &wc)) {
            usleep(1000);
        }
        printf("%s: %s\n", line, ibv_wc_status_str(wc.status));
    }
}

int main(int argc, char **argv)
{
    End end = open_end(argc, argv, 0);
    struct ibv_mr *mr = new_region(&end, LINES * SIZE);
    struct ibv_qp *qp = new_plain_qp(&end, LINES, 0);

    setlinebuf(stdout);
    connect_qp(meet(&end), qp, 0, (Retries) { .timeout = 14, .count = 7 });
    if (end.serves) {
        take_down(qp, mr);
    } else {
        dictate(qp, mr);
    }
    return 0;
}
