/*
 * Queues, on every datapath: arming, SRQs, errors, flushing, draining and reset
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "tests.h"
#include "workload.h"

static void expect_notification(Endpoint *ep)
{
    uint32_t handle;

    AWAIT(ep->m, take_interrupt(ep->dev, PVRDMA_VECTOR_CQ));
    ring_pop(&ep->dev->cq_events, &handle);
    g_assert_cmpuint(handle, ==, ep->cq->handle);
}

static void expect_no_notification(Endpoint *ep)
{
    machine_settle(ep->m);
    g_assert_false(take_interrupt(ep->dev, PVRDMA_VECTOR_CQ));
    g_assert_cmpuint(ring_count(&ep->dev->cq_events), ==, 0);
}

static void test_arm(Pair *p)
{
    PAIR(p);
    for (int round = 0; round < 2; round++) {
        assert_traffic(p->a, p->b);
        expect_no_notification(p->b);
        doorbell_cq(p->b, PVRDMA_UAR_CQ_ARM);
        doorbell_cq(p->b, PVRDMA_UAR_CQ_ARM_SOL);
        expect_no_notification(p->b);
        assert_traffic(p->a, p->b);
        expect_notification(p->b);
    }
}

static void test_arm_solicited(Pair *p)
{
    PAIR(p);
    doorbell_cq(p->b, PVRDMA_UAR_CQ_ARM_SOL);
    POST(p->b, RDMA_WRITE);
    EXPECT(p->b, 0, SUCCESS);
    /* A host's completions do not say which were solicited. */
    if (!(p->datapath & IBVERBS)) {
        assert_traffic(p->a, p->b);
    }
    expect_no_notification(p->b);
    RECV(p->b, .length = 3000);
    POST(p->a, SEND, .length = 3000, .flags = PVRDMA_SEND_SOLICITED);
    expect_notification(p->b);

    doorbell_cq(p->b, PVRDMA_UAR_CQ_ARM_SOL);
    RECV(p->b);
    endpoint_move(p->b, RDMA_QPS_ERR);
    expect_notification(p->b);
}

/* A guest that has been spinning stops, and must still get what comes. */
static void test_spin_then_sleep(Pair *p)
{
    PAIR(p);
    assert_traffic(p->a, p->b);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 50; i++) {
            doorbell_cq(p->b, PVRDMA_UAR_CQ_POLL);
        }
        assert_traffic(p->a, p->b);
    }
}

static void test_srq(Pair *p)
{
    Endpoint *a[2], *b[2];

    b[0] = ENDPOINT(p->two, .srq = true, .depth = 4);
    b[1] = ENDPOINT(p->two, .beside = b[0]);
    for (int i = 0; i < 2; i++) {
        a[i] = ENDPOINT(p->one);
        CONNECT(a[i], b[i]);
    }
    for (int i = 0; i < 20; i++) {
        assert_traffic(a[i % 2], b[i % 2]);
    }

    for (int i = 0; i < 4; i++) {
        RECV(b[0], .id = i);
    }
    DO(p->two, MODIFY_SRQ,
       .modify_srq = { b[0]->srq->handle, PVRDMA_SRQ_ATTR_LIMIT, { 0, 0, 3 } });
    for (int i = 0; i < 3; i++) {
        POST(a[1], SEND);
        EXPECT(b[1], i, SUCCESS);
        if (i == 1) {
            expect_event(p->two, RDMA_EVENT_SRQ_LIMIT_REACHED,
                         b[0]->srq->handle);
        }
        expect_no_event(p->two);
    }

    endpoint_move(b[1], RDMA_QPS_ERR);
    expect_event(p->two, RDMA_EVENT_QP_LAST_WQE_REACHED, b[1]->handle);
    expect_no_cqe(b[1]);
    POST(a[0], SEND);
    EXPECT(b[0], 3, SUCCESS);
}

static void test_datagram_srq(Pair *p)
{
    PAIR(p, .type = RDMA_QP_UD, .srq = true);
    assert_traffic(p->a, p->b);
}

/* Sends and receives may interleave, but each kind is in order. */
static void expect_flushes(Endpoint *ep, int first, int sends, int recvs)
{
    int next[2] = { first, 100 };

    for (int i = 0; i < sends + recvs; i++) {
        PvrdmaCqe cqe = await_cqe(ep);

        g_assert_cmpuint(cqe.status, ==, PVRDMA_WC_WR_FLUSH_ERR);
        g_assert_cmpuint(cqe.wr_id, ==, next[cqe.wr_id >= 100]++);
    }
    g_assert_cmpint(next[0], ==, first + sends);
    expect_no_cqe(ep);
    g_assert_cmpuint(ring_count(&ep->sq) + ring_count(&ep->rq), ==, 0);
}

static void test_flush(Pair *p)
{
    PAIR(p);
    for (int i = 0; i < 5; i++) {
        RECV(p->a, .id = 100 + i, .length = 10);
        POST(p->a, SEND, .id = i, .length = 10, .unsignaled = i % 2);
    }
    endpoint_move(p->a, RDMA_QPS_ERR);
    expect_flushes(p->a, 0, 5, 5);

    /* This is how Linux drains a QP. */
    POST(p->a, RDMA_WRITE, .id = 5, .unsignaled = true);
    RECV(p->a, .id = 100);
    expect_flushes(p->a, 5, 1, 1);
}

static void test_error_in_order(Pair *p)
{
    const Mr bad = { .key = 0x7777700 };

    for (int remote = 0; remote < 2; remote++) {
        PAIR(p);
        RECV(p->a, .id = 100);
        POST(p->a, RDMA_WRITE, .id = 0, .length = 3000, .no_doorbell = true);
        POST(p->a, RDMA_WRITE, .id = 1, .length = 8, .no_doorbell = true,
             .unsignaled = true, .remote = remote ? &bad : NULL,
             .lkey = remote ? 0 : bad.key);
        fill(p->a->data + 4000, 8, 1);
        POST(p->a, RDMA_WRITE, .id = 2, .offset = 4000, .length = 8);
        EXPECT(p->a, 0, SUCCESS);
        expect_cqe(p->a, 1, remote ? PVRDMA_WC_REM_ACCESS_ERR
                                   : PVRDMA_WC_LOC_PROT_ERR);
        expect_flushes(p->a, 2, 1, 1);
        g_assert_cmpint(endpoint_state(p->a), ==, RDMA_QPS_ERR);
        assert_zero(p->b->data, 8);
    }
}

static void test_receive_errors(Pair *p)
{
    PAIR(p);
    RECV(p->b, .length = 99);
    POST(p->a, SEND, .length = 100);
    /* rxe gives these another name at the sender. */
    g_assert_cmpuint(await_cqe(p->a).status, ==,
                     p->datapath & IBVERBS ? PVRDMA_WC_REM_OP_ERR
                                           : PVRDMA_WC_REM_INV_REQ_ERR);
    g_assert_cmpuint(await_cqe(p->b).status, ==,
                     p->datapath & IBVERBS ? PVRDMA_WC_LOC_QP_OP_ERR
                                           : PVRDMA_WC_LOC_LEN_ERR);

    PAIR(p);
    RECV(p->b, .id = 1, .length = 100);
    RECV(p->b, .id = 2, .length = 100, .lkey = 0x7777700);
    expect_no_cqe(p->b);
    POST(p->a, SEND, .length = 100);
    POST(p->a, SEND, .length = 100);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->a, 0, REM_OP_ERR);
    EXPECT(p->b, 1, SUCCESS);
    EXPECT(p->b, 2, LOC_PROT_ERR);
}

static void test_retries_run_out(Pair *p)
{
    PAIR_BY(p, .rnr_retry = 2);
    POST(p->a, SEND);
    EXPECT(p->a, 0, RNR_RETRY_EXC_ERR);

    PAIR_BY(p, .retry_cnt = 2);
    DO(p->two, DESTROY_QP, .handle = p->b->handle);
    POST(p->a, SEND, .id = 0);
    POST(p->a, SEND, .id = 1);
    if (!(p->datapath & IBVERBS)) {
        machine_pass_time(p->m, 10 * NANOSECONDS_PER_SECOND);
    }
    EXPECT(p->a, 0, RETRY_EXC_ERR);
    expect_flushes(p->a, 1, 1, 0);
}

static void test_bad_atomics(Pair *p)
{
    PAIR(p);
    POST(p->a, ATOMIC_FETCH_AND_ADD, .length = 8, .remote_offset = 4);
    /* rxe does not even send it. */
    expect_cqe(p->a, 0, p->datapath & IBVERBS ? PVRDMA_WC_LOC_QP_OP_ERR
                                              : PVRDMA_WC_REM_INV_REQ_ERR);
    PAIR(p);
    POST(p->a, ATOMIC_FETCH_AND_ADD, .length = 4);
    EXPECT(p->a, 0, LOC_LEN_ERR);
    PAIR_BY(p, .rd_atomic = NONE);
    POST(p->a, ATOMIC_FETCH_AND_ADD, .length = 8);
    EXPECT(p->a, 0, LOC_QP_OP_ERR);
}

static void test_datagram_error(Pair *p)
{
    PAIR(p, .type = RDMA_QP_UD);
    POST(p->a, SEND, .id = 0, .length = 4097, .no_doorbell = true);
    POST(p->a, SEND, .id = 1);
    EXPECT(p->a, 0, LOC_LEN_ERR);
    expect_flushes(p->a, 1, 1, 0);
    g_assert_cmpint(endpoint_state(p->a), ==, RDMA_QPS_SQE);
    assert_traffic(p->b, p->a);
    endpoint_move(p->a, RDMA_QPS_RTS);
    assert_traffic(p->a, p->b);
    POST(p->a, RDMA_WRITE);
    EXPECT(p->a, 0, LOC_QP_OP_ERR);
}

static void test_sq_drain(Pair *p)
{
    PAIR(p);
    POST(p->a, SEND, .id = 1);
    DO(p->one, MODIFY_QP, .modify_qp = {
        p->a->handle, RDMA_ATTR_STATE | RDMA_ATTR_SQD_NOTIFY,
        { .state = RDMA_QPS_SQD, .sqd_notify = true },
    });
    POST(p->a, RDMA_WRITE, .id = 2);
    g_assert_true(DO(p->one, QUERY_QP,
                     .handle = p->a->handle)->qp_attr.sq_draining);
    expect_no_event(p->one);
    RECV(p->b);
    EXPECT(p->a, 1, SUCCESS);
    expect_event(p->one, RDMA_EVENT_SQ_DRAINED, p->a->handle);
    expect_no_cqe(p->a);
    endpoint_move(p->a, RDMA_QPS_RTS);
    EXPECT(p->a, 2, SUCCESS);
}

static void test_qp_reset(Pair *p)
{
    PAIR(p);
    assert_traffic(p->a, p->b);
    POST(p->a, SEND, .length = 3000);
    RECV(p->a, .length = 10);
    endpoint_move(p->a, RDMA_QPS_RESET);
    endpoint_move(p->b, RDMA_QPS_RESET);
    expect_no_cqe(p->a);
    CONNECT(p->a, p->b, .psn = 500);
    assert_traffic(p->a, p->b);
    assert_traffic(p->b, p->a);
}

/* Returns whether the reset came before the last WRITE had ended. */
static bool reset_in_mid_transfer(Pair *p)
{
    enum { WRITES = 256 };

    PAIR(p, .size = 4 * MiB, .depth = WRITES);
    fill(p->a->data, 4 * MiB, 1);
    for (int i = 1; i <= WRITES; i++) {
        POST(p->a, RDMA_WRITE, .length = 4 * MiB, .no_doorbell = i < WRITES);
    }
    AWAIT(p->m, qatomic_read(&p->b->data[0]));
    reg_write(p->two, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    memset(p->b->data, 0, 4 * MiB);
    machine_pass_time(p->m, 200 * SCALE_MS);
    assert_zero(p->b->data, 4 * MiB);
    g_assert_cmpuint(device_usage(p->two, "qp"), ==, 0);
    return count_successes(p->a) < WRITES;
}

static void test_reset_in_mid_transfer(Pair *p)
{
    for (int attempts = 1; !reset_in_mid_transfer(p); attempts++) {
        g_assert_cmpint(attempts, <, 10);
        pair_reset(p);
    }
}

static void test_cq_overflow(Pair *p)
{
    Endpoint *a = ENDPOINT(p->one), *b = ENDPOINT(p->two);

    CONNECT(a, b);
    PAIR(p, .cq_depth = 2);
    for (int i = 0; i < 3; i++) {
        POST(p->a, RDMA_WRITE, .id = i);
    }
    expect_event(p->one, RDMA_EVENT_CQ_ERR, p->a->cq->handle);
    expect_event(p->one, RDMA_EVENT_QP_FATAL, p->a->handle);
    g_assert_true(take_interrupt(p->one, PVRDMA_VECTOR_ASYNC));
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->a, 1, SUCCESS);
    expect_no_cqe(p->a);
    assert_traffic(a, b);
}

static void test_forced_error(Pair *p)
{
    PAIR(p);
    RECV(p->a, .id = 100);
    POST(p->a, SEND);
    qtest_qmp_assert_success(p->m->qts, "{'execute': 'rdma-fail-qp', "
                             "'arguments': {'id': 'rdma1', 'qpn': %u}}",
                             p->a->qpn);
    expect_event(p->one, RDMA_EVENT_QP_FATAL, p->a->handle);
    expect_flushes(p->a, 0, 1, 1);
}

/* This is how the device behaves on a weakly ordered host. */
static void test_receives_need_doorbell(void)
{
    Pair p = pair_start(LOOPBACK, ",x-receives-need-doorbell=on");

    for (int srq = 0; srq <= 1; srq++) {
        PAIR(&p, .srq = srq);
        /* There are more rounds than the ring's indices have values. */
        for (int id = 1; id <= 40; id++) {
            RECV(p.b, .id = id, .no_doorbell = true);
            POST(p.a, SEND, .id = id);
            expect_no_cqe(p.b);
            doorbell_rq(p.b);
            EXPECT(p.b, id, SUCCESS);
            EXPECT(p.a, id, SUCCESS);
        }
    }
    machine_stop(p.m);
}

TESTS(queue_tests)
{
    pair_test(EVERY_DATAPATH, "arm", test_arm);
    pair_test(EVERY_DATAPATH, "arm-solicited", test_arm_solicited);
    pair_test(EVERY_DATAPATH, "spin-then-sleep", test_spin_then_sleep);
    pair_test(EVERY_DATAPATH, "srq", test_srq);
    pair_test(EVERY_DATAPATH, "datagram-srq", test_datagram_srq);
    pair_test(EVERY_DATAPATH | RETRIES, "flush", test_flush);
    pair_test(EVERY_DATAPATH, "error-in-order", test_error_in_order);
    pair_test(EVERY_DATAPATH, "receive-errors", test_receive_errors);
    pair_test(EVERY_DATAPATH | RETRIES, "retries-run-out",
              test_retries_run_out);
    pair_test(EVERY_DATAPATH, "bad-atomics", test_bad_atomics);
    pair_test(EVERY_DATAPATH, "datagram-error", test_datagram_error);
    pair_test(EVERY_DATAPATH | RETRIES, "sq-drain", test_sq_drain);
    pair_test(EVERY_DATAPATH | RETRIES, "qp-reset", test_qp_reset);
    pair_test(EVERY_DATAPATH | RETRIES, "reset-in-mid-transfer",
              test_reset_in_mid_transfer);
    pair_test(EVERY_DATAPATH, "cq-overflow", test_cq_overflow);
    pair_test(EVERY_DATAPATH | RETRIES, "forced-error", test_forced_error);
    plain_test(LOOPBACK, "receives-need-doorbell", test_receives_need_doorbell);
}
