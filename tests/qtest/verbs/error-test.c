/*
 * The specification's classes of error, as both ends see them
 *
 * For each: the status at both ends, the event, which receives are consumed,
 * and the state of both QPs. wire-test.c has those that only a lying peer can
 * cause.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "tests.h"

#define BAD_KEY 0x7777700

/* What the responder makes of a request. Left out, it notices nothing. */
typedef struct Verdict {
    RdmaStatus requester;
    RdmaStatus receive;     /* the oldest receive completes with this */
    RdmaEvent event;        /* or there is this event, and it is flushed */
} Verdict;

typedef struct Case {
    const char *name;
    Wr request;
    Verdict verdict;
    Wr receive;
    Path path;
    /* rxe raises no events, and has its own mind about some statuses. */
    RdmaStatus rxe_requester;
    RdmaStatus rxe_receive;
    bool rxe_notices_nothing;
} Case;

static const Mr bad_mr = { .key = BAD_KEY };

#define REQUEST(op, ...) { .opcode = PVRDMA_WR_##op, __VA_ARGS__ }

static const Case cases[] = {
    { "a bad lkey", REQUEST(SEND, .length = 8, .lkey = BAD_KEY),
      { RDMA_LOC_PROT_ERR } },
    { "a READ into a bad lkey",
      REQUEST(RDMA_READ, .length = 8, .lkey = BAD_KEY),
      { RDMA_LOC_PROT_ERR } },
    { "an atomic of 4 bytes", REQUEST(ATOMIC_FETCH_AND_ADD, .length = 4),
      { RDMA_LOC_LEN_ERR } },
    { "an opcode that RC lacks", REQUEST(LSO),
      { RDMA_LOC_QP_OP_ERR } },

    { "a WRITE to a bad rkey",
      REQUEST(RDMA_WRITE, .length = 8, .remote = &bad_mr),
      { RDMA_REM_ACCESS_ERR, .event = RDMA_EVENT_QP_ACCESS_ERR } },
    { "a READ of a bad rkey",
      REQUEST(RDMA_READ, .length = 8, .remote = &bad_mr),
      { RDMA_REM_ACCESS_ERR, .event = RDMA_EVENT_QP_ACCESS_ERR } },
    { "an atomic on a bad rkey",
      REQUEST(ATOMIC_CMP_AND_SWP, .length = 8, .remote = &bad_mr),
      { RDMA_REM_ACCESS_ERR, .event = RDMA_EVENT_QP_ACCESS_ERR } },
    { "a WRITE with an immediate to a bad rkey",
      REQUEST(RDMA_WRITE_WITH_IMM, .length = 8, .remote = &bad_mr),
      { RDMA_REM_ACCESS_ERR, RDMA_LOC_ACCESS_ERR },
      .rxe_receive = RDMA_REM_ACCESS_ERR },
    { "a WRITE that the QP does not allow", REQUEST(RDMA_WRITE, .length = 8),
      { RDMA_REM_INV_REQ_ERR, .event = RDMA_EVENT_QP_REQ_ERR },
      .path = { .access = RDMA_ACCESS_REMOTE_READ } },
    { "an atomic that is not aligned",
      REQUEST(ATOMIC_FETCH_AND_ADD, .length = 8, .remote_offset = 4),
      { RDMA_REM_INV_REQ_ERR, .event = RDMA_EVENT_QP_ACCESS_ERR },
      .rxe_requester = RDMA_LOC_QP_OP_ERR, .rxe_notices_nothing = true },

    { "a SEND longer than its receive", REQUEST(SEND, .length = 100),
      { RDMA_REM_INV_REQ_ERR, RDMA_LOC_LEN_ERR }, { .length = 99 },
      .rxe_requester = RDMA_REM_OP_ERR, .rxe_receive = RDMA_LOC_QP_OP_ERR },
    { "a receive with a bad lkey", REQUEST(SEND, .length = 8),
      { RDMA_REM_OP_ERR, RDMA_LOC_PROT_ERR },
      { .length = 8, .lkey = BAD_KEY } },
};

static void expect_responder(Endpoint *ep, RdmaStatus receive, RdmaEvent event)
{
    if (!receive) {
        expect_no_cqe(ep);
        g_assert_cmpuint(ring_count(&ep->rq), ==, 2);
    } else {
        expect_cqe(ep, 101, receive);
        EXPECT(ep, 102, WR_FLUSH_ERR);
    }
    if (event) {
        expect_event(ep->dev, event, ep->handle);
    }
    expect_no_event(ep->dev);
    g_assert_cmpint(endpoint_state(ep), ==,
                    receive ? RDMA_QPS_ERR : RDMA_QPS_RTS);
}

static void run_case(Pair *p, const Case *c)
{
    Verdict verdict = c->verdict;
    Wr request = c->request, receive = c->receive;

    g_test_message("%s", c->name);
    if (verdict.event) {
        verdict.receive = RDMA_WR_FLUSH_ERR;
    }
    if (p->datapath & IBVERBS) {
        verdict = (Verdict) {
            c->rxe_requester ?: verdict.requester,
            c->rxe_notices_nothing ? 0 : c->rxe_receive ?: verdict.receive,
        };
    }
    pair_connect(p, &(EndpointOptions) {}, &c->path);
    receive.id = 101;
    post_recv(p->b, &receive);
    RECV(p->b, .id = 102, .length = 100);
    request.id = 1;
    request.no_doorbell = true;
    post_send(p->a, &request);
    POST(p->a, SEND, .id = 2);

    expect_cqe(p->a, 1, verdict.requester);
    EXPECT(p->a, 2, WR_FLUSH_ERR);
    g_assert_cmpint(endpoint_state(p->a), ==, RDMA_QPS_ERR);
    expect_responder(p->b, verdict.receive, verdict.event);
    expect_no_event(p->one);
}

static void test_connected(Pair *p)
{
    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        run_case(p, &cases[i]);
    }
}

static void test_bad_invalidation(Pair *p)
{
    PAIR(p, .kernel = true);
    RECV(p->b, .id = 101, .length = 8);
    RECV(p->b, .id = 102, .length = 8);
    POST(p->a, SEND_WITH_INV, .length = 8, .key = BAD_KEY);
    EXPECT(p->a, 0, REM_ACCESS_ERR);
    expect_responder(p->b, RDMA_LOC_ACCESS_ERR, 0);
}

/* The responder has done nothing wrong, and goes on. */
static void test_receiver_never_ready(Pair *p)
{
    PAIR_BY(p, .rnr_retry = 1);
    POST(p->a, SEND, .id = 1, .no_doorbell = true);
    POST(p->a, SEND, .id = 2);
    EXPECT(p->a, 1, RNR_RETRY_EXC_ERR);
    EXPECT(p->a, 2, WR_FLUSH_ERR);
    RECV(p->b);
    RECV(p->b);
    expect_responder(p->b, 0, 0);
}

static void test_datagram_too_long(Pair *p)
{
    for (int srq = 0; srq < 2; srq++) {
        uint64_t dropped = counter(p->two, "drop-too-long");

        PAIR(p, .type = RDMA_QP_UD, .srq = srq);
        fill(p->a->data, 2000, 1);
        RECV(p->b, .id = 7, .length = RDMA_GRH_BYTES + 100);
        for (uint32_t length = 101; length < 2000; length += 1000) {
            POST(p->a, SEND, .length = length);
            EXPECT(p->a, 0, SUCCESS);
            dropped++;
            AWAIT(p->m, counter(p->two, "drop-too-long") == dropped);
        }
        expect_no_cqe(p->b);
        expect_no_event(p->two);
        g_assert_cmpint(endpoint_state(p->b), ==, RDMA_QPS_RTS);

        POST(p->a, SEND, .length = 100);
        EXPECT(p->b, 7, SUCCESS);
        assert_filled(p->b->data + RDMA_GRH_BYTES, 100, 1);
        assert_zero(p->b->data + RDMA_GRH_BYTES + 100, 2000);
    }
}

/* This is the receiver's own mistake, and so its QP ends. */
static void test_datagram_bad_receive(Pair *p)
{
    PAIR(p, .type = RDMA_QP_UD);
    RECV(p->b, .id = 101, .length = 100, .lkey = BAD_KEY);
    RECV(p->b, .id = 102, .length = 100);
    POST(p->a, SEND, .length = 8);
    EXPECT(p->a, 0, SUCCESS);
    expect_responder(p->b, RDMA_LOC_PROT_ERR, 0);
    g_assert_cmpint(endpoint_state(p->a), ==, RDMA_QPS_RTS);
}

/* The QP stops sending, and keeps its receives. */
static void test_datagram_bad_send(Pair *p)
{
    const struct {
        Wr request;
        RdmaStatus status;
    } sends[] = {
        { REQUEST(SEND, .length = 8, .lkey = BAD_KEY), RDMA_LOC_PROT_ERR },
        { REQUEST(SEND, .length = RDMA_MTU_MAX + 1), RDMA_LOC_LEN_ERR },
        { REQUEST(RDMA_WRITE), RDMA_LOC_QP_OP_ERR },
    };

    for (int i = 0; i < ARRAY_SIZE(sends); i++) {
        PAIR(p, .type = RDMA_QP_UD);
        RECV(p->a, .id = 101, .length = 100);
        RECV(p->b, .length = 2 * PAGE);
        RECV(p->b, .length = 2 * PAGE);
        post_send(p->a, &sends[i].request);
        expect_cqe(p->a, 0, sends[i].status);
        g_assert_cmpint(endpoint_state(p->a), ==, RDMA_QPS_SQE);
        expect_no_event(p->one);
        expect_responder(p->b, 0, 0);
        POST(p->b, SEND);
        EXPECT(p->a, 101, SUCCESS);
    }
}

TESTS(error_tests)
{
    pair_test(EVERY_DATAPATH, "errors/connected", test_connected);
    pair_test(BUILT_IN, "errors/bad-invalidation", test_bad_invalidation);
    pair_test(EVERY_DATAPATH | RETRIES, "errors/receiver-never-ready",
              test_receiver_never_ready);
    pair_test(EVERY_DATAPATH, "errors/datagram-too-long",
              test_datagram_too_long);
    pair_test(EVERY_DATAPATH, "errors/datagram-bad-receive",
              test_datagram_bad_receive);
    pair_test(EVERY_DATAPATH, "errors/datagram-bad-send",
              test_datagram_bad_send);
}
