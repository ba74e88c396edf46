/*
 * Inline requests, whose buffer the guest reuses as soon as it has posted them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migrate.h"
#include "tests.h"

#define INLINE  PVRDMA_SEND_INLINE
#define COUNT   100

/* From 1 byte to the limit, so that request 0 has exactly that. */
static uint32_t length_of(int i)
{
    return RDMA_MAX_INLINE - i * 341 % RDMA_MAX_INLINE;
}

/* It comes from two SGEs, of which the first straddles a page boundary. */
static void post_and_spoil(Endpoint *ep, uint32_t opcode, int i)
{
    uint32_t length = length_of(i), half = length / 2, offset = PAGE - 3;
    const PvrdmaSge sges[] = {
        { ep->mr.iova + offset, half, ep->mr.key },
        { ep->mr.iova + offset + half, length - half, ep->mr.key },
    };

    fill(ep->data + offset, length, i);
    post_send(ep, &(Wr) {
        .opcode = opcode, .id = i, .flags = INLINE, .sges = sges, .num_sge = 2,
        .remote_offset = i * RDMA_MAX_INLINE,
    });
    memset(ep->data + offset, 0, length);
}

static void connect_deep(Pair *p, RdmaQpType type)
{
    PAIR(p, .type = type, .depth = 128, .size = 2 * COUNT * RDMA_MAX_INLINE);
}

static void receive_all(Pair *p)
{
    for (int i = 0; i < COUNT; i++) {
        RECV(p->b, .id = i, .offset = i * RDMA_MAX_INLINE,
             .length = RDMA_MAX_INLINE);
    }
    for (int i = 0; i < COUNT; i++) {
        EXPECT(p->a, i, SUCCESS);
        g_assert_cmpuint(EXPECT(p->b, i, SUCCESS).byte_len, ==, length_of(i));
        assert_filled(p->b->data + i * RDMA_MAX_INLINE, length_of(i), i);
    }
}

static void post_all(Pair *p)
{
    for (int i = 0; i < COUNT; i++) {
        post_and_spoil(p->a, i % 2 ? PVRDMA_WR_RDMA_WRITE_WITH_IMM
                                   : PVRDMA_WR_SEND, i);
    }
}

static void test_late_receives(Pair *p)
{
    connect_deep(p, RDMA_QP_RC);
    for (int round = 0; round < 2; round++) {
        memset(p->b->data, 0, COUNT * RDMA_MAX_INLINE);
        post_all(p);
        receive_all(p);
    }
}

static void test_datagram_while_drained(Pair *p)
{
    connect_deep(p, RDMA_QP_UD);
    RECV(p->b, .length = 2 * RDMA_MAX_INLINE);
    endpoint_move(p->a, RDMA_QPS_SQD);
    post_and_spoil(p->a, PVRDMA_WR_SEND, 0);
    endpoint_move(p->a, RDMA_QPS_RTS);
    EXPECT(p->b, 0, SUCCESS);
    assert_filled(p->b->data + RDMA_GRH_BYTES, length_of(0), 0);
}

/* The program may also deregister the buffer. */
static void test_key_goes(Pair *p)
{
    connect_deep(p, RDMA_QP_RC);
    post_all(p);
    DO(p->one, DESTROY_MR, .handle = p->a->mr.handle);
    receive_all(p);
}

/* It fails whether the device could have sent it at once or not. */
static void test_longer_fails(Pair *p)
{
    for (RdmaQpState state = RDMA_QPS_RTS; state <= RDMA_QPS_SQD; state++) {
        PAIR(p);
        if (state == RDMA_QPS_SQD) {
            endpoint_move(p->a, state);
        }
        fill(p->a->data, RDMA_MAX_INLINE + 1, 1);
        POST(p->a, RDMA_WRITE, .flags = INLINE, .length = RDMA_MAX_INLINE + 1);
        if (state == RDMA_QPS_SQD) {
            endpoint_move(p->a, RDMA_QPS_RTS);
        }
        EXPECT(p->a, 0, LOC_LEN_ERR);
        assert_zero(p->b->data, RDMA_MAX_INLINE + 1);
    }
    g_assert_true(info_has(p->one, "post it without IBV_SEND_INLINE"));
}

/* The next life of the QP has other requests in the same slots. */
static void test_reset_forgets(Pair *p)
{
    connect_deep(p, RDMA_QP_RC);
    post_all(p);
    endpoint_move(p->a, RDMA_QPS_RESET);
    endpoint_move(p->b, RDMA_QPS_RESET);
    expect_no_cqe(p->a);
    CONNECT(p->a, p->b, .psn = 5000);
    for (int i = 0; i < COUNT; i++) {
        assert_traffic(p->a, p->b);
    }
}

static void test_through_loss(void)
{
    for (Datapath datapath = LOOPBACK; datapath <= TCP; datapath *= 2) {
        Pair p = pair_start(datapath, ",fault-drop=0.2");

        connect_deep(&p, RDMA_QP_RC);
        for (int i = 0; i < COUNT; i++) {
            post_and_spoil(p.a, PVRDMA_WR_RDMA_WRITE, i);
        }
        for (int i = 0; i < COUNT; i++) {
            EXPECT(p.a, i, SUCCESS);
            assert_filled(p.b->data + i * RDMA_MAX_INLINE, length_of(i), i);
        }
        g_assert_cmpuint(counter(p.one, "retransmissions"), >, 0);
        machine_stop(p.m);
    }
}

/* Some have been sent by then, and the rest are still in the ring. */
static void test_through_migration(void)
{
    Pair p = pair_start(ETHERNET, "");

    connect_deep(&p, RDMA_QP_RC);
    post_all(&p);
    migrate_by_file(p.m);
    migrate_by_file(p.m);
    receive_all(&p);
    machine_stop(p.m);
}

static void test_without_a_key(void)
{
    Pair p = pair_start(g_getenv("PVRDMA_IBDEV") ? MAPPED : LOOPBACK,
                        with_log(""));

    PAIR(&p);
    POST(p.a, RDMA_WRITE, .id = 1, .flags = INLINE, .length = 8);
    POST(p.a, RDMA_WRITE, .id = 2, .flags = INLINE, .length = 8, .lkey = 1);
    EXPECT(p.a, 1, SUCCESS);
    EXPECT(p.a, 2, LOC_PROT_ERR);
    machine_stop(p.m);
    g_assert_cmpint(log_count("request 0x2: inline data must be in registered "
                              "memory"), ==, 1);
}

TESTS(inline_tests)
{
    pair_test(EVERY_DATAPATH | RETRIES, "inline/late-receives",
              test_late_receives);
    pair_test(EVERY_DATAPATH, "inline/datagram", test_datagram_while_drained);
    pair_test(EVERY_DATAPATH | RETRIES, "inline/key-goes", test_key_goes);
    pair_test(EVERY_DATAPATH, "inline/longer", test_longer_fails);
    pair_test(LOOPBACK | MAPPED | RETRIES, "inline/reset", test_reset_forgets);
    plain_test(BUILT_IN, "inline/through-loss", test_through_loss);
    plain_test(BUILT_IN, "inline/through-migration", test_through_migration);
    plain_test(EVERY_DATAPATH, "inline/without-a-key", test_without_a_key);
}
