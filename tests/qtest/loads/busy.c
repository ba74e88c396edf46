/*
 * A device with one of everything, and work in flight both ways
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "busy.h"

Busy busy_start(Wire *w)
{
    const size_t size = 2 * PAGE;
    uint8_t payload[BUSY_MTU];
    Busy b;

    b.datagram = WIRE_ENDPOINT(w, .type = RDMA_QP_UD, .size = size, .depth = 4);
    RECV(b.datagram, .id = 11, .length = PAGE);

    b.kernel = wire_connect(w, &(EndpointOptions) {
        .kernel = true, .srq = true, .size = size, .depth = 4,
    }, &(Path) { .rd_atomic = 2 });
    b.fast = fast_mr_new(b.kernel, 2);
    b.fast.data = b.kernel->data;
    RECV(b.kernel, .id = 11, .length = PAGE);
    POST(b.kernel, SEND, .id = 1, .length = 8);
    post_fast_reg(b.kernel, &b.fast, size, RDMA_ACCESS_ALL);
    doorbell_sq(b.kernel);

    b.user = wire_connect(w, &(EndpointOptions) { .size = size, .depth = 4 },
                          &(Path) { .rd_atomic = 2 });
    fill(b.user->data, 2 * BUSY_MTU, 1);
    fill(payload, BUSY_MTU, 2);
    doorbell_cq(b.user, PVRDMA_UAR_CQ_ARM);
    RECV(b.user, .id = 11, .offset = PAGE, .length = 2 * BUSY_MTU);
    RECV(b.user, .id = 12, .offset = PAGE, .length = 2 * BUSY_MTU);
    POST(b.user, SEND, .id = 1, .length = 2 * BUSY_MTU);
    POST(b.user, RDMA_READ, .id = 2, .offset = 2 * BUSY_MTU,
         .length = 2 * BUSY_MTU);
    POST(b.user, ATOMIC_FETCH_AND_ADD, .id = 3, .offset = size - 16,
         .length = 8);
    INJECT(w, FETCH_ADD, 0, .addr = b.user->mr.iova + size - 8,
           .rkey = b.user->mr.key, .swap_add = 7);
    INJECT(w, SEND_FIRST, 1, .data = payload, .length = BUSY_MTU);
    wire_drain(w);
    return b;
}
