/*
 * The transport against a far end that loses, repeats and lies
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "tests.h"

#define MTU 1024

static uint8_t payload[8 * MTU];

static void expect_run(Wire *w, int first_opcode, uint32_t from, uint32_t to)
{
    for (uint32_t psn = from; psn < to; psn++) {
        Packet packet = wire_expect(w, first_opcode + !!psn + (psn == to - 1),
                                    psn);

        g_assert_cmpmem(packet.data, packet.length, w->ep->data + psn * MTU,
                        MTU);
    }
    wire_expect_silence(w);
}

static void test_headers(Wire *w)
{
    for (int kind = GID_IPV4; kind <= GID_IPV6; kind++) {
        Endpoint *ep = WIRE_CONNECT(w, .gid_kind = kind, .psn = 5);
        Packet packet;

        fill(ep->data, 3, 1);
        POST(ep, RDMA_WRITE_WITH_IMM, .length = 3, .remote_offset = 8,
             .imm = 0x01020304, .flags = PVRDMA_SEND_SOLICITED);
        packet = wire_expect(w, WRITE_ONLY_IMM, 5);
        g_assert_true(packet.solicited && packet.ack_request);
        g_assert_cmphex(packet.pkey, ==, 0xffff);
        g_assert_cmphex(packet.addr, ==, w->far.mr.iova + 8);
        g_assert_cmphex(packet.rkey, ==, w->far.mr.key);
        g_assert_cmphex(packet.imm, ==, 0x01020304);
        g_assert_cmpuint(packet.total, ==, 3);
        g_assert_cmpmem(packet.data, packet.length, ep->data, 3);

        POST(ep, ATOMIC_CMP_AND_SWP, .length = 8, .compare_add = 1, .swap = 2);
        packet = wire_expect(w, CMP_SWAP, 6);
        g_assert_cmpuint(packet.compare, ==, 1);
        g_assert_cmpuint(packet.swap_add, ==, 2);
        INJECT(w, ATOMIC_ACK, 6, .original = 0x0102030405060708);
        EXPECT(ep, 0, SUCCESS);
        EXPECT(ep, 0, SUCCESS);
        g_assert_cmphex(ldq_le_p(ep->data), ==, 0x0102030405060708);

        POST(ep, RDMA_WRITE, .flags = PVRDMA_SEND_SOLICITED);
        g_assert_false(wire_expect(w, WRITE_ONLY, 7).solicited);
    }
}

static void test_lost_request(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    fill(ep->data, 4 * MTU, 1);
    POST(ep, SEND, .length = 4 * MTU);
    expect_run(w, SEND_FIRST, 0, 4);
    INJECT(w, ACK, 1, .syndrome = AETH_SEQUENCE);
    expect_run(w, SEND_FIRST, 1, 4);

    /* The path has lost a packet, so it now gets only 1 ms. */
    INJECT(w, ACK, 1, .syndrome = AETH_ACK);
    wire_expect_silence_for(w, SCALE_MS);
    expect_run(w, SEND_FIRST, 2, 4);
    expect_no_cqe(ep);

    INJECT(w, ACK, 4, .syndrome = AETH_ACK);
    INJECT(w, ACK, 0, .syndrome = AETH_ACCESS);
    expect_no_cqe(ep);
    INJECT(w, ACK, 3, .syndrome = AETH_ACK);
    INJECT(w, ACK, 3, .syndrome = AETH_ACK);
    EXPECT(ep, 0, SUCCESS);
    machine_pass_time(w->m, 10 * TIMEOUT_NS);
    wire_expect_silence(w);
    expect_no_cqe(ep);
}

static void test_lost_response(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);
    Packet again;

    fill(payload, 3 * MTU, 1);
    POST(ep, RDMA_READ, .id = 1, .length = 3 * MTU);
    POST(ep, SEND, .id = 2);
    wire_expect(w, READ_REQUEST, 0);
    wire_expect(w, SEND_ONLY, 3);
    INJECT(w, RESPONSE_FIRST, 0, .data = payload, .length = MTU);
    INJECT(w, RESPONSE_LAST, 2, .data = payload + 2 * MTU, .length = MTU);
    INJECT(w, ACK, 3, .syndrome = AETH_ACK);
    expect_no_cqe(ep);

    again = wire_expect(w, READ_REQUEST, 1);
    g_assert_cmphex(again.addr, ==, w->far.mr.iova + MTU);
    g_assert_cmpuint(again.total, ==, 2 * MTU);
    wire_expect(w, SEND_ONLY, 3);
    wire_expect_silence(w);
    INJECT(w, RESPONSE_FIRST, 1, .data = payload + MTU, .length = MTU);
    INJECT(w, RESPONSE_LAST, 2, .data = payload + 2 * MTU, .length = MTU);
    INJECT(w, ACK, 3, .syndrome = AETH_ACK);
    EXPECT(ep, 1, SUCCESS);
    EXPECT(ep, 2, SUCCESS);
    assert_filled(ep->data, 3 * MTU, 1);
}

static void test_fence_and_depth(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w, .rd_atomic = 1);

    POST(ep, RDMA_READ);
    POST(ep, RDMA_READ);
    POST(ep, SEND, .flags = PVRDMA_SEND_FENCE);
    for (int psn = 0; psn < 2; psn++) {
        wire_expect(w, READ_REQUEST, psn);
        wire_expect_silence(w);
        INJECT(w, RESPONSE_ONLY, psn);
    }
    wire_expect(w, SEND_ONLY, 2);
}

static void test_local_operation_once(Wire *w)
{
    Endpoint *ep = WIRE_ENDPOINT(w, .kernel = true);
    Mr mr = fast_mr_new(ep, 1);

    mr.data = ep->data;
    POST(ep, SEND, .id = 1);
    post_fast_reg(ep, &mr, PAGE, 0);
    POST(ep, SEND, .id = 2);
    g_assert_cmpint(wire_drain(w), ==, 2);
    machine_pass_time(w->m, TIMEOUT_NS);
    g_assert_cmpint(wire_drain(w), ==, 2);
    INJECT(w, ACK, 1, .syndrome = AETH_ACK);
    EXPECT(ep, 1, SUCCESS);
    EXPECT(ep, mr.key, SUCCESS);
    EXPECT(ep, 2, SUCCESS);
}

/* The SEND is read again for its retry, so its key must last until then. */
static void test_invalidation_waits(Wire *w)
{
    Endpoint *ep = WIRE_ENDPOINT(w, .kernel = true);
    Mr mr = fast_mr_new(ep, 1);

    mr.data = ep->data;
    fill(ep->data, 8, 1);
    post_fast_reg(ep, &mr, PAGE, 0);
    POST(ep, SEND, .id = 1, .sges = &(PvrdmaSge) { mr.iova, 8, mr.key },
         .num_sge = 1);
    POST(ep, LOCAL_INV, .id = 2, .key = mr.key);
    wire_expect(w, SEND_ONLY, 0);
    machine_pass_time(w->m, TIMEOUT_NS);
    assert_filled(wire_expect(w, SEND_ONLY, 0).data, 8, 1);
    INJECT(w, ACK, 0, .syndrome = AETH_ACK);
    EXPECT(ep, mr.key, SUCCESS);
    EXPECT(ep, 1, SUCCESS);
    EXPECT(ep, 2, SUCCESS);
}

static int count_attempts(Wire *w)
{
    int attempts = 0;

    POST(w->ep, SEND);
    while (!ring_count(&w->ep->cq->ring)) {
        attempts += wire_drain(w);
        machine_pass_time(w->m, TIMEOUT_NS);
        g_assert_cmpint(attempts, <, 200);
    }
    EXPECT(w->ep, 0, RETRY_EXC_ERR);
    return attempts;
}

static void test_patience(Wire *w)
{
    WIRE_CONNECT(w);
    g_assert_cmpint(count_attempts(w), ==,
                    DIV_ROUND_UP(10 * NANOSECONDS_PER_SECOND, TIMEOUT_NS));
}

/* The QP's timer is 2.1 s, and its budget 17.2 s. */
static void test_early_retries(Wire *w)
{
    POST(WIRE_CONNECT(w, .timeout = 19), SEND);
    for (int64_t wait = 1; wait <= 32; wait *= 2) {
        g_assert_cmpint(wire_drain(w), ==, 1);
        wire_expect_silence_for(w, wait * TIMEOUT_NS);
    }
    for (int64_t waited = 63; waited < 8 * 32; waited += 32) {
        g_assert_cmpint(wire_drain(w), ==, 1);
        expect_no_cqe(w->ep);
        machine_pass_time(w->m, 32 * (int64_t)TIMEOUT_NS);
    }
    EXPECT(w->ep, 0, RETRY_EXC_ERR);
}

static void test_exact_retries(void)
{
    Wire *w = wire_start(",patience-ms=0");

    WIRE_CONNECT(w, .retry_cnt = 7);
    g_assert_cmpint(count_attempts(w), ==, 8);
    WIRE_CONNECT(w, .retry_cnt = NONE);
    g_assert_cmpint(count_attempts(w), ==, 1);

    POST(WIRE_CONNECT(w, .timeout = NONE), SEND);
    machine_pass_time(w->m, 1000 * NANOSECONDS_PER_SECOND);
    g_assert_cmpint(wire_drain(w), ==, 1);
    expect_no_cqe(w->ep);
    wire_stop(w);
}

static void test_peer_not_ready(Wire *w)
{
    for (int allowed = 6; allowed <= 7; allowed++) {
        Endpoint *ep = WIRE_CONNECT(w, .rnr_retry = allowed);

        POST(ep, SEND);
        for (int i = 0; i < (allowed == 7 ? 30 : 7); i++) {
            wire_expect(w, SEND_ONLY, 0);
            INJECT(w, ACK, 0, .syndrome = AETH_RNR | RNR_TIMER_CODE);
            wire_expect_silence_for(w, RNR_DELAY_NS);
        }
        INJECT(w, ACK, 0, .syndrome = AETH_ACK);
        expect_cqe(ep, 0, allowed == 7 ? PVRDMA_WC_SUCCESS
                                       : PVRDMA_WC_RNR_RETRY_EXC_ERR);
    }
}

static void test_bad_answers(Wire *w)
{
    const struct {
        Packet answer;
        int status;
    } cases[] = {
        { { ACK, .syndrome = AETH_INVALID }, PVRDMA_WC_REM_INV_REQ_ERR },
        { { ACK, .syndrome = AETH_ACCESS }, PVRDMA_WC_REM_ACCESS_ERR },
        { { ACK, .syndrome = AETH_OPERATION }, PVRDMA_WC_REM_OP_ERR },
        { { ACK, .syndrome = 0x7f }, PVRDMA_WC_BAD_RESP_ERR },
        { { ATOMIC_ACK }, PVRDMA_WC_BAD_RESP_ERR },
        { { RESPONSE_ONLY, .length = 7 }, PVRDMA_WC_LOC_LEN_ERR },
        { { RESPONSE_ONLY, .data = payload, .length = 9 },
          PVRDMA_WC_LOC_LEN_ERR },
    };

    fill(payload, 9, 1);
    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        POST(WIRE_CONNECT(w), RDMA_READ, .length = 8);
        wire_send(w, &cases[i].answer);
        expect_cqe(w->ep, 0, cases[i].status);
        g_assert_cmpint(endpoint_state(w->ep), ==, RDMA_QPS_ERR);
        expect_no_event(w->dev);
        assert_zero(w->ep->data, 16);
    }
}

static void test_reordered_request(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    fill(payload, 4 * MTU, 1);
    RECV(ep, .id = 1, .length = 4 * MTU);
    RECV(ep, .id = 2, .length = 4 * MTU);
    INJECT(w, SEND_FIRST, 0, .data = payload, .length = MTU);
    INJECT(w, SEND_MIDDLE, 2, .length = MTU);
    INJECT(w, SEND_LAST, 3, .length = MTU);
    wire_expect_ack(w, 1, AETH_SEQUENCE);
    wire_expect_silence(w);

    for (int round = 0; round < 2; round++) {
        for (int psn = 0; psn < 4; psn++) {
            INJECT(w, SEND_FIRST + !!psn + (psn == 3), psn, .length = MTU,
                   .data = round ? NULL : payload + psn * MTU);
        }
        g_assert_cmpuint(wire_expect(w, ACK, 3).msn, ==, 1);
    }
    g_assert_cmpuint(EXPECT(ep, 1, SUCCESS).byte_len, ==, 4 * MTU);
    expect_no_cqe(ep);
    assert_filled(ep->data, 4 * MTU, 1);
}

static void test_repeated_rd_atomics(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);
    Mr *mr = &ep->mr;

    stq_le_p(ep->data, 40);
    fill(ep->data + 8, 2 * MTU, 1);
    for (int round = 0; round < 2; round++) {
        INJECT(w, FETCH_ADD, 0, .addr = mr->iova, .rkey = mr->key,
               .swap_add = 2);
        g_assert_cmpuint(wire_expect(w, ATOMIC_ACK, 0).original, ==, 40);
        INJECT(w, READ_REQUEST, 1, .addr = mr->iova + 8, .rkey = mr->key,
               .total = 2 * MTU);
        assert_filled(wire_expect(w, RESPONSE_FIRST, 1).data, MTU, 1);
        wire_expect(w, RESPONSE_LAST, 2);
    }
    g_assert_cmpuint(ldq_le_p(ep->data), ==, 42);

    INJECT(w, READ_REQUEST, 2, .addr = mr->iova + 8, .rkey = mr->key,
           .total = MTU);
    wire_expect(w, RESPONSE_ONLY, 2);
    /* A duplicate that asks for more, or by a bad key, gets nothing. */
    INJECT(w, READ_REQUEST, 2, .addr = mr->iova, .rkey = mr->key,
           .total = 2 * MTU);
    INJECT(w, READ_REQUEST, 2, .addr = mr->iova, .rkey = 1, .total = MTU);
    wire_expect_silence(w);
    g_assert_cmpint(endpoint_state(ep), ==, RDMA_QPS_RTS);
}

static void test_no_receive(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    INJECT(w, SEND_ONLY, 0);
    INJECT(w, SEND_ONLY, 1);
    wire_expect_ack(w, 0, AETH_RNR | RNR_TIMER_CODE);
    wire_expect_silence(w);
    RECV(ep);
    INJECT(w, SEND_ONLY, 0);
    wire_expect_ack(w, 0, AETH_ACK);
    EXPECT(ep, 0, SUCCESS);
}

static void test_first_packet_in_rtr(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    endpoint_move(ep, RDMA_QPS_RESET);
    command_ok(w->dev, transition(ep, RDMA_QPS_INIT, &(Path) {}));
    INJECT(w, WRITE_ONLY, 0);
    wire_expect_silence(w);
    command_ok(w->dev, transition(ep, RDMA_QPS_RTR, &(Path) {}));
    INJECT(w, WRITE_ONLY, 0);
    INJECT(w, WRITE_ONLY, 1);
    expect_event(w->dev, RDMA_EVENT_COMM_EST, ep->handle);
    expect_no_event(w->dev);
}

static void test_invalid_requests(Wire *w)
{
    const RdmaEvent opcode = RDMA_EVENT_QP_REQ_ERR;
    const RdmaEvent length = RDMA_EVENT_QP_ACCESS_ERR;
    const struct {
        Packet request;
        RdmaEvent event;
    } cases[] = {
        { { RESERVED_RC }, opcode },
        { { SEND_MIDDLE, .length = MTU }, opcode },
        { { WRITE_LAST, .length = 4 }, opcode },
        { { SEND_FIRST, .length = MTU - 4 }, length },
        { { WRITE_ONLY, .total = 4, .length = 8 }, length },
        { { WRITE_ONLY, .total = 8, .length = 4 }, length },
        { { WRITE_ONLY, .total = 2 * MTU, .length = 2 * MTU }, length },
        { { WRITE_FIRST, .total = MTU, .length = MTU }, length },
        { { READ_REQUEST, .total = 4, .length = 4 }, length },
        { { READ_REQUEST, .total = UINT32_MAX }, length },
    };

    fill(payload, 2 * MTU, 1);
    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        Endpoint *ep = WIRE_CONNECT(w);
        Packet request = cases[i].request;

        request.addr = ep->mr.iova;
        request.rkey = ep->mr.key;
        request.data = payload;
        wire_send(w, &request);
        wire_expect_ack(w, 0, AETH_INVALID);
        expect_event(w->dev, cases[i].event, ep->handle);
        g_assert_cmpint(endpoint_state(ep), ==, RDMA_QPS_ERR);
        assert_zero(ep->data, 2 * MTU);
    }
    WIRE_CONNECT(w, .rd_atomic = NONE);
    INJECT(w, READ_REQUEST, 0);
    wire_expect_ack(w, 0, AETH_INVALID);
    expect_event(w->dev, RDMA_EVENT_QP_ACCESS_ERR, w->ep->handle);
}

/*
 * Where the request has taken a receive, that reports it in place of an event.
 */
static void test_invalid_with_a_receive(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    RECV(ep, .id = 1, .length = 4 * MTU);
    INJECT(w, SEND_FIRST, 0, .length = MTU);
    INJECT(w, WRITE_ONLY, 1);
    wire_expect_ack(w, 1, AETH_INVALID);
    EXPECT(ep, 1, REM_INV_REQ_ERR);

    ep = WIRE_CONNECT(w);
    RECV(ep, .id = 2);
    INJECT(w, WRITE_ONLY_IMM, 0, .addr = ep->mr.iova, .rkey = ep->mr.key,
           .total = 8, .length = 4);
    wire_expect_ack(w, 0, AETH_INVALID);
    EXPECT(ep, 2, REM_INV_REQ_ERR);
    expect_no_event(w->dev);
}

static void test_key_goes_in_mid_write(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    fill(payload, MTU, 1);
    INJECT(w, WRITE_FIRST, 0, .addr = ep->mr.iova, .rkey = ep->mr.key,
           .total = 2 * MTU, .length = MTU);
    DO(w->dev, DESTROY_MR, .handle = ep->mr.handle);
    INJECT(w, WRITE_LAST, 1, .data = payload, .length = MTU);
    wire_expect_ack(w, 1, AETH_ACCESS);
    expect_event(w->dev, RDMA_EVENT_QP_ACCESS_ERR, ep->handle);
    assert_zero(ep->data, 2 * MTU);
}

#define DROPS(w, cause, action)                                     \
    do {                                                            \
        uint64_t before = counter(w->dev, cause);                   \
                                                                    \
        action;                                                     \
        wire_expect_silence(w);                                     \
        g_assert_cmpuint(counter(w->dev, cause), ==, before + 1);   \
    } while (0)

static void test_counted_drops(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);
    uint8_t frame[MAX_FRAME], inner[12];
    size_t size = wire_build(w, &(Packet) { SEND_ONLY, .length = 8 }, frame);

    RECV(ep, .length = 8);
    DROPS(w, "drop-malformed", wire_send_frame(w, frame, size - 1));
    frame[size - 5] ^= 1;
    DROPS(w, "drop-icrc", wire_send_frame(w, frame, size));
    DROPS(w, "drop-malformed", INJECT(w, RESERVED_UD, 0));
    DROPS(w, "drop-no-qp", INJECT(w, SEND_ONLY, 0, .qpn = 0x777));
    DROPS(w, "drop-no-qp", INJECT(w, UD_SEND, 0, .qkey = QKEY));
    DROPS(w, "drop-pkey", INJECT(w, SEND_ONLY, 0, .pkey = 0x8001));
    DROPS(w, "drop-wrong-peer", INJECT(w, SEND_ONLY, 0, .from = 8));

    wire_headers(w, &(Packet) { SEND_ONLY }, inner);
    inner[1] = 0x30;    /* padding, with no payload to hold it */
    DROPS(w, "drop-malformed", wire_send_frame(
        w, frame, wire_wrap(w, FAR_NUMBER, inner, sizeof(inner), frame)));
    inner[0] = WRITE_ONLY;
    inner[1] = 0;
    DROPS(w, "drop-malformed", wire_send_frame(
        w, frame, wire_wrap(w, FAR_NUMBER, inner, sizeof(inner), frame)));

    machine_pause(w->m);
    DROPS(w, "drop-stopped", INJECT(w, SEND_ONLY, 0));
    machine_resume(w->m);
    expect_no_cqe(ep);
    INJECT(w, SEND_ONLY, 0);
    EXPECT(ep, 0, SUCCESS);
}

static void test_more_counted_drops(Wire *w)
{
    Endpoint *ep = WIRE_ENDPOINT(w, .type = RDMA_QP_UD);

    RECV(ep, .length = 100);
    DROPS(w, "drop-no-qp", INJECT(w, SEND_ONLY, 0));
    expect_no_cqe(ep);

    ep = WIRE_CONNECT(w);
    DO(w->dev, DESTROY_BIND, .handle = GID_IPV4);
    DROPS(w, "drop-link", POST(ep, SEND));
}

static void test_path_mtu_above_the_port(Wire *w)
{
    nic_set_mtu(w->dev, 1500);
    WIRE_CONNECT(w, .mtu = 1024);
    g_assert_cmpuint(counter(w->dev, "guest-errors"), ==, 0);
    WIRE_CONNECT(w, .mtu = 2048);
    g_assert_cmpuint(counter(w->dev, "guest-errors"), ==, 1);
    g_assert_true(info_has(w->dev, "path MTU 2048 is above the port's 1024"));
}

/* Nobody reads the socket, so the netdev fills up. */
static void test_blocked_link(Wire *w)
{
    Endpoint *ep = WIRE_ENDPOINT(w, .size = 2 * MiB);
    uint64_t dropped = counter(w->dev, "drop-link");

    POST(ep, RDMA_WRITE, .length = 2 * MiB);
    wire_ack_until_link_is_full(w);
    for (int i = 0; i < 1100; i++) {
        INJECT(w, WRITE_ONLY, i);
    }
    g_assert_cmpuint(counter(w->dev, "drop-link"), >, dropped);
    for (int i = 0; i < 200; i++) {
        machine_pass_time(w->m, TIMEOUT_NS);
    }
    EXPECT(ep, 0, RETRY_EXC_ERR);
}

TESTS(wire_tests)
{
    wire_test("headers", test_headers);
    wire_test("lost-request", test_lost_request);
    wire_test("lost-response", test_lost_response);
    wire_test("fence-and-depth", test_fence_and_depth);
    wire_test("local-operation-once", test_local_operation_once);
    wire_test("invalidation-waits", test_invalidation_waits);
    wire_test("patience", test_patience);
    wire_test("early-retries", test_early_retries);
    plain_test(ETHERNET, "wire/exact-retries", test_exact_retries);
    wire_test("peer-not-ready", test_peer_not_ready);
    wire_test("bad-answers", test_bad_answers);
    wire_test("reordered-request", test_reordered_request);
    wire_test("repeated-fetches", test_repeated_rd_atomics);
    wire_test("no-receive", test_no_receive);
    wire_test("first-packet-in-rtr", test_first_packet_in_rtr);
    wire_test("invalid-requests", test_invalid_requests);
    wire_test("invalid-with-a-receive", test_invalid_with_a_receive);
    wire_test("key-goes-in-mid-write", test_key_goes_in_mid_write);
    wire_test("counted-drops", test_counted_drops);
    wire_test("more-counted-drops", test_more_counted_drops);
    wire_test("path-mtu-above-the-port", test_path_mtu_above_the_port);
    wire_test("blocked-link", test_blocked_link);
}
