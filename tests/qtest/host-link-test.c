/*
 * The host link between two devices: which path they take, and why
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migrate.h"
#include "tests.h"
#include "workload.h"

#define LINK_AT(ip, allowed) ",host-link=tcp:" ip ",host-link-allow=" allowed
#define USUAL_LINK LINK_AT("127.77.0.1", "127.77.0.0/24")

/* Two devices whose properties differ */
static Pair start_unlike(const char *for_one, const char *for_two)
{
    g_autofree char *one = device_arguments(1, "hubport,hubid=0", for_one);
    g_autofree char *two = device_arguments(2, "hubport,hubid=0", for_two);
    Pair p = { ETHERNET, machine_start(32 * MiB, "%s %s", one, two) };

    p.one = device_probe(p.m, 1);
    p.two = device_probe(p.m, 2);
    return p;
}

/* From now on, no frame passes in either direction. */
static void dam_ethernet(Pair *p)
{
    qtest_qmp_assert_success(p->m->qts, "{'execute': 'object-add', 'arguments':"
                             "{'qom-type': 'filter-buffer', 'id': 'dam', "
                             "'netdev': 'net1', 'interval': 4000000000}}");
}

static void run_round(Workload *w)
{
    workload_post(w);
    workload_check(w);
}

/* Wait until device 1 says that of its path, and then check some traffic. */
static void assert_path(Pair p, const char *text)
{
    Workload w = workload_start(&p, 1);

    AWAIT(p.m, info_has(p.one, text));
    if (g_str_has_prefix(text, "by tcp")) {
        AWAIT(p.m, info_has(p.two, "by tcp"));
        dam_ethernet(&p);
    }
    run_round(&w);
    g_free(workload_finish(&w));
    machine_stop(p.m);
}

static void test_carries_the_traffic(void)
{
    Pair p = pair_start(g_getenv("PVRDMA_IBDEV") ? HOST_RDMA : TCP, "");
    const char *way = p.datapath == TCP ? "by tcp" : "by rdma";
    Workload w = workload_start(&p, 1);

    /* This cuts every link. */
    g_free(qtest_hmp(p.m->qts, "set_link net1 off"));
    workload_post(&w);
    machine_pass_time(p.m, SCALE_MS);
    expect_no_cqe(p.a);
    g_free(qtest_hmp(p.m->qts, "set_link net1 on"));
    workload_check(&w);

    workload_post(&w);
    migrate_by_file(p.m);
    workload_check(&w);
    run_round(&w);
    AWAIT(p.m, info_has(p.one, way) && info_has(p.two, way));

    dam_ethernet(&p);
    for (int i = 0; i < 10; i++) {
        run_round(&w);
    }
    g_free(workload_finish(&w));
    machine_stop(p.m);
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
    assert_path(start_unlike(USUAL_LINK, ""),
                "by ethernet (not tcp: the peer has not advertised");
    assert_path(start_unlike(USUAL_LINK,
                             LINK_AT("127.77.1.1", "127.77.0.0/16")),
                "is outside host-link-allow");
    assert_path(start_unlike(USUAL_LINK,
                             LINK_AT("127.77.0.2", "127.77.0.2/32")),
                "by ethernet (not tcp: 127.77.0.2: ");
    /* A shell reads the arguments. */
    assert_path(start_unlike(USUAL_LINK "';'::1/128",
                             LINK_AT("::1", "::1/128")),
                "is of another IP version");
}

/* Returns the properties of a device that has that key, and its object. */
static char *with_key(const char *id, const char *key, const char *endpoint)
{
    g_autofree char *dir = g_build_filename(scratch_dir(), id, NULL);
    g_autofree char *file = g_build_filename(dir, "keys.psk", NULL);
    g_autofree char *line = g_strdup_printf("qemu:%s\n", key);

    g_mkdir_with_parents(dir, 0700);
    g_assert_true(g_file_set_contents(file, line, -1, NULL));
    return g_strdup_printf(USUAL_LINK ",tls-creds=%s -object tls-creds-psk,"
                           "id=%s,dir=%s,endpoint=%s", id, id, dir, endpoint);
}

static void test_pre_shared_keys(void)
{
    g_autofree char *server = with_key("a", "00112233445566778899", "server");
    g_autofree char *client = with_key("b", "00112233445566778899", "client");
    g_autofree char *other = with_key("c", "99887766554433221100", "server");

    /* The endpoint of the object does not decide who dials. */
    assert_path(start_unlike(server, client), "by tcp");
    assert_path(start_unlike(client, server), "by tcp");
    assert_path(start_unlike(client, other), "TLS handshake failed");
    assert_path(start_unlike(client, USUAL_LINK),
                "only this device has tls-creds");
    assert_path(start_unlike(USUAL_LINK, server),
                "only the peer has tls-creds");
}

/* Every buffer of the carrier fills, in both directions at once. */
static void test_large_both_ways(Pair *p)
{
    const size_t size = 4 * MiB;

    PAIR(p, .size = 2 * size);
    fill(p->a->data, size, 1);
    fill(p->b->data, size, 2);
    POST(p->a, RDMA_WRITE, .length = size, .remote_offset = size);
    POST(p->b, RDMA_WRITE, .length = size, .remote_offset = size);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    assert_filled(p->b->data + size, size, 1);
    assert_filled(p->a->data + size, size, 2);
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
    plain_test(TCP, "host-link/pre-shared-keys", test_pre_shared_keys);
    pair_test(TCP | HOST_RDMA | RETRIES, "large-both-ways",
              test_large_both_ways);
    pair_test(TCP | HOST_RDMA | RETRIES, "polling-starts-and-stops",
              test_polling_starts_and_stops);
}
