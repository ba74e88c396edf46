/*
 * After a load: a connection whose peer has moved on must end
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migrate.h"
#include "tests.h"

#define FIRST_PSN   100
#define HAS_UNACKED BIT_ULL(48)

/* One SEND has gone each way, and then the state is saved and loaded. */
static Endpoint *loaded_connection(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w, .psn = FIRST_PSN);

    POST(ep, SEND);
    wire_expect(w, SEND_ONLY, FIRST_PSN);
    INJECT(w, ACK, FIRST_PSN, .syndrome = AETH_ACK, .msn = 1);
    EXPECT(ep, 0, SUCCESS);
    RECV(ep);
    INJECT(w, SEND_ONLY, FIRST_PSN);
    wire_expect_ack(w, FIRST_PSN, AETH_ACK);
    EXPECT(ep, 0, SUCCESS);
    w->shows_probes = true;
    migrate_by_file(w->m);
    /* An idle connection asks nothing, since its peer may be restored later. */
    wire_expect_silence(w);
    return ep;
}

static uint32_t expect_probe(Wire *w, uint32_t unsent_psn, int32_t distance)
{
    Packet probe = wire_expect(w, WRITE_ONLY, unsent_psn + distance);

    g_assert_cmpuint(probe.total + probe.length, ==, 0);
    g_assert_true(probe.ack_request);
    return probe.psn;
}

/* The new requests wait for the answer. Returns the probe's PSN. */
static uint32_t post_after_load(Wire *w, uint32_t unsent_psn)
{
    uint32_t psn;

    POST(w->ep, SEND, .id = 1);
    POST(w->ep, SEND, .id = 2);
    psn = expect_probe(w, unsent_psn, PROBE_DISTANCE);
    wire_expect_silence(w);
    return psn;
}

static void assert_outcome(Wire *w, bool goes_on)
{
    if (goes_on) {
        wire_expect(w, SEND_ONLY, FIRST_PSN + 1);
        wire_expect(w, SEND_ONLY, FIRST_PSN + 2);
        INJECT(w, ACK, FIRST_PSN + 2, .syndrome = AETH_ACK);
        EXPECT(w->ep, 1, SUCCESS);
        EXPECT(w->ep, 2, SUCCESS);
    } else {
        EXPECT(w->ep, 1, RETRY_EXC_ERR);
        EXPECT(w->ep, 2, WR_FLUSH_ERR);
        g_assert_true(info_has(w->dev, "the peer has moved on"));
    }
    wire_expect_silence(w);
    DO(w->dev, DESTROY_CONTEXT, .handle = w->ep->context);
}

static void test_nak_decides(Wire *w)
{
    static const uint32_t moves[] = { 0, 1, 2, PROBE_DISTANCE - 1 };

    for (int i = 0; i < ARRAY_SIZE(moves); i++) {
        loaded_connection(w);
        post_after_load(w, FIRST_PSN + 1);
        INJECT(w, ACK, FIRST_PSN + 1 + moves[i], .syndrome = AETH_SEQUENCE);
        assert_outcome(w, !moves[i]);
    }
}

/* The peer has spent its NAK, so only the duplicate is answered. */
static void test_ack_decides(Wire *w)
{
    static const struct {
        uint32_t psn, msn;
        bool goes_on;
    } acks[] = {
        { FIRST_PSN, 1, true },
        { FIRST_PSN + 1, 2, false },
        /* rxe leaves READs out, and has no PSN until another request comes. */
        { FIRST_PSN - 5, 9, true },
        { FIRST_PSN + 777, 0, true },
    };

    for (int i = 0; i < ARRAY_SIZE(acks); i++) {
        loaded_connection(w);
        post_after_load(w, FIRST_PSN + 1);
        machine_pass_time(w->m, TIMEOUT_NS);
        expect_probe(w, FIRST_PSN + 1, PROBE_DISTANCE);
        expect_probe(w, FIRST_PSN + 1, -PROBE_DISTANCE);
        INJECT(w, ACK, acks[i].psn, .syndrome = AETH_ACK, .msn = acks[i].msn);
        if (!acks[i].goes_on) {
            assert_outcome(w, false);
            continue;
        }
        /* The peer may yet have moved on by READs, so one packet goes alone. */
        for (int id = 1; id <= 2; id++) {
            wire_expect(w, SEND_ONLY, FIRST_PSN + id);
            wire_expect_silence(w);
            INJECT(w, ACK, FIRST_PSN + id, .syndrome = AETH_ACK);
            EXPECT(w->ep, id, SUCCESS);
        }
        POST(w->ep, SEND);
        POST(w->ep, SEND);
        g_assert_cmpint(wire_drain(w), ==, 2);
        DO(w->dev, DESTROY_CONTEXT, .handle = w->ep->context);
    }
}

/* The peer has ended, and would answer nothing that was sent again. */
static void test_last_words_count(Wire *w)
{
    for (int refused = 0; refused < 2; refused++) {
        Endpoint *ep = WIRE_CONNECT(w, .psn = FIRST_PSN);

        POST(ep, SEND);
        wire_expect(w, SEND_ONLY, FIRST_PSN);
        w->shows_probes = true;
        migrate_by_file(w->m);
        expect_probe(w, FIRST_PSN + 1, PROBE_DISTANCE);
        INJECT(w, ACK, FIRST_PSN, .msn = 1,
               .syndrome = refused ? AETH_ACCESS : AETH_ACK);
        g_assert_cmpuint(await_cqe(ep).status, ==,
                         refused ? PVRDMA_WC_REM_ACCESS_ERR
                                 : PVRDMA_WC_SUCCESS);
        wire_drain(w);
    }
}

static void test_qp_that_never_retries(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w, .psn = FIRST_PSN, .timeout = NONE);

    w->shows_probes = true;
    migrate_by_file(w->m);
    POST(ep, SEND);
    expect_probe(w, FIRST_PSN, PROBE_DISTANCE);
    expect_probe(w, FIRST_PSN, -PROBE_DISTANCE);
}

static uint64_t answer_of(uint64_t expected_psn, uint64_t unacked_psn)
{
    return HAS_UNACKED | unacked_psn << 24 | expected_psn;
}

/* This device also says whether the loaded QP has forgotten a message. */
static void test_own_answer_decides(Wire *w)
{
    for (int moves = 0; moves < 4; moves++) {
        loaded_connection(w);
        INJECT(w, ATOMIC_ACK, post_after_load(w, FIRST_PSN + 1),
               .original = answer_of(FIRST_PSN + 1 + moves % 2,
                                     FIRST_PSN + 1 + moves / 2));
        assert_outcome(w, !moves);
    }
}

static void test_answering(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w, .psn = FIRST_PSN);

    /* A guest's own WRITE may have the rkey of a probe. */
    INJECT(w, WRITE_ONLY, FIRST_PSN, .rkey = PROBE_RKEY);
    wire_expect_ack(w, FIRST_PSN, AETH_ACK);
    /* Until it has sent, its own PSN need not be the one that we expect. */
    INJECT(w, WRITE_ONLY, PROBE_DISTANCE, .rkey = PROBE_RKEY);
    g_assert_cmphex(wire_expect(w, ATOMIC_ACK, PROBE_DISTANCE).original, ==,
                    FIRST_PSN + 1);
    POST(ep, SEND);
    wire_expect(w, SEND_ONLY, FIRST_PSN);
    INJECT(w, ACK, FIRST_PSN, .syndrome = AETH_ACK);
    EXPECT(ep, 0, SUCCESS);
    for (int sign = -1; sign <= 1; sign += 2) {
        uint32_t psn = (FIRST_PSN + sign * PROBE_DISTANCE) & RDMA_24_BITS;

        INJECT(w, WRITE_ONLY, psn, .rkey = PROBE_RKEY);
        g_assert_cmphex(wire_expect(w, ATOMIC_ACK, psn).original, ==,
                        answer_of(FIRST_PSN + 1, FIRST_PSN + 1));
    }
    wire_expect_silence(w);
    expect_no_cqe(ep);
    g_assert_cmpuint(counter(w->dev, "drop-sequence"), ==, 0);
}

static void test_silent_peer(Wire *w)
{
    Endpoint *ep = loaded_connection(w);
    Packet packet;

    post_after_load(w, FIRST_PSN + 1);
    for (int ticks = 0; !ring_count(&ep->cq->ring); ticks++) {
        g_assert_cmpint(ticks, <, 30);
        machine_pass_time(w->m, 500 * SCALE_MS);
        while (wire_try_receive(w, &packet)) {
            g_assert_cmphex(packet.rkey, ==, PROBE_RKEY);
        }
    }
    EXPECT(ep, 1, RETRY_EXC_ERR);
}

/* In the lost time, the guest went on to RTS and sent from the same PSN. */
static void test_saved_in_rtr(Wire *w)
{
    const Path path = { .psn = FIRST_PSN + 1 };
    Endpoint *ep = WIRE_CONNECT(w);

    endpoint_move(ep, RDMA_QPS_RESET);
    command_ok(w->dev, transition(ep, RDMA_QPS_INIT, &path));
    command_ok(w->dev, transition(ep, RDMA_QPS_RTR, &path));
    w->shows_probes = true;
    migrate_by_file(w->m);
    command_ok(w->dev, transition(ep, RDMA_QPS_RTS, &path));
    post_after_load(w, FIRST_PSN + 1);
    INJECT(w, ACK, FIRST_PSN + 2, .syndrome = AETH_SEQUENCE);
    assert_outcome(w, false);
}

TESTS(rollback_tests)
{
    wire_test("rollback/nak-decides", test_nak_decides);
    wire_test("rollback/ack-decides", test_ack_decides);
    wire_test("rollback/last-words-count", test_last_words_count);
    wire_test("rollback/qp-that-never-retries", test_qp_that_never_retries);
    wire_test("rollback/own-answer-decides", test_own_answer_decides);
    wire_test("rollback/answering", test_answering);
    wire_test("rollback/silent-peer", test_silent_peer);
    wire_test("rollback/saved-in-rtr", test_saved_in_rtr);
}
