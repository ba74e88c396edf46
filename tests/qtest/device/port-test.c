/*
 * The port follows function 0: nothing moves while that is down
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migrate.h"
#include "tests.h"

/* Linux asks at once, when its NIC has gone down or come up. */
static void set_port(Device *dev, bool up)
{
    nic_set_up(dev, up);
    g_assert_cmpuint(port_state(dev), ==,
                     up ? PVRDMA_PORT_ACTIVE : PVRDMA_PORT_DOWN);
}

static void post_write(Endpoint *ep)
{
    fill(ep->data + PAGE, 8, 1);
    POST(ep, RDMA_WRITE, .offset = PAGE, .length = 8);
}

static void test_connection_waits(Pair *p)
{
    PAIR(p);
    assert_traffic(p->a, p->b);
    memset(p->a->data, 0, PAGE);
    memset(p->b->data, 0, PAGE);
    set_port(p->one, false);
    post_write(p->a);
    post_write(p->b);
    machine_pass_time(p->m, 2 * TIMEOUT_NS);
    expect_no_cqe(p->a);
    expect_no_cqe(p->b);
    assert_zero(p->a->data, 8);
    assert_zero(p->b->data, 8);

    set_port(p->one, true);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    assert_filled(p->a->data, 8, 1);
    assert_filled(p->b->data, 8, 1);
}

/* This is what a test of failover waits for. */
static void test_connection_times_out(Pair *p)
{
    PAIR_BY(p, .retry_cnt = 1);
    set_port(p->one, false);
    post_write(p->a);
    machine_pass_time(p->m, 10 * NANOSECONDS_PER_SECOND);
    EXPECT(p->a, 0, RETRY_EXC_ERR);
    assert_zero(p->b->data, 8);
}

static void test_adapter_connection_ends(Pair *p)
{
    Endpoint *late = ENDPOINT(p->one);

    PAIR_BY(p, .retry_cnt = 1);
    late->peer = p->b;
    command_ok(p->one, transition(late, RDMA_QPS_INIT, &(Path) {}));
    set_port(p->one, false);
    expect_event(p->one, RDMA_EVENT_QP_FATAL, p->a->handle);
    post_write(p->a);
    post_write(p->b);
    EXPECT(p->a, 0, WR_FLUSH_ERR);
    EXPECT(p->b, 0, RETRY_EXC_ERR);
    assert_zero(p->a->data, 8);
    assert_zero(p->b->data, 8);
    g_assert_null(command(p->one, transition(late, RDMA_QPS_RTR, &(Path) {})));

    set_port(p->one, true);
    PAIR(p);
    assert_traffic(p->a, p->b);
}

/* Linux restarts its NIC to set the MTU, and the port does not go down. */
static void test_nic_restarts(Pair *p)
{
    PAIR(p);
    nic_set_up(p->one, false);
    post_write(p->a);
    expect_no_cqe(p->a);
    nic_set_up(p->one, true);
    EXPECT(p->a, 0, SUCCESS);
    assert_filled(p->b->data, 8, 1);
    expect_no_event(p->one);
}

static void test_datagrams_are_lost(Pair *p)
{
    PAIR(p, .type = RDMA_QP_UD);
    RECV(p->a, .id = 1, .length = 100);
    RECV(p->b, .id = 2, .length = 100);
    set_port(p->one, false);
    POST(p->a, SEND, .length = 1);
    POST(p->b, SEND, .length = 1);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    expect_no_cqe(p->a);
    expect_no_cqe(p->b);

    set_port(p->one, true);
    POST(p->a, SEND, .length = 2, .unsignaled = true);
    POST(p->b, SEND, .length = 2, .unsignaled = true);
    g_assert_cmpuint(EXPECT(p->a, 1, SUCCESS).byte_len, ==, RDMA_GRH_BYTES + 2);
    g_assert_cmpuint(EXPECT(p->b, 2, SUCCESS).byte_len, ==, RDMA_GRH_BYTES + 2);
}

static void test_delayed_packet_is_lost(Wire *w)
{
    device_set(w->dev, "fault-delay", "1");
    POST(WIRE_CONNECT(w, .timeout = NONE), SEND);
    set_port(w->dev, false);
    machine_pass_time(w->m, NANOSECONDS_PER_SECOND);
    wire_expect_silence(w);
    g_assert_cmpuint(counter(w->dev, "drop-link"), ==, 1);
}

static void assert_sends_from(Wire *w, MACAddr mac)
{
    enum { SOURCE_MAC = 6 };

    POST(WIRE_CONNECT(w, .timeout = NONE), SEND);
    g_assert_cmpint(wire_drain(w), >, 0);
    g_assert_cmpmem(w->frame + SOURCE_MAC, sizeof(mac), &mac, sizeof(mac));
}

static void test_mac_set_while_down(Wire *w)
{
    const MACAddr chosen = { { 2, 3, 4, 5, 6, 7 } };

    set_port(w->dev, false);
    nic_set_mac(w->dev, chosen);
    set_port(w->dev, true);
    assert_sends_from(w, chosen);
    migrate_by_file(w->m);
    assert_sends_from(w, chosen);

    qtest_system_reset(w->m->qts);
    w->dev = device_probe(w->m, 1);
    assert_sends_from(w, device_mac(1));
}

TESTS(port_tests)
{
    pair_test(BUILT_IN | RETRIES, "nic/connection-waits",
              test_connection_waits);
    pair_test(BUILT_IN | RETRIES, "nic/connection-times-out",
              test_connection_times_out);
    pair_test(IBVERBS, "nic/connection-ends", test_adapter_connection_ends);
    pair_test(EVERY_DATAPATH | RETRIES, "nic/nic-restarts", test_nic_restarts);
    pair_test(EVERY_DATAPATH, "nic/datagrams-are-lost",
              test_datagrams_are_lost);
    wire_test("nic/delayed-packet-is-lost", test_delayed_packet_is_lost);
    wire_test("nic/mac-set-while-down", test_mac_set_while_down);
}
