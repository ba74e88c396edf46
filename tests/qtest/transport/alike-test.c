/*
 * No link lets a program do what the wire would not, or keeps another waiting
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "far-host.h"
#include "peer.h"
#include "tests.h"

/* The largest WRITE_ONLY for IPv4 at an MTU of 1500 */
#define FITS (1500 - 20 - 8 - 12 - 16 - 4)

static void assert_mtu_binds(Pair *p, Device *narrow)
{
    nic_set_mtu(narrow, 1500);
    PAIR_BY(p, .mtu = 4096);
    g_assert_true(info_has(narrow, "path MTU 4096 is above the port's 1024"));
    fill(p->a->data, 2 * PAGE, 1);
    POST(p->a, RDMA_WRITE, .length = FITS);
    EXPECT(p->a, 0, SUCCESS);

    for (uint32_t length = FITS + 1; length <= 2 * PAGE; length *= 4) {
        uint64_t dropped = counter(narrow, "drop-link");

        PAIR_BY(p, .mtu = 4096);
        fill(p->a->data, length, 1);
        POST(p->a, RDMA_WRITE, .length = length);
        AWAIT(p->m, counter(narrow, "drop-link") > dropped);
        expect_no_cqe(p->a);
        assert_zero(p->b->data, length);
        endpoint_move(p->a, RDMA_QPS_RESET);
    }
    nic_set_mtu(narrow, 9000);
}

static void test_senders_mtu(Pair *p)
{
    assert_mtu_binds(p, p->one);
}

static void test_receivers_mtu(Pair *p)
{
    assert_mtu_binds(p, p->two);
}

static void test_write_does_not_wait_for_its_receive(Pair *p)
{
    PAIR(p);
    fill(p->a->data, 3000, 1);
    POST(p->a, RDMA_WRITE_WITH_IMM, .length = 3000);
    AWAIT(p->m, counter(p->one, "rx-naks") && qatomic_read(&p->b->data[2047]));
    assert_filled(p->b->data, 2048, 1);
    assert_zero(p->b->data + 2048, 3000 - 2048);
    RECV(p->b);
    EXPECT(p->a, 0, SUCCESS);
    g_assert_cmpuint(EXPECT(p->b, 0, SUCCESS).byte_len, ==, 3000);
    assert_filled(p->b->data, 3000, 1);
}

static void test_refused_write_takes_no_receive(Pair *p)
{
    PAIR(p);
    RECV(p->b);
    POST(p->a, RDMA_WRITE_WITH_IMM, .length = 3000, .remote = &(Mr) {});
    EXPECT(p->a, 0, REM_ACCESS_ERR);
    EXPECT(p->b, 0, WR_FLUSH_ERR);
    expect_event(p->two, RDMA_EVENT_QP_ACCESS_ERR, p->b->handle);
}

static void test_routers_take_hops(void)
{
    Wire *w = wire_start(HOST_LINK);
    FarHost far;
    int fd;

    RECV(WIRE_CONNECT(w));
    far = far_host_start(w, FAR_NUMBER, FAR_IP);
    far.routers = 2;
    fd = far_host_connect(&far);
    for (int hops = 2; hops <= 3; hops++) {
        RoceRecord record;

        expect_no_cqe(w->ep);
        wire_record(w, &(Packet) { SEND_ONLY }, &record);
        record.route.hop_limit = hops;
        record_seal(&record, 0);
        socket_write(fd, &record, sizeof(record));
        AWAIT(w->m, counter(w->dev, "drop-link") == 1);
    }
    EXPECT(w->ep, 0, SUCCESS);
    close(fd);
    far_host_stop(&far);
}

static bool qemu_is_stopped(Machine *m)
{
    g_autofree char *path = g_strdup_printf("/proc/%d/status",
                                            qtest_pid(m->qts));
    g_autofree char *text = read_file(path, NULL);

    return strstr(text, "State:\tT");
}

/* A local peer has work for many turns when one SEND comes by TCP. */
static void test_busy_link_starves_no_other(void)
{
    enum { FLOOD = 2048 };
    Wire *w = local_wire_start(HOST_LINK);
    Endpoint *flooded = WIRE_ENDPOINT(w, .depth = FLOOD, .max_sge = 1);
    Endpoint *other = WIRE_ENDPOINT(w, .beside = flooded, .same_cq = true);
    FarHost far = far_host_start(w, FAR_NUMBER, FAR_IP);
    int fd = far_host_connect(&far), place = 0;
    Peer peer = good_peer();

    for (int i = 1; i <= FLOOD; i++) {
        RECV(flooded, .no_doorbell = i < FLOOD);
    }
    RECV(other, .id = 1);
    machine_settle(w->m);
    kill(qtest_pid(w->m->qts), SIGSTOP);
    while (!qemu_is_stopped(w->m)) {
        g_usleep(1000);
    }
    for (int psn = 0; psn < FLOOD; psn++) {
        peer_record(&peer, w, &(Packet) { SEND_ONLY, psn, flooded->qpn });
        peer_publish(&peer, sizeof(RoceRecord));
    }
    socket_write_record(fd, w, &(Packet) { SEND_ONLY, 0, other->qpn });
    kill(qtest_pid(w->m->qts), SIGCONT);
    while (!await_cqe(flooded).wr_id) {
        place++;
    }
    g_assert_cmpint(place, <, FLOOD / 4);
    AWAIT(w->m, ring_count(&flooded->cq->ring) == FLOOD - place);
    peer_close(&peer);
    close(fd);
    far_host_stop(&far);
}

TESTS(alike_tests)
{
    pair_test(BUILT_IN | RETRIES, "alike/senders-mtu", test_senders_mtu);
    pair_test(BUILT_IN | RETRIES, "alike/receivers-mtu", test_receivers_mtu);
    pair_test(BUILT_IN | RETRIES, "alike/write-before-its-receive",
              test_write_does_not_wait_for_its_receive);
    pair_test(BUILT_IN, "alike/refused-write",
              test_refused_write_takes_no_receive);
    plain_test(TCP, "alike/routers-take-hops", test_routers_take_hops);
    plain_test(TCP, "alike/no-link-starves", test_busy_link_starves_no_other);
}
