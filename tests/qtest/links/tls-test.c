/*
 * tls-creds: no payload goes in the clear, except to the peers that are exempt
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "far-host.h"
#include "library.h"
#include "tests.h"
#include "workload.h"

#define ON_ADAPTER  ",native-gids=on,memory-windows=off"
#define KEY         "00112233445566778899"
#define OTHER_KEY   "99887766554433221100"
#define SECRET      "this must not be seen on the Ethernet"

/* Returns the properties of a device that has that key, and its object. */
static char *with_key(const char *id, const char *key, const char *endpoint,
                      const char *more)
{
    g_autofree char *dir = g_build_filename(scratch_dir(), id, NULL);
    g_autofree char *file = g_build_filename(dir, "keys.psk", NULL);
    g_autofree char *line = g_strdup_printf("qemu:%s\n", key);

    g_mkdir_with_parents(dir, 0700);
    g_assert_true(g_file_set_contents(file, line, -1, NULL));
    return g_strdup_printf(HOST_LINK "%s,tls-creds=%s -object tls-creds-psk,"
                           "id=%s,dir=%s,endpoint=%s", more, id, id, dir,
                           endpoint);
}

static Pair start_captured(const char *for_one, const char *for_two)
{
    g_autofree char *last = g_strconcat(
        for_two, " -object filter-dump,id=dump,netdev=net1,file=",
        scratch_path("capture"), with_log(""), NULL);

    return pair_start_unlike(for_one, last);
}

static bool secret_was_seen(void)
{
    size_t size;
    g_autofree char *frames = read_file(scratch_path("capture"), &size);

    /* The capture works, as the devices look for each other by Ethernet. */
    g_assert_nonnull(memmem(frames, size, "pvrdmaHL", 8));
    return memmem(frames, size, SECRET, strlen(SECRET));
}

static void post_secret(Pair *p)
{
    memset(p->b->data, 0, 200);
    strcpy((char *)p->a->data, SECRET);
    RECV(p->b, .length = 200);
    POST(p->a, SEND, .length = sizeof(SECRET));
}

static void expect_secret(Pair *p)
{
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    g_assert_nonnull(memmem(p->b->data, 200, SECRET, sizeof(SECRET)));
}

/* The endpoint of the object does not decide who dials. */
static void test_either_endpoint(void)
{
    g_autofree char *server = with_key("a", KEY, "server", "");
    g_autofree char *client = with_key("b", KEY, "client", "");

    for (int i = 0; i < 2; i++) {
        Pair p = pair_start_unlike(i ? server : client, i ? client : server);
        Workload w = workload_start(&p, 1);

        workload_run(&w, 1);
        g_free(workload_finish(&w));
        g_assert_cmpuint(counter(p.two, "rx-by-ethernet"), ==, 0);
        machine_stop(p.m);
    }
}

/* Each time, the message is posted before there is a connection. */
static void test_pauses(void)
{
    g_autofree char *one = with_key("a", KEY, "server", "");
    g_autofree char *two = with_key("b", KEY, "server", "");
    Pair p = start_captured(one, two);

    p.m->steps_clock = false;
    PAIR(&p, .type = RDMA_QP_UD);
    post_secret(&p);
    expect_secret(&p);
    PAIR(&p);
    for (int i = 0; i < 3; i++) {
        machine_pause(p.m);
        post_secret(&p);
        machine_resume(p.m);
        p.m->steps_clock = true;
        expect_secret(&p);
    }
    machine_stop(p.m);
    g_assert_false(secret_was_seen());
}

static void assert_nothing_passes(const char *for_one, const char *for_two,
                                  const char *reason)
{
    Pair p = start_captured(for_one, for_two);

    PAIR(&p);
    post_secret(&p);
    AWAIT(p.m, info_has(p.one, reason));
    machine_pass_time(p.m, 2 * NANOSECONDS_PER_SECOND);
    machine_pass_time(p.m, 20 * NANOSECONDS_PER_SECOND);
    EXPECT(p.a, 0, RETRY_EXC_ERR);
    expect_no_cqe(p.b);
    g_assert_true(info_has(p.two, "by nothing (not tcp: ") ||
                  info_has(p.one, "by nothing (not tcp: "));
    machine_stop(p.m);
}

static void test_keys_differ(void)
{
    g_autofree char *one = with_key("a", KEY, "server", "");
    g_autofree char *two = with_key("b", OTHER_KEY, "server", "");

    assert_nothing_passes(one, two, "TLS handshake failed");
    g_assert_false(secret_was_seen());
    /* Each end says so, and only once. */
    g_assert_cmpint(log_count("no TLS with the host " DEVICE_IP), ==, 2);
}

static void test_peer_without_tls(void)
{
    g_autofree char *secure = with_key("a", KEY, "server", "");

    assert_nothing_passes(secure, HOST_LINK, "only this device has tls-creds");
    g_assert_false(secret_was_seen());
    g_assert_cmpint(log_count("are dropped until TLS is up"), ==, 1);
    assert_nothing_passes(secure, "", "the peer has not advertised");
    g_assert_false(secret_was_seen());
    /* What comes in the clear is not taken either. */
    assert_nothing_passes(HOST_LINK, secure, "only the peer has tls-creds");
    g_assert_cmpint(log_count("as they come in the clear"), ==, 1);
}

static void test_ipv4_as_the_device_prints_it(void)
{
    g_autofree char *others = with_key(
        "a", KEY, "server", ",tls-exempt=::ffff:10.9.9.0/24,,10.8.0.0/16");

    assert_nothing_passes(others, "", "the peer has not advertised");
    g_assert_false(secret_was_seen());
}

static void test_exempt_peer(void)
{
    g_autofree char *one = with_key("a", KEY, "server",
                                    ",tls-exempt=10.77.0.2");
    Pair p = start_captured(one, "");

    PAIR(&p);
    post_secret(&p);
    expect_secret(&p);
    g_assert_true(secret_was_seen());

    PAIR_BY(&p, .gid_kind = GID_IPV6);
    post_secret(&p);
    expect_no_cqe(p.b);
    machine_stop(p.m);
}

static void test_multicast(void)
{
    g_autofree char *one = with_key("a", KEY, "server",
                                    ",tls-exempt=239.129.2.2");
    g_autofree char *two = with_key("b", KEY, "server",
                                    ",tls-exempt=239.0.0.0/8");
    Pair p = start_captured(one, two);

    PAIR(&p, .type = RDMA_QP_UD);
    RECV(p.b, .length = 200);
    for (int group = 1; group <= 2; group++) {
        expect_no_cqe(p.b);
        ATTACH(p.b, group_gid(GID_IPV4, group));
        send_to_group(p.a, group_gid(GID_IPV4, group), 8);
    }
    EXPECT(p.b, 0, SUCCESS);
    g_assert_cmpuint(counter(p.one, "drop-unencrypted"), ==, 1);
    machine_stop(p.m);
    g_assert_cmpint(log_count("add that address to tls-exempt"), ==, 1);
}

/* Returns whether the device's ClientHello offers that cipher suite. */
static bool device_offers(const char *priority, uint16_t suite)
{
    g_autofree char *key = with_key("a", KEY, "server", "");
    g_autofree char *properties = g_strconcat(key, priority, NULL);
    Wire *w = wire_start(properties);
    FarHost far;
    uint8_t hello[44], suites[UINT16_MAX];
    bool is_offered = false;
    uint16_t size;
    int fd;

    WIRE_CONNECT(w);
    far = far_host_start(w, FAR_NUMBER, FAR_IP);
    far.advert.flags |= ROCE_ADVERT_TLS;
    fd = far_host_await_dial(&far);
    /* The headers end with the length of the session ID. */
    socket_await(fd, w, hello, sizeof(hello));
    socket_await(fd, w, suites, hello[43] + 2);
    size = lduw_be_p(suites + hello[43]);
    socket_await(fd, w, suites, size);
    for (int at = 0; at < size; at += 2) {
        is_offered |= lduw_be_p(suites + at) == suite;
    }
    close(fd);
    far_host_stop(&far);
    return is_offered;
}

static void test_fast_cipher(void)
{
    enum { AES_128_GCM = 0x1301, CHACHA20 = 0x1303 };

    g_assert_true(device_offers("", AES_128_GCM));
    g_assert_false(device_offers("", CHACHA20));
    g_assert_true(device_offers(",priority=NORMAL", CHACHA20));
}

/* The adapter is the better carrier, but has no TLS. */
static void test_adapter_as_a_carrier(void)
{
    for (int exempt = 0; exempt < 2; exempt++) {
        g_autofree char *more = g_strconcat(
            ",host-link=rdma:10.77.0.1';'tcp:" DEVICE_IP
            ",host-link-allow=10.77.0.1';'" DEVICE_IP,
            exempt ? ",tls-exempt=10.77.0.0/24" : "", NULL);
        g_autofree char *one = with_key("a", KEY, "server", more);
        g_autofree char *two = with_key("b", KEY, "server", more);
        Pair p = pair_start_unlike(one, two);

        p.m->sleeps = true;
        PAIR(&p);
        AWAIT(p.m, info_has(p.one, exempt ? "by rdma"
                                          : "(not rdma: it has no TLS"));
        assert_traffic(p.a, p.b);
        g_assert_cmpint(!!counter(p.two, "rx-by-rdma"), ==, exempt);
        machine_stop(p.m);
    }
}

/* With ibdev, only a peer on this host or an exempt one can be connected. */
static void test_ibdev(void)
{
    g_autofree char *more = g_strconcat(",memory-windows=off,ibdev=",
                                        g_getenv("PVRDMA_IBDEV"), NULL);
    g_autofree char *one = with_key("a", KEY, "server", more);
    Pair p = start_captured(one, more);
    Endpoint *ep = ENDPOINT(p.one);

    p.m->sleeps = true;
    PAIR(&p);
    assert_traffic(p.a, p.b);
    device_set(p.one, "gid-map", "10.77.0.2=10.77.0.9");
    ep->peer = p.b;
    command_ok(p.one, transition(ep, RDMA_QPS_INIT, &(Path) {}));
    g_assert_null(command(p.one, transition(ep, RDMA_QPS_RTR, &(Path) {})));
    machine_stop(p.m);
    g_assert_cmpint(log_count("the adapter has no TLS"), ==, 1);
}

static void assert_datagram_from_afar(const char *exemption, bool arrives)
{
    g_autofree char *more = g_strconcat(",ibdev=far" ON_ADAPTER, exemption,
                                        NULL);
    g_autofree char *two = with_key("a", KEY, "server", more);
    Pair p = pair_start_unlike(",ibdev=near" ON_ADAPTER, two);

    p.m->sleeps = true;
    PAIR(&p, .type = RDMA_QP_UD);
    RECV(p.b, .length = 100);
    POST(p.a, SEND, .length = 8);
    if (arrives) {
        EXPECT(p.b, 0, SUCCESS);
    } else {
        AWAIT(p.m, counter(p.two, "drop-unencrypted"));
        expect_no_cqe(p.b);
    }
    machine_stop(p.m);
}

/* Two adapters with a cable between them stand for two hosts. */
static void test_datagrams_on_an_adapter(void)
{
    g_assert_cmpint(system(
        "set -e; ip link add near type veth peer name far; number=1; "
        "for end in near far; do "
        "    sysctl -q net.ipv4.conf.$end.accept_local=1; "
        "    ip address add 10.77.0.$number/24 dev $end; "
        "    ip link set $end up; "
        "    rdma link add $end type rxe netdev $end; number=2; "
        "done"), ==, 0);
    assert_datagram_from_afar(",tls-exempt=10.77.0.1", true);
    assert_datagram_from_afar("", false);
    g_assert_cmpint(system("rdma link delete near; rdma link delete far; "
                           "ip link delete near"), ==, 0);
}

TESTS(tls_tests)
{
    plain_test(TCP, "tls/either-endpoint", test_either_endpoint);
    plain_test(TCP, "tls/pauses", test_pauses);
    plain_test(TCP, "tls/keys-differ", test_keys_differ);
    plain_test(TCP, "tls/peer-without-tls", test_peer_without_tls);
    plain_test(TCP, "tls/exempt-peer", test_exempt_peer);
    plain_test(TCP, "tls/ipv4-as-printed", test_ipv4_as_the_device_prints_it);
    plain_test(TCP, "tls/multicast", test_multicast);
    plain_test(TCP, "tls/fast-cipher", test_fast_cipher);
    plain_test(HOST_RDMA, "tls/adapter-as-a-carrier",
               test_adapter_as_a_carrier);
    plain_test(IBVERBS, "tls/ibdev", test_ibdev);
    plain_test(IBVERBS, "tls/datagrams-on-an-adapter",
               test_datagrams_on_an_adapter);
}
