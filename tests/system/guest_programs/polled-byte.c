/*
 * polled-byte serve|call ADDRESS PORT COUNT: the client WRITEs into one slot of
 * the server's after another. The server polls the last byte of each and clears
 * it at once, as a program with a ring of messages does. It prints how many of
 * those bytes were set again, and how many it was polling before they came.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"

#define SIZE   67
#define STRIDE 128
#define FILL   0x5a

/*
 * Two stores to one byte are only nanoseconds apart. They are slower when they
 * straddle two cache lines, so each slot's last word does, in one of five ways.
 */
static size_t offset_of(int slot)
{
    return slot * STRIDE + slot % 5;
}

static void write_slots(struct ibv_qp *qp, struct ibv_mr *mr, Place slots,
                        int count)
{
    struct ibv_sge sge = { (uintptr_t)mr->addr, SIZE, mr->lkey };
    struct ibv_send_wr *refused, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED, .wr.rdma.rkey = slots.key,
    };

    memset(mr->addr, FILL, SIZE);
    for (int slot = 0; slot < count; slot++) {
        wr.wr.rdma.remote_addr = slots.addr + offset_of(slot);
        MUST(!ibv_post_send(qp, &wr, &refused));
        /* Sleeping leaves the host's CPUs to the device and the server. */
        sleep_for_one(qp->send_cq);
    }
}

/* Returns how many bytes it has had to wait for. */
static int poll_slots(uint8_t *slots, int count)
{
    int awaited = 0;

    for (int slot = 0; slot < count; slot++) {
        uint8_t *message = slots + offset_of(slot);
        uint8_t *last = &message[SIZE - 1];

        awaited += !__atomic_load_n(last, __ATOMIC_RELAXED);
        /* An exchange leaves no time between seeing it and clearing it. */
        while (!__atomic_exchange_n(last, 0, __ATOMIC_ACQUIRE)) {
            /* Contending for the other cache line slows the stores further. */
            __atomic_load_n(&message[0], __ATOMIC_RELAXED);
        }
        /* The last byte says that the body has come. */
        MUST(message[0] == FILL);
    }
    return awaited;
}

static int count_set_again(const uint8_t *slots, int count)
{
    int set_again = 0;

    for (int slot = 0; slot < count; slot++) {
        const uint8_t *message = slots + offset_of(slot);

        for (int i = 0; i < SIZE - 1; i++) {
            MUST(message[i] == FILL);
        }
        if (message[SIZE - 1]) {
            set_again++;
        }
    }
    return set_again;
}

int main(int argc, char **argv)
{
    End end = open_end(argc, argv, 1);
    int count = atoi(end.more[0]);
    struct ibv_mr *mr = new_region(&end, count * STRIDE);
    struct ibv_qp *qp = new_plain_qp(&end, 1, 0);
    int peer = meet(&end);
    Place slots = trade_places(peer, mr);
    int awaited = 0;

    /* The ends may be in one guest, and must then run at the same time. */
    stay_on_cpu(end.serves);
    connect_qp(peer, qp, 0, (Retries) { .timeout = 18, .count = 7 });
    if (end.serves) {
        awaited = poll_slots(mr->addr, count);
    } else {
        write_slots(qp, mr, slots, count);
    }
    barrier(peer);
    if (end.serves) {
        printf("%d of %d came back, %d awaited\n",
               count_set_again(mr->addr, count), count, awaited);
    }
    return 0;
}
