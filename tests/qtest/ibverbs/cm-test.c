/*
 * rdma_cm through the host: a guest that writes its own CM messages
 *
 * The far end of the wire is a peer that nothing on the host can reach.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "quirk.h"
#include "tests.h"

#define MAD         256
#define GRH         40
#define INBOX       1024
#define OUR_UDP_PORT 0xc020

enum { REQ = 0x10, REJ = 0x12 };

typedef struct Caller {
    Wire *w;
    Endpoint *gsi;
    Endpoint *rc;
} Caller;

static Caller start(const char *properties)
{
    g_autofree char *all = g_strdup_printf(
        ",ibdev=%s,memory-windows=off%s%s", g_getenv("PVRDMA_IBDEV"),
        properties, with_log(""));
    Caller c = { wire_start(all) };

    c.rc = ENDPOINT(c.w->dev);
    c.gsi = WIRE_ENDPOINT(c.w, .type = RDMA_QP_GSI, .kernel = true,
                          .depth = 256, .cq_depth = 512);
    c.w->far.qpn = 1;
    RECV(c.gsi, .offset = INBOX, .length = GRH + MAD);
    return c;
}

static uint8_t *write_request(Caller *c, uint32_t id, uint32_t offset)
{
    uint8_t *mad = memset(c->gsi->data + offset, 0, MAD);

    stl_be_p(mad, 0x01070203);
    stw_be_p(mad + 16, REQ);
    stl_be_p(mad + 24, id);
    stq_be_p(mad + 32, 0x1060000 + 4420);
    stl_be_p(mad + 56, c->rc->qpn << 8);
    return mad;
}

static void send_mad(Caller *c)
{
    POST(c->gsi, SEND, .length = MAD, .unsignaled = true);
    machine_settle(c->w->m);
}

static void send_request(Caller *c, uint32_t id)
{
    write_request(c, id, 0);
    send_mad(c);
}

static void expect_on_wire(Caller *c, int method, int attribute)
{
    Packet packet;

    AWAIT(c->w->m, wire_try_receive(c->w, &packet));
    g_assert_cmphex(packet.data[3], ==, method);
    g_assert_cmphex(lduw_be_p(packet.data + 16), ==, attribute);
}

static void answer_probe(Caller *c, uint16_t udp_port)
{
    uint8_t answer[MAD];
    Packet probe;

    AWAIT(c->w->m, wire_try_receive(c->w, &probe));
    g_assert_cmphex(probe.data[3], ==, 1);
    memcpy(answer, probe.data, MAD);
    answer[3] = 0x81;
    c->w->udp_port = udp_port;
    INJECT(c->w, UD_SEND, 0, .qkey = QKEY, .src_qpn = 1, .data = answer,
           .length = MAD);
}

static void expect_rejection(Caller *c, uint32_t id, int reason)
{
    const uint8_t *mad = c->gsi->data + INBOX + GRH;

    EXPECT(c->gsi, 0, SUCCESS);
    g_assert_cmphex(lduw_be_p(mad + 16), ==, REJ);
    g_assert_cmphex(ldl_be_p(mad + 28), ==, id);
    g_assert_cmpint(lduw_be_p(mad + 34), ==, reason);
    RECV(c->gsi, .offset = INBOX, .length = GRH + MAD);
}

static void test_our_device_gets_the_request(void)
{
    Caller c = start(",cm-allow=10.77.0.0/24");

    send_request(&c, 1);
    answer_probe(&c, OUR_UDP_PORT);
    expect_on_wire(&c, 3, REQ);
    /* The other releases tell us from a real host by this. */
    g_assert_cmphex(lduw_be_p(c.w->frame + 34), ==, OUR_UDP_PORT);
    send_request(&c, 2);
    expect_on_wire(&c, 3, REQ);
    expect_no_cqe(c.gsi);
    wire_stop(c.w);
}

static void assert_no_peer_is_allowed(const char *properties)
{
    Caller c = start(properties);

    send_request(&c, 1);
    answer_probe(&c, 0xd872);
    expect_rejection(&c, 1, 12);
    /* The guest may have missed that. */
    send_mad(&c);
    expect_rejection(&c, 1, 12);
    wire_expect_silence(c.w);
    wire_stop(c.w);
    g_assert_cmpint(log_count("add the peer to cm-allow"), ==, 1);
}

static void test_without_cm_allow(void)
{
    assert_no_peer_is_allowed("");
    assert_no_peer_is_allowed(",native-gids=on");
}

static void neighbour(const char *action)
{
    g_autofree char *command = g_strdup_printf(
        "ip neighbour %s 10.77.0.%d lladdr 2:0:0:0:0:1 dev eth0", action,
        FAR_NUMBER);

    g_assert_cmpint(system(command), ==, 0);
}

static bool host_has_cm_id(Machine *m)
{
    g_autofree char *command = g_strdup_printf(
        "rdma resource show cm_id | grep -q 'pid %d '", qtest_pid(m->qts));

    return !system(command);
}

/* The device goes on meanwhile, and the connection can even end. */
static void test_waiting_for_ibacm(void)
{
    int ibacm;
    Caller c;

    neighbour("replace");
    ibacm = ibacm_begin();
    c = start(",cm-allow=10.77.0.0/24");
    quirk_end();
    send_request(&c, 1);
    answer_probe(&c, 0xd872);
    AWAIT(c.w->m, ibacm_is_asked(ibacm));

    write_request(&c, 2, 0)[67] = 2;
    send_mad(&c);
    expect_rejection(&c, 2, 9);
    reg_write(c.w->dev, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    g_assert_true(host_has_cm_id(c.w->m));
    ibacm_answer(ibacm);
    AWAIT(c.w->m, !host_has_cm_id(c.w->m));
    wire_stop(c.w);
    close(ibacm);
    neighbour("delete");
}

static void probe_in_vain(Caller *c, int times)
{
    for (int i = 0; i < times; i++) {
        expect_on_wire(c, 1, 1);
        expect_no_cqe(c->gsi);
        machine_pass_time(c->w->m, 250 * SCALE_MS);
    }
}

static void test_silent_peers(void)
{
    Caller c = start("");

    send_request(&c, 1);
    probe_in_vain(&c, 40);
    expect_rejection(&c, 1, 12);

    /* One that has been this device is a guest that is paused. */
    send_request(&c, 2);
    answer_probe(&c, OUR_UDP_PORT);
    expect_on_wire(&c, 3, REQ);
    machine_pass_time(c.w->m, 60 * NANOSECONDS_PER_SECOND);
    send_request(&c, 3);
    probe_in_vain(&c, 40);
    expect_on_wire(&c, 3, REQ);
    wire_stop(c.w);
}

static void test_bad_requests(void)
{
    Caller c = start(",cm-allow=10.77.0.0/24");

    stl_be_p(write_request(&c, 1, 0) + 56, (c.rc->qpn + 1) << 8);
    send_mad(&c);
    answer_probe(&c, 0);
    expect_rejection(&c, 1, 1);
    stl_be_p(write_request(&c, 2, 0) + 56, 1 << 8);
    send_mad(&c);
    expect_rejection(&c, 2, 1);
    write_request(&c, 3, 0)[37] = 0x11;
    send_mad(&c);
    expect_rejection(&c, 3, 8);
    write_request(&c, 4, 0)[67] = 2;
    send_mad(&c);
    expect_rejection(&c, 4, 9);
    wire_expect_silence(c.w);
    wire_stop(c.w);
    g_assert_cmpint(log_count("a QP that is not its own"), ==, 1);
}

/* The clock stands still, so each of them waits for its probe's answer. */
static void test_flood(void)
{
    Caller c = start(",cm-allow=10.77.0.0/24");

    /* Otherwise the probes would fill the link. */
    device_set(c.w->dev, "fault-drop", "1");
    for (int id = 1; id <= 4096; id++) {
        uint32_t offset = 2 * INBOX + id % 128 * MAD;
        bool is_last = id % 128 == 0;

        write_request(&c, id, offset);
        POST(c.gsi, SEND, .offset = offset, .length = MAD,
             .unsignaled = !is_last, .no_doorbell = !is_last);
        if (is_last) {
            EXPECT(c.gsi, 0, SUCCESS);
        }
    }
    send_request(&c, 5000);
    expect_rejection(&c, 5000, 3);
    reg_write(c.w->dev, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    wire_stop(c.w);
    g_assert_cmpint(log_count("4096 connections already"), ==, 1);
}

TESTS(cm_tests)
{
    plain_test(IBVERBS, "cm/our-device-gets-the-request",
               test_our_device_gets_the_request);
    plain_test(IBVERBS, "cm/without-cm-allow", test_without_cm_allow);
    plain_test(IBVERBS, "cm/waiting-for-ibacm", test_waiting_for_ibacm);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "cm/silent-peers", test_silent_peers);
    plain_test(IBVERBS, "cm/bad-requests", test_bad_requests);
    plain_test(IBVERBS, "cm/flood", test_flood);
}
