/*
 * A shared network: cwnd, RTO, ECN, and the headers that switches read
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "incast.h"
#include "tests.h"

#define MTU         1024
#define CAPABLE     2
#define CONGESTED   3

static void start_long_write(Wire *w)
{
    WIRE_ENDPOINT(w, .size = 4 * MiB);
    POST(w->ep, RDMA_WRITE, .length = 4 * MiB);
}

static void acknowledge(Wire *w, uint32_t packets)
{
    INJECT(w, ACK, packets - 1, .syndrome = AETH_ACK);
}

static void test_cwnd_starts_small(Wire *w)
{
    uint32_t sent = 0;

    start_long_write(w);
    for (int cwnd = 64; cwnd <= 2048; cwnd *= 2) {
        int count = wire_drain(w);

        g_assert_cmpint(count, ==, MIN(cwnd, 1024));
        sent += count;
        acknowledge(w, sent);
    }
}

static void test_loss_cuts_cwnd(Wire *w)
{
    static const int cwnds[] = { 48, 36, 27, 20, 15, 11, 8, 6, 4, 4 };

    start_long_write(w);
    g_assert_cmpint(wire_drain(w), ==, 64);
    for (int i = 0; i < ARRAY_SIZE(cwnds); i++) {
        INJECT(w, ACK, 0, .syndrome = AETH_SEQUENCE);
        g_assert_cmpint(wire_drain(w), ==, cwnds[i]);
    }
    /* From now on it grows by one for each 8 that are acknowledged. */
    for (int acked = 4; acked <= 8; acked += 4) {
        acknowledge(w, acked);
        g_assert_cmpint(wire_drain(w), ==, acked < 8 ? 4 : 5);
    }
}

static void test_slow_peer_costs_little(Wire *w)
{
    start_long_write(w);
    g_assert_cmpint(wire_drain(w), ==, 64);
    machine_pass_time(w->m, TIMEOUT_NS);
    g_assert_cmpint(wire_drain(w), ==, 8);
    acknowledge(w, 16);
    wire_expect(w, WRITE_MIDDLE, 64);
    g_assert_cmpint(wire_drain(w), ==, 31);
    g_assert_cmpuint(counter(w->dev, "retransmissions"), ==, 8);
}

static void test_lost_cwnd_is_sent_again(Wire *w)
{
    start_long_write(w);
    g_assert_cmpint(wire_drain(w), ==, 64);
    machine_pass_time(w->m, TIMEOUT_NS);
    g_assert_cmpint(wire_drain(w), ==, 8);
    acknowledge(w, 8);
    wire_expect(w, WRITE_MIDDLE, 8);
}

/* The peer always takes longer than the QP's own timeout. */
static void test_rto_follows_rtt(Wire *w)
{
    WIRE_CONNECT(w);
    for (int round = 1; round <= 12; round++) {
        POST(w->ep, RDMA_WRITE);
        for (int i = 0; i < 10; i++) {
            machine_pass_time(w->m, TIMEOUT_NS / 4);
        }
        g_assert_cmpint(wire_drain(w), ==, round == 1 ? 3 : 1);
        acknowledge(w, round);
        EXPECT(w->ep, 0, SUCCESS);
    }
}

static void test_traffic_class(Wire *w)
{
    for (int kind = GID_IPV4; kind <= GID_IPV6; kind++) {
        for (int ecn = 0; ecn <= CONGESTED; ecn++) {
            POST(WIRE_CONNECT(w, .gid_kind = kind,
                              .traffic_class = 26 << 2 | ecn), SEND);
            g_assert_cmphex(wire_expect(w, SEND_ONLY, 0).traffic_class, ==,
                            26 << 2 | CAPABLE);
        }
    }
}

static void test_a_mark_is_answered(Wire *w)
{
    for (int kind = GID_IPV4; kind <= GID_IPV6; kind++) {
        WIRE_CONNECT(w, .gid_kind = kind);
        INJECT(w, WRITE_ONLY, 0, .traffic_class = CAPABLE);
        wire_expect_ack(w, 0, AETH_ACK);
        INJECT(w, WRITE_ONLY, 1, .traffic_class = CONGESTED);
        g_assert_cmpuint(wire_expect(w, CNP, 0).length, ==, 0);
        wire_expect_ack(w, 1, AETH_ACK);

        /* There is at most one in 50 us. */
        INJECT(w, WRITE_ONLY, 2, .traffic_class = CONGESTED);
        wire_expect_ack(w, 2, AETH_ACK);
        machine_pass_time(w->m, 50 * SCALE_US);
        INJECT(w, CNP, 0, .traffic_class = CONGESTED);
        INJECT(w, WRITE_ONLY, 3, .traffic_class = CONGESTED, .from = 7);
        wire_expect_silence(w);
        INJECT(w, WRITE_ONLY, 3, .traffic_class = CONGESTED);
        wire_expect(w, CNP, 0);
        wire_expect_ack(w, 3, AETH_ACK);
    }
    g_assert_cmpuint(counter(w->dev, "rx-ecn-marks"), ==, 8);
    g_assert_cmpuint(counter(w->dev, "tx-cnps"), ==, 4);
    g_assert_cmpuint(counter(w->dev, "rx-cnps"), ==, 2);
    g_assert_cmpuint(counter(w->dev, "drop-malformed"), ==, 0);
}

/* Seven halvings leave 24 MB/s, or about two packets in 100 us. */
static void send_cnps(Wire *w)
{
    for (int i = 0; i < 7; i++) {
        machine_pass_time(w->m, 50 * SCALE_US);
        INJECT(w, CNP, 0);
    }
}

static void assert_paced(Wire *w, int packets)
{
    int sent = wire_drain(w);

    g_assert_cmpint(sent, <=, 6);
    machine_pass_time(w->m, 100 * SCALE_US);
    sent += wire_drain(w);
    g_assert_cmpint(sent, >=, 4);
    g_assert_cmpint(sent, <=, 9);
    for (int i = 0; i < 10; i++) {
        machine_pass_time(w->m, 200 * SCALE_US);
        sent += wire_drain(w);
    }
    g_assert_cmpint(sent, ==, packets);
}

static void test_a_cnp_slows_the_sender(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w, .timeout = NONE);

    send_cnps(w);
    POST(ep, RDMA_WRITE, .length = 64 * MTU);
    assert_paced(w, 64);
    acknowledge(w, 64);

    machine_pass_time(w->m, 10 * SCALE_MS);
    POST(ep, RDMA_WRITE, .length = 64 * MTU);
    g_assert_cmpint(wire_drain(w), ==, 64);
    acknowledge(w, 128);

    send_cnps(w);
    INJECT(w, READ_REQUEST, 0, .addr = ep->mr.iova, .rkey = ep->mr.key,
           .total = 64 * MTU);
    assert_paced(w, 64);
}

static void test_fault_ecn(Pair *p)
{
    uint64_t marked = counter(p->one, "injected-ecn");
    uint64_t cnps = counter(p->one, "rx-cnps");

    PAIR(p);
    device_set(p->one, "fault-ecn", "1");
    assert_traffic(p->a, p->b);
    AWAIT(p->m, counter(p->one, "rx-cnps") > cnps);
    g_assert_cmpuint(counter(p->one, "injected-ecn"), >, marked);
    assert_traffic(p->a, p->b);
    device_set(p->one, "fault-ecn", "0");
}

static void inject_tagged(Wire *w, uint32_t psn, uint16_t tag)
{
    uint8_t frame[MAX_FRAME];
    size_t size = wire_build(w, &(Packet) { WRITE_ONLY, psn }, frame + 4);

    memmove(frame, frame + 4, 12);
    stl_be_p(frame + 12, 0x81000000 | tag);
    wire_send_frame(w, frame, size + 4);
}

static void test_tags(Wire *w)
{
    WIRE_CONNECT(w);
    inject_tagged(w, 0, 3 << 13);
    wire_expect_ack(w, 0, AETH_ACK);
    inject_tagged(w, 1, 3 << 13 | 100);
    wire_expect_silence(w);
    g_assert_cmpuint(counter(w->dev, "drop-vlan"), ==, 1);
    g_assert_true(info_has(w->dev, "on VLAN 100"));
}

static void test_incast(void)
{
    IncastOutcome alone = incast_run(1, false);
    IncastOutcome lossy = incast_run(INCAST_MOST_SENDERS, false);
    IncastOutcome marked = incast_run(INCAST_MOST_SENDERS, true);

    /* The link takes 123 MB/s, by the virtual clock. */
    g_assert_cmpfloat(alone.megabytes_per_second, >=, 90);
    g_assert_cmpfloat(lossy.megabytes_per_second, >=,
                      0.8 * alone.megabytes_per_second);
    g_assert_cmpfloat(lossy.slowest_of_mean, >=, 0.5);
    g_assert_cmpfloat(marked.slowest_of_mean, >=, 0.5);
    g_assert_cmpfloat(marked.lost_of_all, <, lossy.lost_of_all);
}

TESTS(congestion_tests)
{
    wire_test("window-starts-small", test_cwnd_starts_small);
    wire_test("loss-cuts-the-window", test_loss_cuts_cwnd);
    wire_test("slow-peer-costs-little", test_slow_peer_costs_little);
    wire_test("lost-window-is-sent-again", test_lost_cwnd_is_sent_again);
    wire_test("retry-follows-the-round-trip",
              test_rto_follows_rtt);
    wire_test("traffic-class", test_traffic_class);
    wire_test("a-mark-is-answered", test_a_mark_is_answered);
    wire_test("a-cnp-slows-the-sender", test_a_cnp_slows_the_sender);
    wire_test("tags", test_tags);
    pair_test(BUILT_IN, "fault-ecn", test_fault_ecn);
    plain_test(ETHERNET, "congestion/incast", test_incast);
    needs_pc("the test's driver has no room on virt for eight devices");
}
