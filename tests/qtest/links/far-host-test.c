/*
 * The host link: its protocol, and far ends that lie, stall and flood
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <netinet/tcp.h>
#include "far-host.h"
#include "tests.h"

static FarHost start(int number, const char *ip)
{
    Wire *w = wire_start(HOST_LINK);

    WIRE_CONNECT(w);
    return far_host_start(w, number, ip);
}

/* Signals come when the device's clock says, so they are passed over. */
static RoceRecord await_record(FarHost *far, int fd)
{
    RoceRecord record;

    do {
        socket_await(fd, far->w, &record, sizeof(record));
    } while (!record.packets);
    return record;
}

/* A SEND from a new QP must come by that connection, and nothing by wire. */
static void assert_path_carries(FarHost *far, int fd)
{
    RoceRecord record, whole[2];

    fill(WIRE_CONNECT(far->w)->data, 100, 1);
    POST(far->w->ep, SEND, .length = 100);
    record = await_record(far, fd);
    g_assert_cmphex(record.headers[0], ==, SEND_ONLY);
    g_assert_cmphex(ldl_be_p(record.headers + 4), ==, FAR_QPN);
    g_assert_cmpuint(record.length, ==, 100);
    socket_await(fd, far->w, whole + 1, sizeof(RoceRecord));
    assert_filled(whole + 1, 100, 1);
    whole[0] = record;
    record_seal(whole, 100);
    g_assert_cmphex(record.crc, ==, whole->crc);
    socket_write_record(fd, far->w, &(Packet) { ACK, .syndrome = AETH_ACK });
    EXPECT(far->w->ep, 0, SUCCESS);
    wire_expect_silence(far->w);
}

static void assert_ethernet_carries(Wire *w)
{
    POST(WIRE_CONNECT(w), SEND);
    wire_expect(w, SEND_ONLY, 0);
    INJECT(w, ACK, 0, .syndrome = AETH_ACK);
    EXPECT(w->ep, 0, SUCCESS);
}

static void await_hang_up(FarHost *far, int fd)
{
    AWAIT(far->w->m, socket_was_closed(fd));
    close(fd);
}

static void assert_signal_is_answered(FarHost *far, int fd)
{
    RoceRecord signal = { .headers = { ROCE_SIGNAL_PROBE } };

    record_seal(&signal, 0);
    socket_write(fd, &signal, sizeof(signal));
    socket_await(fd, far->w, &signal, sizeof(signal));
    g_assert_cmpuint(signal.packets, ==, 0);
}

/* These are the figures of docs/reference/host-link-protocol.rst. */
static void test_layout(void)
{
    g_assert_cmpuint(sizeof(RoceAdvert), ==, 80);
    g_assert_cmpuint(offsetof(RoceAdvert, token), ==, 12);
    g_assert_cmpuint(offsetof(RoceAdvert, carriers), ==, 44);
    g_assert_cmpuint(sizeof(RoceGreeting), ==, 48);
    g_assert_cmpuint(offsetof(RoceGreeting, proof), ==, 32);
    g_assert_cmpuint(sizeof(RoceRecord), ==, 128);
    g_assert_cmpuint(offsetof(RoceRecord, route.flow_label), ==, 40);
    g_assert_cmpuint(offsetof(RoceRecord, headers), ==, 48);
    g_assert_cmpuint(offsetof(RoceRecord, crc), ==, 88);
}

static void test_device_dials(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    int fd = far_host_connect(&far);
    RoceRecord record[32] = {};
    uint8_t data[3000];

    g_assert_true(info_has(far.w->dev, "by tcp " FAR_IP));
    assert_path_carries(&far, fd);

    /* TCP may cut a record anywhere. */
    fill(data, sizeof(data), 2);
    RECV(far.w->ep, .length = sizeof(data));
    wire_record(far.w, &(Packet) { SEND_ONLY, .data = data,
                                   .length = sizeof(data) }, record);
    record_seal(record, sizeof(data));
    for (size_t at = 0; at < roce_record_size(sizeof(data)); at += 56) {
        expect_no_cqe(far.w->ep);
        socket_write(fd, (uint8_t *)record + at, 56);
    }
    EXPECT(far.w->ep, 0, SUCCESS);
    assert_filled(far.w->ep->data, sizeof(data), 2);
    g_assert_cmphex(await_record(&far, fd).headers[0], ==, ACK);

    close(fd);
    AWAIT(far.w->m, info_has(far.w->dev, "by ethernet"));
    assert_ethernet_carries(far.w);
    assert_path_carries(&far, far_host_connect(&far));
    far_host_stop(&far);
}

static void test_device_accepts(void)
{
    FarHost far = start(FAR_DIALER, FAR_IP);
    int fd = far_host_connect(&far);

    assert_signal_is_answered(&far, fd);
    far_host_confirm(&far);
    g_assert_cmpint(far_host_accept(&far), <, 0);
    /* That has made the device probe, and silence would end the path too. */
    assert_signal_is_answered(&far, fd);
    assert_signal_is_answered(&far, fd);

    /* A peer must learn at once that the VM may be about to migrate. */
    machine_pause(far.w->m);
    await_hang_up(&far, fd);
    far_host_stop(&far);
}

/* The advertisements to a peer that never answers come ever more seldom. */
static void test_foreign_peer(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    int64_t began_us = g_get_monotonic_time(), elapsed_ms;

    for (int psn = 0; g_get_monotonic_time() < began_us + 500000; psn++) {
        RECV(far.w->ep);
        INJECT(far.w, SEND_ONLY, psn, .ack_request = true);
        wire_expect_ack(far.w, psn, AETH_ACK);
        EXPECT(far.w->ep, 0, SUCCESS);
    }
    elapsed_ms = (g_get_monotonic_time() - began_us) / 1000;
    g_assert_cmpint(far.w->adverts, >, 0);
    g_assert_cmpint(far.w->adverts, <=, 2 + g_bit_storage(elapsed_ms / 100));
    far_host_stop(&far);
}

static bool asks_non_ip(Wire *w)
{
    WIRE_CONNECT(w);
    wire_drain(w);
    g_usleep(20000);
    return w->non_ip_adverts;
}

/* An adapter on the way takes every frame for RoCE's port. */
static void test_non_ip_adverts(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    int plain;

    AWAIT(far.w->m, asks_non_ip(far.w));
    plain = far.w->adverts - far.w->non_ip_adverts;
    g_assert_cmpint(plain, >, 0);
    far.non_ip = true;
    assert_path_carries(&far, far_host_connect(&far));
    g_assert_cmpint(far.w->adverts - far.w->non_ip_adverts, ==, plain);
    far_host_stop(&far);
}

static void test_other_version(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);

    far_host_ask(&far);
    far.advert.banner.version = ROCE_NET_VERSION - 1;
    far_host_confirm(&far);
    g_assert_cmpint(far_host_accept(&far), <, 0);
    g_assert_cmpuint(counter(far.w->dev, "drop-malformed"), ==, 0);
    assert_ethernet_carries(far.w);
    far_host_stop(&far);
}

static void test_dials_only_what_is_allowed(void)
{
    FarHost far = start(FAR_NUMBER, FORBIDDEN_IP);

    far_host_ask(&far);
    far_host_confirm(&far);
    g_assert_cmpint(far_host_accept(&far), <, 0);
    g_assert_true(info_has(far.w->dev, "is outside host-link-allow"));
    assert_ethernet_carries(far.w);
    far_host_stop(&far);
}

/* Whoever forges the peer's addresses does not get the token to echo. */
static void test_dials_only_after_an_echo(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);

    far_host_ask(&far);
    far.theirs.token.bytes[15]++;
    far_host_confirm(&far);
    far_host_send(&far, &far.advert, sizeof(far.advert) - 4);
    g_assert_cmpint(far_host_accept(&far), <, 0);
    g_assert_cmpuint(counter(far.w->dev, "drop-malformed"), ==, 1);
    far_host_stop(&far);
}

/* A guest has named a server that is not ours, such as one that echoes. */
static void test_wrong_server(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    RoceGreeting greeting;
    int fd;

    fd = far_host_await_dial(&far);
    socket_await(fd, far.w, &greeting, sizeof(greeting));
    g_assert_null(memmem(&greeting, sizeof(greeting), &far.advert.token, 4));
    assert_ethernet_carries(far.w);
    socket_write(fd, &greeting, sizeof(greeting));
    AWAIT(far.w->m, socket_was_closed(fd));
    g_assert_cmpint(recv(fd, &greeting, 1, 0), <=, 0);
    g_assert_true(info_has(far.w->dev, "is not the peer's device"));
    far_host_stop(&far);
}

/* A guest plays hundreds of peers, and names one victim for them all. */
static void test_dials_are_rationed(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    FarHost forger = far_host_start(far.w, 0, OTHER_IP);
    int dials = 0;

    for (forger.number = 10; forger.number < 210; forger.number++) {
        int fd;

        far_host_ask(&forger);
        far_host_confirm(&forger);
        fd = far_host_accept(&forger);
        if (fd >= 0) {
            dials++;
            close(fd);
        }
    }
    g_assert_cmpint(dials, ==, 64);
    WIRE_CONNECT(far.w);
    assert_path_carries(&far, far_host_connect(&far));
    close(forger.listener);
    far_host_stop(&far);
}

/* Even with the token, which a hub would show, nobody displaces the peer. */
static void test_no_take_over_by_advert(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    FarHost forger = far_host_start(far.w, FAR_NUMBER, OTHER_IP);
    int fd = far_host_connect(&far);

    forger.theirs = far.theirs;
    far_host_send(&forger, &forger.advert, sizeof(RoceAdvert));
    far_host_confirm(&forger);
    assert_path_carries(&far, fd);
    g_assert_cmpint(far_host_accept(&forger), <, 0);
    close(forger.listener);
    far_host_stop(&far);
}

/* Another guest has claimed the GID first, in the hope of the peer's token. */
static void test_no_echo_to_a_squatter(void)
{
    FarHost far = start(FAR_DIALER, FAR_IP);
    FarHost squatter = far_host_start(far.w, FAR_DIALER, OTHER_IP);

    squatter.mac_of = 9;
    far_host_ask(&squatter);
    g_assert_cmpint(far.w->advert_to, ==, 9);
    far_host_ask(&far);
    g_assert_cmpint(far.w->advert_to, ==, FAR_DIALER);
    g_assert_true(memcmp(&far.theirs.token, &squatter.theirs.token,
                         sizeof(RoceSecret)));
    close(squatter.listener);
    far_host_stop(&far);
}

/* Each connection costs buffers, so a neighbour cannot have hundreds. */
static void test_unasked_peers_are_few(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    FarHost neighbour = far_host_start(far.w, 0, OTHER_IP);
    int adverts;

    for (neighbour.number = 10; neighbour.number < 42; neighbour.number++) {
        far_host_connect(&neighbour);
    }
    adverts = far.w->adverts;
    far_host_send(&neighbour, &neighbour.advert, sizeof(RoceAdvert));
    wire_expect_silence(far.w);
    g_assert_cmpint(far.w->adverts, ==, adverts);
    assert_path_carries(&far, far_host_connect(&far));
    close(neighbour.listener);
    far_host_stop(&far);
}

static int dial_and_greet(FarHost *far, const char *ip, RoceGreeting greeting)
{
    int fd = far_host_dial(far, ip);

    socket_write(fd, &greeting, sizeof(greeting));
    return fd;
}

/* The device must hang up without a word. */
static void expect_refusal(FarHost *far, int fd)
{
    char byte;

    AWAIT(far->w->m, socket_was_closed(fd));
    g_assert_cmpint(recv(fd, &byte, 1, 0), <=, 0);
    close(fd);
}

static void test_bad_callers(void)
{
    FarHost far = start(FAR_DIALER, FAR_IP);
    RoceGreeting good, bad[4];
    int silent, slow, half_closed, fd;

    far_host_ask(&far);
    good = far_greeting(&far.theirs.token, "dialer");
    bad[0] = far_greeting(&far.advert.token, "dialer");
    bad[1] = far_greeting(&far.theirs.token, "acceptor");
    bad[2] = good;
    bad[2].banner.version = ROCE_NET_VERSION - 1;
    fill(&bad[3], sizeof(bad[3]), 1);
    for (int i = 0; i < ARRAY_SIZE(bad); i++) {
        expect_refusal(&far, dial_and_greet(&far, FAR_IP, bad[i]));
    }
    expect_refusal(&far, dial_and_greet(&far, FORBIDDEN_IP, good));

    silent = far_host_dial(&far, FAR_IP);
    slow = far_host_dial(&far, FAR_IP);
    socket_write(slow, &good, sizeof(good) - 1);
    half_closed = far_host_dial(&far, FAR_IP);
    shutdown(half_closed, SHUT_WR);
    fd = far_host_connect(&far);
    expect_refusal(&far, half_closed);
    expect_refusal(&far, slow);
    expect_refusal(&far, silent);

    /* This one has overheard the token. */
    expect_refusal(&far, dial_and_greet(&far, OTHER_IP, good));
    g_assert_cmpuint(counter(far.w->dev, "refused-connections"), ==, 9);
    assert_signal_is_answered(&far, fd);

    /* The token ends with its connection. */
    close(fd);
    machine_settle(far.w->m);
    expect_refusal(&far, dial_and_greet(&far, OTHER_IP, good));
    far_host_stop(&far);
}

static void test_accepts_are_rationed(void)
{
    FarHost far = start(FAR_DIALER, FAR_IP);

    for (int i = 0; i < 64; i++) {
        close(far_host_connect(&far));
        machine_settle(far.w->m);
    }
    far_host_ask(&far);
    expect_refusal(&far, dial_and_greet(
        &far, FAR_IP, far_greeting(&far.theirs.token, "dialer")));
    machine_pass_time(far.w->m, 10 * NANOSECONDS_PER_SECOND);
    close(far_host_connect(&far));
    far_host_stop(&far);
}

static unsigned open_files(Machine *m)
{
    g_autofree char *path = g_strdup_printf("/proc/%d/fd", qtest_pid(m->qts));
    g_autoptr(GDir) dir = g_dir_open(path, 0, NULL);
    unsigned count = 0;

    while (g_dir_read_name(dir)) {
        count++;
    }
    return count;
}

static void test_thousands_of_callers(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    FarHost dialer = far_host_start(far.w, FAR_DIALER, FAR_IP);
    int fd = far_host_connect(&far), flood[200], waiting = -1;
    unsigned files = open_files(far.w->m);
    RoceGreeting greeting;

    far_host_ask(&dialer);
    for (int round = 0; round < 15; round++) {
        if (round == 14) {
            waiting = far_host_dial(&dialer, FAR_IP);
        }
        for (int i = 0; i < ARRAY_SIZE(flood); i++) {
            flood[i] = far_host_dial(&dialer, OTHER_IP);
        }
        await_hang_up(&far, flood[100]);
        g_assert_cmpuint(open_files(far.w->m), <=, files + 65);
        assert_signal_is_answered(&far, fd);
        for (int i = 0; i < ARRAY_SIZE(flood); i++) {
            if (i != 100) {
                close(flood[i]);
            }
        }
    }
    /* Another host's caller has kept its place, though it came before them. */
    greeting = far_greeting(&dialer.theirs.token, "dialer");
    socket_write(waiting, &greeting, sizeof(greeting));
    socket_await(waiting, far.w, &greeting, sizeof(greeting));
    assert_path_carries(&far, fd);
    close(dialer.listener);
    far_host_stop(&far);
}

/* Two words have changed places, which TCP's checksum does not notice. */
static void test_damaged_records(void)
{
    static const int places[] = { 44, 56, sizeof(RoceRecord) + 96 };
    FarHost far = start(FAR_NUMBER, FAR_IP);
    uint8_t payload[100];

    fill(payload, sizeof(payload), 1);
    RECV(far.w->ep, .length = sizeof(payload));
    for (int i = 0; i < ARRAY_SIZE(places); i++) {
        RoceRecord record[2] = {};
        uint32_t *pair = (void *)record + places[i];
        int fd = far_host_connect(&far);

        wire_record(far.w, &(Packet) {
            SEND_ONLY, .ack_request = true, .data = payload,
            .length = sizeof(payload),
        }, record);
        record->route.udp_port = 0xc000;
        record_seal(record, sizeof(payload));
        *pair = rol32(*pair, 16);
        socket_write(fd, record, sizeof(record));
        await_hang_up(&far, fd);
        expect_no_cqe(far.w->ep);
    }
    g_assert_cmpuint(counter(far.w->dev, "drop-icrc"), ==, ARRAY_SIZE(places));
    assert_zero(far.w->ep->data, sizeof(payload));
    far_host_stop(&far);
}

static void test_malformed_records(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    RoceRecord good[2] = {}, bad[8][2];

    RECV(far.w->ep, .length = 64 * KiB);
    wire_record(far.w, &(Packet) { SEND_ONLY, .length = 100 }, good);
    for (int i = 0; i < ARRAY_SIZE(bad); i++) {
        memcpy(bad[i], good, sizeof(good));
    }
    bad[0]->headers[0] = RESERVED_UD;
    bad[1]->length = UINT32_MAX;
    bad[2]->length = 65 * KiB;
    bad[3]->packets = 0;
    bad[4]->packets = 2;
    bad[5]->route.sgid = device_gid(7, GID_IPV4);
    bad[6]->route.dgid = device_gid(1, GID_IPV6);
    fill(bad[7], sizeof(good), 1);
    for (int i = 0; i < ARRAY_SIZE(bad); i++) {
        int fd = far_host_connect(&far);

        record_seal(bad[i], MIN(bad[i]->length, sizeof(RoceRecord)));
        socket_write(fd, bad[i], sizeof(good));
        await_hang_up(&far, fd);
        expect_no_cqe(far.w->ep);
    }
    g_assert_cmpuint(counter(far.w->dev, "drop-malformed"), ==,
                     ARRAY_SIZE(bad));
    assert_ethernet_carries(far.w);
    far_host_stop(&far);
}

/* The device's socket fills, so that it takes only a part of each write. */
static void test_slow_reader(void)
{
    const uint32_t size = 6 * MiB;
    FarHost far = start(FAR_NUMBER, FAR_IP);
    Endpoint *ep = WIRE_ENDPOINT(far.w, .size = size);
    g_autofree uint8_t *got = g_malloc(size);
    bool was_full = false;
    int fd;

    /* With segments of an odd size, the parts end anywhere. */
    setsockopt(far.listener, IPPROTO_TCP, TCP_MAXSEG, &(int) { 1001 },
               sizeof(int));
    fd = far_host_connect(&far);
    fill(ep->data, size, 1);
    POST(ep, RDMA_WRITE, .length = size);
    for (uint32_t at = 0; at < size;) {
        RoceRecord record = await_record(&far, fd);

        was_full = was_full || info_has(far.w->dev, "for room on the link");
        g_assert_cmpuint(record.length, <=, size - at);
        for (uint32_t end = at + record.length; at < end; at += 1024) {
            socket_await(fd, far.w, got + at, 1024);
        }
        socket_write_record(fd, far.w, &(Packet) { ACK, at / 1024 - 1,
                                                   .syndrome = AETH_ACK });
        machine_settle(far.w->m);
    }
    EXPECT(ep, 0, SUCCESS);
    assert_filled(got, size, 1);
    g_assert_true(was_full);
    far_host_stop(&far);
}

/* The far end neither reads nor answers, and the QP goes on by Ethernet. */
static void test_silent_path(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    Wire *w = far.w;
    int fd = far_host_connect(&far);
    Endpoint *a = ENDPOINT(w->dev), *b = ENDPOINT(w->dev);
    Endpoint *ep = WIRE_ENDPOINT(w, .size = 8 * MiB);
    int adverts;

    wire_expect_silence(w);
    adverts = w->adverts;
    POST(ep, RDMA_WRITE, .length = 8 * MiB);
    CONNECT(a, b);
    assert_traffic(a, b);
    await_hang_up(&far, fd);
    wire_expect_silence(w);
    /* This has made the far end time the path too. */
    g_assert_cmpint(w->adverts, ==, adverts + 1);
    g_assert_true(info_has(w->dev, "it has stopped carrying"));
    machine_pass_time(w->m, 2 * TIMEOUT_NS);
    wire_expect(w, WRITE_FIRST, 0);
    far_host_stop(&far);
}

/* The guest has nothing to send, and the device must find its peer for it. */
static void test_search_on_resuming(void)
{
    FarHost far = start(FAR_NUMBER, FAR_IP);
    int fd = far_host_connect(&far), adverts;

    machine_pause(far.w->m);
    await_hang_up(&far, fd);
    wire_expect_silence(far.w);
    adverts = far.w->adverts;
    machine_resume(far.w->m);
    wire_expect_silence(far.w);
    g_assert_cmpint(far.w->adverts, ==, adverts + 1);
    far_host_stop(&far);
}

TESTS(far_host_tests)
{
    plain_test(TCP, "far-host/layout", test_layout);
    plain_test(TCP, "far-host/device-dials", test_device_dials);
    plain_test(TCP, "far-host/device-accepts", test_device_accepts);
    plain_test(TCP, "far-host/foreign-peer", test_foreign_peer);
    plain_test(TCP, "far-host/non-ip-adverts", test_non_ip_adverts);
    plain_test(TCP, "far-host/other-version", test_other_version);
    plain_test(TCP, "far-host/dials-only-what-is-allowed",
               test_dials_only_what_is_allowed);
    plain_test(TCP, "far-host/dials-only-after-an-echo",
               test_dials_only_after_an_echo);
    plain_test(TCP, "far-host/wrong-server", test_wrong_server);
    plain_test(TCP, "far-host/dials-are-rationed", test_dials_are_rationed);
    plain_test(TCP, "far-host/no-take-over-by-advert",
               test_no_take_over_by_advert);
    plain_test(TCP, "far-host/no-echo-to-a-squatter",
               test_no_echo_to_a_squatter);
    plain_test(TCP, "far-host/unasked-peers-are-few",
               test_unasked_peers_are_few);
    plain_test(TCP, "far-host/bad-callers", test_bad_callers);
    plain_test(TCP, "far-host/accepts-are-rationed", test_accepts_are_rationed);
    plain_test(TCP, "far-host/search-on-resuming", test_search_on_resuming);
    plain_test(TCP, "far-host/thousands-of-callers", test_thousands_of_callers);
    plain_test(TCP, "far-host/damaged-records", test_damaged_records);
    plain_test(TCP, "far-host/rubbish-records", test_malformed_records);
    plain_test(TCP, "far-host/slow-reader", test_slow_reader);
    plain_test(TCP, "far-host/silent-path", test_silent_path);
}
