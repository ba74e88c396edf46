/*
 * The local link: peers that come, go, stall and lie
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/cutils.h"
#include <sys/resource.h>
#include "peer.h"
#include "tests.h"
#include "workload.h"

static bool is_accepted(const Peer *peer)
{
    return !buffer_is_zero(peer->indices->gids, sizeof(peer->indices->gids));
}

static void assert_ethernet_works(Wire *w)
{
    RECV(WIRE_CONNECT(w));
    INJECT(w, SEND_ONLY, 0);
    EXPECT(w->ep, 0, SUCCESS);
}

static void test_bad_offers(void)
{
    Wire *w = local_wire_start("");
    Peer peers[] = {
        peer_offer("pvrdma local link 1", PEER_FILE_BYTES, PEER_SEALS),
        peer_offer(ROCE_SHM_GREETING, PEER_FILE_BYTES, F_SEAL_GROW),
        peer_offer(ROCE_SHM_GREETING, PEER_FILE_BYTES, F_SEAL_SHRINK),
        peer_offer(ROCE_SHM_GREETING, PAGE, PEER_SEALS),
    };

    for (int i = 0; i < ARRAY_SIZE(peers); i++) {
        AWAIT(w->m, peer_was_dropped(&peers[i]));
        peer_close(&peers[i]);
    }
    assert_ethernet_works(w);
    wire_stop(w);
}

static void test_malformed_in_ring(void)
{
    Wire *w = local_wire_start("");

    RECV(WIRE_CONNECT(w), .length = 64 * KiB);
    for (int i = 0; i < 7; i++) {
        Peer peer = good_peer();
        RoceRecord *record = peer_record(&peer, w, &(Packet) {
            i == 0 ? RESERVED_UD : SEND_ONLY, .length = 100,
        });

        record->length = i == 1 ? UINT32_MAX : i == 2 ? 65 * KiB : 100;
        record->packets = i == 3 ? 0 : i == 4 ? 2 : 1;
        peer_publish(&peer, i == 5 ? 64 : i == 6 ? 2 * MiB : 128 * KiB);
        AWAIT(w->m, peer_was_dropped(&peer));
        g_assert_cmpint(ftruncate(peer.memory, 0), <, 0);
        peer_close(&peer);
        expect_no_cqe(w->ep);
    }
    assert_ethernet_works(w);
    wire_stop(w);
}

/* What Ethernet has brought already is trimmed from a burst. */
static void test_change_of_link(void)
{
    Wire *w = local_wire_start("");
    Peer peer = good_peer();
    uint8_t data[3000];

    fill(data, sizeof(data), 1);
    RECV(WIRE_CONNECT(w), .length = sizeof(data));
    INJECT(w, SEND_FIRST, 0, .data = data, .length = 1024);
    peer_record(&peer, w, &(Packet) { SEND_ONLY, .data = data,
                                      .length = sizeof(data) });
    peer_publish(&peer, roce_record_size(sizeof(data)));
    g_assert_cmpuint(EXPECT(w->ep, 0, SUCCESS).byte_len, ==, sizeof(data));
    assert_filled(w->ep->data, sizeof(data), 1);
    wire_expect_ack(w, 2, AETH_ACK);

    POST(w->ep, RDMA_READ, .offset = 4000, .length = sizeof(data));
    INJECT(w, RESPONSE_FIRST, 0, .data = data, .length = 1024);
    peer_record(&peer, w, &(Packet) { RESPONSE_ONLY, .data = data,
                                      .length = sizeof(data) });
    peer_publish(&peer, roce_record_size(sizeof(data)));
    /* Its last words count, though it has gone. */
    peer_close(&peer);
    EXPECT(w->ep, 0, SUCCESS);
    assert_filled(w->ep->data + 4000, sizeof(data), 1);
    wire_stop(w);
}

/* The device takes both in one turn, before it sends anything. */
static void send_both(Peer *peer, Wire *w, Packet first, Packet second)
{
    uint32_t size = roce_record_size(0);
    RoceRecord *record = peer_record(peer, w, &second);

    *(RoceRecord *)((uint8_t *)record + size) = *record;
    peer_record(peer, w, &first);
    peer_publish(peer, 2 * size);
}

static void test_two_at_once(void)
{
    Wire *w = local_wire_start("");
    Peer peer = good_peer();

    /* The ACK is owed still, although the QP has failed since. */
    RECV(WIRE_CONNECT(w));
    POST(w->ep, SEND);
    wire_expect(w, SEND_ONLY, 0);
    send_both(&peer, w, (Packet) { SEND_ONLY },
              (Packet) { ACK, .syndrome = AETH_ACCESS });
    EXPECT(w->ep, 0, SUCCESS);
    EXPECT(w->ep, 0, REM_ACCESS_ERR);
    wire_expect_ack(w, 0, AETH_ACK);

    /* The second READ is one more than the peer was allowed. */
    WIRE_CONNECT(w, .rd_atomic = 1);
    send_both(&peer, w, (Packet) { READ_REQUEST, 0 },
              (Packet) { READ_REQUEST, 1 });
    expect_event(w->dev, RDMA_EVENT_QP_ACCESS_ERR, w->ep->handle);
    wire_expect(w, RESPONSE_ONLY, 0);
    wire_expect_ack(w, 1, AETH_INVALID);
    peer_close(&peer);
    wire_stop(w);
}

/* A poll of an idle device takes no turn, but must notice all the same. */
static void test_poll_finds_a_record(void)
{
    Wire *w = local_wire_start(with_log(" -trace rdma_poll_turn"));
    Peer peer = good_peer();

    RECV(WIRE_CONNECT(w));
    doorbell_cq(w->ep, PVRDMA_UAR_CQ_POLL);
    g_assert_cmpint(log_count("rdma_poll_turn"), ==, 0);
    peer_record(&peer, w, &(Packet) { SEND_ONLY });
    peer.indices->tail = roce_record_size(0);
    expect_no_cqe(w->ep);
    doorbell_cq(w->ep, PVRDMA_UAR_CQ_POLL);
    g_assert_cmpuint(ring_count(&w->ep->cq->ring), ==, 1);
    g_assert_cmpint(log_count("rdma_poll_turn"), ==, 1);

    doorbell(w->dev, KERNEL, PVRDMA_UAR_CQ_OFFSET,
             PVRDMA_UAR_CQ_POLL | w->ep->cq->handle);
    g_assert_cmpuint(counter(w->dev, "guest-errors"), ==, 1);
    peer_close(&peer);
    wire_stop(w);
}

static void test_out_of_descriptors(void)
{
    Wire *w = local_wire_start("");
    pid_t qemu = qtest_pid(w->m->qts);
    struct rlimit usual, few;
    Peer peers[40];
    Peer *last = &peers[ARRAY_SIZE(peers) - 1];

    g_assert_no_errno(prlimit(qemu, RLIMIT_NOFILE, NULL, &usual));
    few = (struct rlimit) { ARRAY_SIZE(peers), usual.rlim_max };
    g_assert_no_errno(prlimit(qemu, RLIMIT_NOFILE, &few, NULL));
    /* A peer that has yet to greet takes one descriptor, and keeps it. */
    for (Peer *peer = peers; peer < last; peer++) {
        peer->socket = peer_connect();
        machine_settle(w->m);
    }
    *last = good_peer();
    machine_settle(w->m);
    g_assert_false(is_accepted(last));

    g_assert_no_errno(prlimit(qemu, RLIMIT_NOFILE, &usual, NULL));
    machine_pass_time(w->m, NANOSECONDS_PER_SECOND);
    AWAIT(w->m, is_accepted(last));
    for (Peer *peer = peers; peer < last; peer++) {
        close(peer->socket);
    }
    peer_close(last);
    wire_stop(w);
}

static void test_foreign_address(void)
{
    Wire *w = local_wire_start("");
    Peer peer = good_peer();
    RoceRecord *record;

    RECV(WIRE_ENDPOINT(w, .type = RDMA_QP_UD), .length = 100);
    record = peer_record(&peer, w, &(Packet) { UD_SEND, .qkey = QKEY });
    record->route.dgid = device_gid(7, GID_IPV4);
    peer_publish(&peer, roce_record_size(0));
    AWAIT(w->m, counter(w->dev, "drop-link"));
    expect_no_cqe(w->ep);
    peer_close(&peer);
    wire_stop(w);
}

static void test_receiver_stalls_then_dies(void)
{
    Wire *w = local_wire_start("");
    int listener = peer_listen();
    Endpoint *ep = WIRE_ENDPOINT(w, .size = 4 * MiB);
    Endpoint *a = ENDPOINT(w->dev), *b = ENDPOINT(w->dev);
    Peer peer = peer_accept(listener);

    POST(ep, RDMA_WRITE, .length = 4 * MiB);
    wire_ack_until_link_is_full(w);
    peer.indices->head = 0x80000000;
    CONNECT(a, b);
    assert_traffic(a, b);
    for (int i = 0; i < 200; i++) {
        machine_pass_time(w->m, TIMEOUT_NS);
    }
    EXPECT(ep, 0, RETRY_EXC_ERR);
    wire_expect_silence(w);

    /* Its entry in the directory stays. */
    POST(WIRE_CONNECT(w), SEND);
    close(listener);
    peer_close(&peer);
    machine_pass_time(w->m, TIMEOUT_NS);
    wire_expect(w, SEND_ONLY, 0);
    wire_stop(w);
}

static void test_carries_the_traffic(void)
{
    Pair p = pair_start(LOCAL, "");
    Workload w = workload_start(&p, 1);

    /* This cuts both links. */
    g_free(qtest_hmp(p.m->qts, "set_link net1 off"));
    workload_post(&w);
    expect_no_cqe(p.a);
    g_free(qtest_hmp(p.m->qts, "set_link net1 on"));
    workload_check(&w);
    g_assert_true(info_has(p.one, "link: local 52:54:00:10:00:02 up"));

    /* With Ethernet gone, only shared memory can carry this. */
    dam_ethernet(&p);
    workload_run(&w, 1);
    workload_stop(&w);
}

TESTS(local_tests)
{
    plain_test(LOCAL, "local/bad-offers", test_bad_offers);
    plain_test(LOCAL, "local/rubbish-in-ring", test_malformed_in_ring);
    plain_test(LOCAL, "local/change-of-link", test_change_of_link);
    plain_test(LOCAL, "local/two-at-once", test_two_at_once);
    plain_test(LOCAL, "local/poll-finds-a-record", test_poll_finds_a_record);
    plain_test(LOCAL, "local/out-of-descriptors", test_out_of_descriptors);
    plain_test(LOCAL, "local/foreign-address", test_foreign_address);
    plain_test(LOCAL, "local/receiver-stalls-then-dies",
               test_receiver_stalls_then_dies);
    plain_test(LOCAL, "local/carries-the-traffic", test_carries_the_traffic);
}
