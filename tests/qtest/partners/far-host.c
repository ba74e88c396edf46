/*
 * The test as another host on the host link, by TCP
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <netinet/tcp.h>
#include <poll.h>
#include <zlib.h>
#include "far-host.h"

static struct sockaddr_in address_of(const char *ip, uint16_t port)
{
    return (struct sockaddr_in) { AF_INET, htons(port), { inet_addr(ip) } };
}

/* Closing sends a reset, so that thousands of sockets leave no ports in use. */
static int socket_at(const char *ip)
{
    struct sockaddr_in own = address_of(ip, 0);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

    g_assert_no_errno(bind(fd, (struct sockaddr *)&own, sizeof(own)));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int) { true }, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger) { true, 0 },
               sizeof(struct linger));
    return fd;
}

FarHost far_host_start(Wire *w, int number, const char *ip)
{
    FarHost far = { w, number, socket_at(ip), { { "pvrdmaHL", 2 } } };
    uint8_t *mapped = far.advert.carriers[ROCE_CARRIER_TCP].ip;
    struct sockaddr_in own;
    socklen_t size = sizeof(own);

    g_assert_no_errno(listen(far.listener, SOMAXCONN));
    g_assert_no_errno(getsockname(far.listener, (void *)&own, &size));
    fill(&far.advert.token, sizeof(RoceSecret), number);
    mapped[10] = mapped[11] = 0xff;
    memcpy(mapped + 12, &own.sin_addr, sizeof(own.sin_addr));
    far.advert.carriers[ROCE_CARRIER_TCP].port = ntohs(own.sin_port);
    return far;
}

void far_host_send(FarHost *far, const void *advert, size_t size)
{
    uint8_t inner[MAX_FRAME] = {}, frame[MAX_FRAME];
    Packet packet = { UD_SEND, .qkey = ROCE_ADVERT_QKEY, .length = size };
    size_t headers = wire_headers(far->w, &packet, inner);

    /* It goes to QP 0, which a Packet cannot name. */
    stl_be_p(inner + 4, 0);
    memcpy(inner + headers, advert, size);
    size = wire_wrap(far->w, far->number, inner, headers + ROUND_UP(size, 4),
                     frame);
    /* The ICRC does not cover IPv4's time to live. */
    frame[14 + 8] -= far->routers;
    if (far->non_ip) {
        stw_be_p(frame + 12, 0x88b5);
    }
    if (far->mac_of) {
        memcpy(frame + 6, device_mac(far->mac_of).a, 6);
    }
    wire_send_frame(far->w, frame, size);
}

static bool far_host_has_answer(FarHost *far)
{
    wire_drain(far->w);
    return !memcmp(&far->w->advert.echo, &far->advert.token,
                   sizeof(RoceSecret));
}

void far_host_ask(FarHost *far)
{
    wire_drain(far->w);
    far->w->advert = (RoceAdvert) {};
    far_host_send(far, &far->advert, sizeof(RoceAdvert));
    AWAIT(far->w->m, far_host_has_answer(far));
    far->theirs = far->w->advert;
}

void far_host_confirm(FarHost *far)
{
    RoceAdvert reply = far->advert;

    reply.echo = far->theirs.token;
    far_host_send(far, &reply, sizeof(reply));
}

int far_host_accept(FarHost *far)
{
    machine_settle(far->w->m);
    if (!g_poll(&(GPollFD) { far->listener, G_IO_IN }, 1, 0)) {
        return -1;
    }
    return accept4(far->listener, NULL, NULL, SOCK_CLOEXEC);
}

int far_host_dial(FarHost *far, const char *from_ip)
{
    struct sockaddr_in device = address_of(
        DEVICE_IP, far->theirs.carriers[ROCE_CARRIER_TCP].port);
    int fd = socket_at(from_ip);

    /* The device may have refused it before the call has returned. */
    if (connect(fd, (struct sockaddr *)&device, sizeof(device))) {
        g_assert_cmpint(errno, ==, ECONNRESET);
    }
    return fd;
}

RoceGreeting far_greeting(const RoceSecret *token, const char *role)
{
    g_autofree char *hex = g_compute_hmac_for_string(
        G_CHECKSUM_SHA256, token->bytes, sizeof(*token), role, -1);
    RoceGreeting greeting = { { "pvrdmaHL", 2 } };

    for (int i = 0; i < sizeof(greeting.proof); i++) {
        greeting.proof.bytes[i] = g_ascii_xdigit_value(hex[2 * i]) << 4 |
                                  g_ascii_xdigit_value(hex[2 * i + 1]);
    }
    return greeting;
}

static void expect_greeting(FarHost *far, int fd, const RoceSecret *token,
                            const char *role)
{
    RoceGreeting got, expected = far_greeting(token, role);

    socket_await(fd, far->w, &got, sizeof(got));
    expected.session = got.session;
    g_assert_cmpmem(&got, sizeof(got), &expected, sizeof(expected));
}

int far_host_connect(FarHost *far)
{
    RoceGreeting greeting;
    int fd;

    if (far->number == FAR_DIALER) {
        far_host_ask(far);
        fd = far_host_dial(far, FAR_IP);
        greeting = far_greeting(&far->theirs.token, "dialer");
        socket_write(fd, &greeting, sizeof(greeting));
        expect_greeting(far, fd, &far->theirs.token, "acceptor");
    } else {
        fd = far_host_await_dial(far);
        expect_greeting(far, fd, &far->advert.token, "dialer");
        greeting = far_greeting(&far->advert.token, "acceptor");
        socket_write(fd, &greeting, sizeof(greeting));
    }
    machine_settle(far->w->m);
    return fd;
}

void record_seal(RoceRecord *record, uint32_t length)
{
    record->crc = crc32(crc32(0, (uint8_t *)record, 88),
                        (uint8_t *)(record + 1), length);
}

/* The device may have hung up, and the test finds that out by other means. */
void socket_write(int fd, const void *bytes, size_t size)
{
    send(fd, bytes, size, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void socket_write_record(int fd, Wire *w, const Packet *packet)
{
    RoceRecord record[1 + 8 * KiB / sizeof(RoceRecord)] = {};

    wire_record(w, packet, record);
    record_seal(record, packet->length);
    socket_write(fd, record, roce_record_size(packet->length));
}

void socket_await(int fd, Wire *w, void *bytes, size_t size)
{
    for (ssize_t got = 0; size; bytes += got, size -= got) {
        AWAIT(w->m, (got = recv(fd, bytes, size, MSG_DONTWAIT)) > 0);
    }
}

bool socket_was_closed(int fd)
{
    return poll(&(struct pollfd) { fd, POLLRDHUP }, 1, 0);
}

void far_host_stop(FarHost *far)
{
    close(far->listener);
    wire_stop(far->w);
}

int far_host_await_dial(FarHost *far)
{
    int fd;

    far_host_ask(far);
    far_host_confirm(far);
    AWAIT(far->w->m, (fd = far_host_accept(far)) >= 0);
    return fd;
}
