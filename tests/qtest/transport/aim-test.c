/*
 * Aimed faults, partitions, and the errors that the device remembers
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qobject/qjson.h"
#include "qobject/qlist.h"
#include "tests.h"

#define MTU 1024

static QDict *try_aim(Device *dev, const char *fault)
{
    return qtest_qmp(dev->m->qts, "{'execute': 'rdma-add-fault', 'arguments': "
                     "{'id': %s, 'fault': %p}}", dev->id,
                     qobject_from_json(fault, &error_abort));
}

/* Returns the fault's number. */
static G_GNUC_PRINTF(2, 3) int aim(Device *dev, const char *format, ...)
{
    g_autofree char *fault = NULL;
    g_autoptr(QDict) reply = NULL;
    va_list args;

    va_start(args, format);
    fault = g_strdup_vprintf(format, args);
    va_end(args);
    reply = try_aim(dev, fault);
    g_assert_true(qdict_haskey(reply, "return"));
    return qdict_get_int(qdict_get_qdict(reply, "return"), "number");
}

static void test_nth_of_an_opcode(Wire *w)
{
    WIRE_CONNECT(w, .mtu = MTU);
    aim(w->dev, "{'action': 'drop', 'opcode': 'write-middle', 'nth': 2}");
    POST(w->ep, SEND, .length = 3 * MTU);
    POST(w->ep, RDMA_WRITE, .length = 5 * MTU);
    wire_expect(w, SEND_FIRST, 0);
    wire_expect(w, SEND_MIDDLE, 1);
    wire_expect(w, SEND_LAST, 2);
    wire_expect(w, WRITE_FIRST, 3);
    wire_expect(w, WRITE_MIDDLE, 4);
    wire_expect(w, WRITE_MIDDLE, 6);
    wire_expect(w, WRITE_LAST, 7);

    /* The fault is spent, so the packet passes when it is sent again. */
    INJECT(w, ACK, 5, .syndrome = AETH_SEQUENCE);
    wire_expect(w, WRITE_MIDDLE, 5);
    g_assert_cmpuint(counter(w->dev, "injected-drop"), ==, 1);
    g_assert_true(info_has(w->dev, "fault 1: drop opcode write-middle nth 2 "
                           "count 1 seen 2 struck 1"));
}

/* A busy host causes retries, which must not move the fault. */
static void test_repeats_do_not_count(Wire *w)
{
    WIRE_CONNECT(w);
    aim(w->dev, "{'action': 'drop', 'opcode': 'send', 'nth': 2}");
    aim(w->dev, "{'action': 'drop', 'opcode': 'ack', 'nth': 2}");
    aim(w->dev, "{'action': 'drop', 'opcode': 'response', 'nth': 2}");
    POST(w->ep, SEND);
    wire_expect(w, SEND_ONLY, 0);
    machine_pass_time(w->m, TIMEOUT_NS);
    wire_expect(w, SEND_ONLY, 0);
    POST(w->ep, SEND);
    wire_expect_silence(w);

    for (int i = 0; i < 2; i++) {
        INJECT(w, WRITE_ONLY, 0);
        wire_expect_ack(w, 0, AETH_ACK);
    }
    INJECT(w, WRITE_ONLY, 1);
    wire_expect_silence(w);

    for (int i = 0; i < 2; i++) {
        INJECT(w, READ_REQUEST, 2);
        wire_expect(w, RESPONSE_ONLY, 2);
    }
    INJECT(w, READ_REQUEST, 3);
    wire_expect_silence(w);
}

/* What went before there was any fault is a repeat too when it goes again. */
static void test_earlier_packets_are_repeats(Wire *w)
{
    WIRE_CONNECT(w);
    POST(w->ep, SEND);
    wire_expect(w, SEND_ONLY, 0);
    INJECT(w, WRITE_ONLY, 0);
    wire_expect_ack(w, 0, AETH_ACK);
    INJECT(w, READ_REQUEST, 1);
    wire_expect(w, RESPONSE_ONLY, 1);
    aim(w->dev, "{'action': 'drop'}");

    INJECT(w, WRITE_ONLY, 0);
    wire_expect_ack(w, 0, AETH_ACK);
    INJECT(w, READ_REQUEST, 1);
    wire_expect(w, RESPONSE_ONLY, 1);
    machine_pass_time(w->m, TIMEOUT_NS);
    wire_expect(w, SEND_ONLY, 0);
    POST(w->ep, SEND);
    wire_expect_silence(w);
    g_assert_cmpuint(counter(w->dev, "injected-drop"), ==, 1);
}

static void test_refused_request_counts_once(Wire *w)
{
    WIRE_CONNECT(w);
    aim(w->dev, "{'action': 'nak', 'nak': 'sequence', 'nth': 2}");
    for (int i = 0; i < 2; i++) {
        INJECT(w, SEND_ONLY, 0);
        wire_expect_ack(w, 0, AETH_RNR | RNR_TIMER_CODE);
    }
    RECV(w->ep);
    INJECT(w, SEND_ONLY, 0);
    wire_expect_ack(w, 0, AETH_ACK);
    INJECT(w, WRITE_ONLY, 1);
    wire_expect_ack(w, 1, AETH_SEQUENCE);
    INJECT(w, WRITE_ONLY, 1);
    wire_expect_ack(w, 1, AETH_ACK);
}

/* The lab's partitions rest on this. */
static void test_dropping_all_stops_all(Wire *w)
{
    WIRE_CONNECT(w);
    POST(w->ep, SEND);
    wire_expect(w, SEND_ONLY, 0);
    aim(w->dev, "{'action': 'delay', 'count': 0}");
    aim(w->dev, "{'action': 'drop', 'count': 0}");
    machine_pass_time(w->m, TIMEOUT_NS);
    INJECT(w, SEND_ONLY, 0);
    machine_pass_time(w->m, 2 * SCALE_MS);
    wire_expect_silence(w);
}

static void test_rnr_within_a_read(Wire *w)
{
    POST(WIRE_CONNECT(w, .mtu = 256), RDMA_READ, .length = 256 * 256);
    wire_expect(w, READ_REQUEST, 0);
    wire_expect(w, READ_REQUEST, 128);
    INJECT(w, ACK, 128, .syndrome = AETH_RNR);
    wire_expect(w, READ_REQUEST, 0);
    expect_no_cqe(w->ep);
}

static bool datagram_passes(Wire *w)
{
    Packet packet;

    POST(w->ep, SEND, .unsignaled = true);
    return wire_try_receive(w, &packet);
}

static void test_one_qp_or_peer(Wire *w)
{
    static const char *const others[] = {
        "10.77.0.8", "fd10::9", "52:54:00:00:00:77",
    };
    RdmaText far_mac = mac_text(device_mac(FAR_NUMBER));
    const char *far[] = { "10.77.0.9", "::ffff:10.77.0.9", far_mac.text };

    WIRE_ENDPOINT(w, .type = RDMA_QP_UD);
    aim(w->dev, "{'action': 'drop', 'qpn': %u}", w->ep->qpn + 1);
    for (int i = 0; i < ARRAY_SIZE(others); i++) {
        aim(w->dev, "{'action': 'drop', 'peer': '%s'}", others[i]);
    }
    g_assert_true(datagram_passes(w));

    aim(w->dev, "{'action': 'drop', 'qpn': %u, 'count': 2}", w->ep->qpn);
    g_assert_false(datagram_passes(w));
    g_assert_false(datagram_passes(w));
    for (int i = 0; i < ARRAY_SIZE(far); i++) {
        g_assert_true(datagram_passes(w));
        aim(w->dev, "{'action': 'drop', 'peer': '%s'}", far[i]);
        g_assert_false(datagram_passes(w));
    }
}

static void test_each_delay_is_its_own(Wire *w)
{
    WIRE_ENDPOINT(w, .type = RDMA_QP_UD);
    aim(w->dev, "{'action': 'delay', 'delay-us': 5000}");
    aim(w->dev, "{'action': 'delay', 'nth': 2}");
    POST(w->ep, SEND);
    POST(w->ep, SEND);
    POST(w->ep, SEND);
    wire_expect(w, UD_SEND, 2);
    machine_pass_time(w->m, SCALE_MS);
    wire_expect(w, UD_SEND, 1);
    wire_expect_silence_for(w, 4 * SCALE_MS);
    wire_expect(w, UD_SEND, 0);
}

/* These are the rows of the manual's table. */
static void test_each_status(Pair *p)
{
    static const struct {
        const char *nak;
        uint32_t of_send;
        uint32_t of_receive;
    } rows[] = {
        { "invalid-request", RDMA_REM_INV_REQ_ERR, RDMA_LOC_LEN_ERR },
        { "access", RDMA_REM_ACCESS_ERR, RDMA_LOC_ACCESS_ERR },
        { "operation", RDMA_REM_OP_ERR, RDMA_LOC_PROT_ERR },
        { "bad-response", RDMA_BAD_RESP_ERR, RDMA_REM_INV_REQ_ERR },
    };

    for (int i = 0; i < ARRAY_SIZE(rows); i++) {
        PAIR_BY(p, .mtu = MTU);
        /* The fourth packet is in the middle of the second message. */
        aim(p->two, "{'action': 'nak', 'nak': '%s', 'opcode': 'send', "
            "'nth': 4, 'qpn': %u}", rows[i].nak, p->b->qpn);
        for (int id = 1; id <= 3; id++) {
            RECV(p->b, .id = id, .length = 3 * MTU);
            POST(p->a, SEND, .id = id, .length = (id + 1) * MTU);
        }
        EXPECT(p->a, 1, SUCCESS);
        EXPECT(p->b, 1, SUCCESS);
        expect_cqe(p->a, 2, rows[i].of_send);
        expect_cqe(p->b, 2, rows[i].of_receive);
        EXPECT(p->a, 3, WR_FLUSH_ERR);
        EXPECT(p->b, 3, WR_FLUSH_ERR);
    }

    PAIR(p);
    aim(p->two, "{'action': 'nak', 'nak': 'access'}");
    fill(p->a->data, 8, 1);
    POST(p->a, RDMA_WRITE, .length = 8);
    EXPECT(p->a, 0, REM_ACCESS_ERR);
    expect_event(p->two, RDMA_EVENT_QP_ACCESS_ERR, p->b->handle);
    assert_zero(p->b->data, 8);
    device_remove_faults(p->two);
}

static void test_retries_run_out(Pair *p)
{
    PAIR_BY(p, .rnr_retry = 2);
    aim(p->two, "{'action': 'nak', 'nak': 'rnr', 'count': 2}");
    assert_traffic(p->a, p->b);
    aim(p->two, "{'action': 'nak', 'nak': 'rnr', 'count': 3}");
    RECV(p->b);
    POST(p->a, SEND);
    EXPECT(p->a, 0, RNR_RETRY_EXC_ERR);
    device_remove_faults(p->two);

    PAIR(p);
    aim(p->one, "{'action': 'drop', 'opcode': 'write', 'nth': 2, 'count': 0}");
    POST(p->a, RDMA_WRITE, .id = 1);
    POST(p->a, RDMA_WRITE, .id = 2);
    EXPECT(p->a, 1, SUCCESS);
    for (int second = 0; second < 12; second++) {
        machine_pass_time(p->m, NANOSECONDS_PER_SECOND);
    }
    EXPECT(p->a, 2, RETRY_EXC_ERR);
    device_remove_faults(p->one);
}

static void test_bad_aims(Wire *w)
{
    static const char *const cases[][2] = {
        { "{'action': 'nak'}", "go together" },
        { "{'action': 'drop', 'nak': 'rnr'}", "go together" },
        { "{'action': 'drop', 'delay-us': 1}", "only for the action delay" },
        { "{'action': 'delay', 'delay-us': 10000001}", "at most 10000000" },
        { "{'action': 'drop', 'nth': 0}", "counts from 1" },
        { "{'action': 'drop', 'qpn': 16777216}", "no QP can have" },
        { "{'action': 'drop', 'peer': '5'}", "is no IPv4, IPv6 or MAC" },
        { "{'action': 'drop', 'peer': '52:54:00:00:00:011'}", "is no IPv4" },
        { "{'action': 'nak', 'nak': 'rnr', 'opcode': 'ack'}", "ack is not" },
    };
    const char *remove = "{'execute': 'rdma-remove-fault', 'arguments': "
                         "{'id': 'rdma1', 'number': 7}}";

    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        assert_error(try_aim(w->dev, cases[i][0]), cases[i][1]);
    }
    for (int number = 1; number <= 256; number++) {
        g_assert_cmpint(aim(w->dev, "{'action': 'drop'}"), ==, number);
    }
    assert_error(try_aim(w->dev, "{'action': 'drop'}"), "remove some");
    qtest_qmp_send_raw(w->m->qts, "%s", remove);
    qobject_unref(qtest_qmp_receive(w->m->qts));
    g_assert_false(info_has(w->dev, "fault 7:"));
    g_assert_true(info_has(w->dev, "fault 8:"));
    qtest_qmp_send_raw(w->m->qts, "%s", remove);
    assert_error(qtest_qmp_receive(w->m->qts), "there is no aimed fault 7");
}

static void test_no_aim_with_an_adapter(Pair *p)
{
    assert_error(try_aim(p->one, "{'action': 'drop'}"), "the adapter moves");
}

static QDict *partition(Wire *w, const char *netdev, const char *peer)
{
    return qtest_qmp(w->m->qts, "{'execute': 'rdma-partition', 'arguments': "
                     "{'netdev': %s, 'peers': [%s]}}", netdev, peer);
}

static void test_partition(Wire *w)
{
    WIRE_CONNECT(w);
    qobject_unref(partition(w, "net1",
                            mac_text(device_mac(FAR_NUMBER)).text));
    assert_error(partition(w, "net1", "node1"), "is no MAC address");
    assert_error(partition(w, "none", "52:54:00:00:00:77"), "netdev");
    INJECT(w, WRITE_ONLY, 0);
    wire_expect_silence(w);

    qobject_unref(partition(w, "net1", "52:54:00:00:00:77"));
    INJECT(w, WRITE_ONLY, 0);
    wire_expect_ack(w, 0, AETH_ACK);
}

/* A program that fails has usually gone by the time that anybody asks. */
static void test_errors_outlive_their_qp(Wire *w)
{
    g_autoptr(QDict) info = NULL;
    QList *lines;

    for (int id = 1; id <= 17; id++) {
        WIRE_CONNECT(w);
        POST(w->ep, RDMA_READ, .id = id, .length = 8, .lkey = 5);
        EXPECT(w->ep, id, LOC_PROT_ERR);
    }
    WIRE_CONNECT(w);
    post_send(w->ep, &(Wr) { .id = 18, .opcode = 9 });
    EXPECT(w->ep, 18, LOC_QP_OP_ERR);
    reg_write(w->dev, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    machine_settle(w->m);

    info = device_query(w->dev, false);
    lines = qdict_get_qlist(info, "qp-errors");
    g_assert_cmpuint(qlist_size(lines), ==, 16);
    g_assert_true(info_has(w->dev, "error: QP 0x4: RDMA_READ 0x3 failed: local "
                           "protection error"));
    g_assert_false(info_has(w->dev, "RDMA_READ 0x2 "));
    g_assert_true(info_has(w->dev, "guest error: QP 0x4: RDMA_READ request "
                           "0x3: bad lkey"));
    g_assert_true(info_has(w->dev, "QP 0x13: unknown request 0x12: this QP has "
                           "no opcode 9 (SEND_WITH_INV)"));
}

TESTS(aim_tests)
{
    wire_test("aim-nth-of-an-opcode", test_nth_of_an_opcode);
    wire_test("aim-repeats-do-not-count", test_repeats_do_not_count);
    wire_test("aim-earlier-packets", test_earlier_packets_are_repeats);
    wire_test("aim-refused-counts-once", test_refused_request_counts_once);
    wire_test("aim-dropping-all-stops-all", test_dropping_all_stops_all);
    wire_test("rnr-within-a-read", test_rnr_within_a_read);
    wire_test("aim-one-qp-or-peer", test_one_qp_or_peer);
    wire_test("aim-each-delay-is-its-own", test_each_delay_is_its_own);
    wire_test("aim-bad", test_bad_aims);
    wire_test("partition", test_partition);
    wire_test("errors-outlive-their-qp", test_errors_outlive_their_qp);
    pair_test(BUILT_IN | RETRIES, "aim-each-status", test_each_status);
    pair_test(BUILT_IN | RETRIES, "aim-retries-run-out", test_retries_run_out);
    pair_test(MAPPED, "aim-refused", test_no_aim_with_an_adapter);
}
