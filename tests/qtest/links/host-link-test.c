/*
 * The host link between two devices: which path they take, and why
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "tests.h"
#include "workload.h"

#define LINK_AT(ip, allowed) ",host-link=tcp:" ip ",host-link-allow=" allowed
#define USUAL_LINK LINK_AT("127.77.0.1", "127.77.0.0/24")

/* Wait until device 1 says that of its path, and then check some traffic. */
static void assert_path(Pair p, const char *text)
{
    Workload w = workload_start(&p, 1);

    AWAIT(p.m, info_has(p.one, text));
    if (g_str_has_prefix(text, "by tcp")) {
        AWAIT(p.m, info_has(p.two, "by tcp"));
        dam_ethernet(&p);
    }
    workload_run(&w, 1);
    workload_stop(&w);
}

static void test_carries_the_traffic(void)
{
    Pair p = pair_start(g_getenv("PVRDMA_IBDEV") ? HOST_RDMA : TCP, "");
    const char *way = p.datapath == TCP ? "by tcp" : "by rdma";
    Workload w = workload_start(&p, 1);
    g_autoptr(GRand) points = g_rand_new_with_seed(1);

    /* This cuts every link. */
    g_free(qtest_hmp(p.m->qts, "set_link net1 off"));
    workload_post(&w);
    machine_pass_time(p.m, SCALE_MS);
    expect_no_cqe(p.a);
    g_free(qtest_hmp(p.m->qts, "set_link net1 on"));
    workload_check(&w);

    workload_post_and_cut(&w, points);
    workload_migrate(&w);
    workload_check(&w);
    workload_run(&w, 1);
    AWAIT(p.m, info_has(p.one, way) && info_has(p.two, way));

    dam_ethernet(&p);
    workload_run(&w, 10);
    workload_stop(&w);
}

static void test_ipv6_hosts(void)
{
    assert_path(pair_start(ETHERNET, LINK_AT("[::1]", "::1/128")),
                "by tcp ::1");
}

static void test_local_link_comes_first(void)
{
    assert_path(pair_start(LOCAL, USUAL_LINK), "by local");
}

static void test_reasons_for_ethernet(void)
{
    assert_path(pair_start_unlike(USUAL_LINK, ""),
                "by ethernet (not tcp: the peer has not advertised");
    assert_path(pair_start_unlike(USUAL_LINK,
                                  LINK_AT("127.77.1.1", "127.77.0.0/16")),
                "is outside host-link-allow");
    assert_path(pair_start_unlike(USUAL_LINK,
                                  LINK_AT("127.77.0.2", "127.77.0.2/32")),
                "by ethernet (not tcp: 127.77.0.2: ");
    /* A shell reads the arguments. */
    assert_path(pair_start_unlike(USUAL_LINK "';'::1/128",
                                  LINK_AT("::1", "::1/128")),
                "is of another IP version");
}

/* Every buffer of the carrier fills, in both directions at once. */
static void test_large_both_ways(Pair *p)
{
    const size_t size = 4 * MiB;
    bool overlapped = false;

    PAIR(p, .size = 2 * size);
    fill(p->a->data, size, 1);
    fill(p->b->data, size, 2);
    for (int i = 0; i < 1000 && !overlapped; i++) {
        memset(p->a->data + size, 0, size);
        memset(p->b->data + size, 0, size);
        /* On a busy host, a test that has slept is let in before QEMU. */
        g_usleep(i ? 10000 : 0);
        POST(p->a, RDMA_WRITE, .length = size, .remote_offset = size);
        POST(p->b, RDMA_WRITE, .length = size, .remote_offset = size);
        overlapped = !qatomic_read(&p->b->data[2 * size - 1]);
        EXPECT(p->a, 0, SUCCESS);
        EXPECT(p->b, 0, SUCCESS);
        assert_filled(p->b->data + size, size, 1);
        assert_filled(p->a->data + size, size, 2);
    }
    g_assert_true(overlapped);
}

/* A guest that polls has its turns read the connection, until it stops. */
static void test_polling_starts_and_stops(Pair *p)
{
    PAIR(p);
    for (int i = 0; i < 200; i++) {
        doorbell_cq(p->a, PVRDMA_UAR_CQ_POLL);
        doorbell_cq(p->b, PVRDMA_UAR_CQ_POLL);
        if (i % 10 == 0) {
            assert_traffic(p->a, p->b);
        }
    }
    assert_traffic(p->b, p->a);
    g_assert_false(info_has(p->one, "by ethernet"));
}

TESTS(host_link_tests)
{
    plain_test(TCP | HOST_RDMA, "host-link/carries-the-traffic",
               test_carries_the_traffic);
    plain_test(TCP, "host-link/ipv6-hosts", test_ipv6_hosts);
    plain_test(TCP, "host-link/local-link-comes-first",
               test_local_link_comes_first);
    plain_test(TCP, "host-link/reasons-for-ethernet",
               test_reasons_for_ethernet);
    pair_test(TCP | HOST_RDMA | RETRIES, "large-both-ways",
              test_large_both_ways);
    pair_test(TCP | HOST_RDMA | RETRIES, "polling-starts-and-stops",
              test_polling_starts_and_stops);
}
