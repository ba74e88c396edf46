/*
 * steady-writes serve|call ADDRESS PORT FILE: each end WRITEs 1, 2, 3 and so on
 * to the other, one at a time, until its FILE is removed. The numbers land in
 * that file, so that a test can see what gets through.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>

#define PAUSE_US 5000

static uint64_t *map_word(const char *path)
{
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
    uint64_t *word;

    MUST(fd >= 0);
    MUST(!ftruncate(fd, sizeof(*word)));
    word = mmap(NULL, sizeof(*word), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MUST(word != MAP_FAILED);
    return word;
}

int main(int argc, char **argv)
{
    End end = open_end(argc, argv, 1);
    const char *path = end.more[0];
    uint64_t *arrived = map_word(path);
    struct ibv_mr *source = new_region(&end, sizeof(uint64_t));
    uint64_t *sent = source->addr;
    struct ibv_qp *qp = new_plain_qp(&end, 1, 0);
    int peer = meet(&end);
    Place target = trade_places(peer, register_region(&end, arrived,
                                                      sizeof(*arrived)));
    struct ibv_sge sge = { (uintptr_t)sent, sizeof(*sent), source->lkey };
    struct ibv_send_wr *refused, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = { target.addr, target.key },
    };
    uint64_t sent_by_peer;

    /* This bears 30 s of silence. Soft-RoCE takes a count of 7 as endless. */
    connect_qp(peer, qp, 0, (Retries) { .timeout = 20, .count = 6 });
    while (!access(path, F_OK)) {
        *sent += 1;
        MUST(!ibv_post_send(qp, &wr, &refused));
        sleep_for_one(qp->send_cq);
        usleep(PAUSE_US);
    }
    trade(peer, sent, &sent_by_peer, sizeof(*sent));
    MUST(*arrived == sent_by_peer);
    return 0;
}
