/*
 * What other hosts, and guests that forge advertisements, can do to a device
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "far-host.h"
#include "fuzz.h"

#define MAX_RECORD_BYTES (4 * KiB)

static Wire *w;
/* The device dials the first of these, and the second dials the device. */
static FarHost hosts[2];
/* An input begins with a path to the first host, in the first of these. */
static int sockets[4];

void host_steps_prepare(Wire *wire)
{
    w = wire;
    hosts[0] = far_host_start(w, FAR_NUMBER, FAR_IP);
    hosts[1] = far_host_start(w, FAR_DIALER, FAR_IP);
    for (int i = 0; i < ARRAY_SIZE(sockets); i++) {
        sockets[i] = -1;
    }
}

static void replace_socket(int *place, int fd)
{
    if (*place >= 0) {
        close(*place);
    }
    *place = fd;
}

void host_steps_begin(void)
{
    sockets[0] = far_host_connect(&hosts[0]);
    far_host_ask(&hosts[1]);
}

void host_steps_end(void)
{
    for (int i = 0; i < ARRAY_SIZE(sockets); i++) {
        replace_socket(&sockets[i], -1);
    }
    for (int i = 0; i < ARRAY_SIZE(hosts); i++) {
        int fd;

        while ((fd = far_host_accept(&hosts[i])) >= 0) {
            close(fd);
        }
    }
    /* This renews the device's ration of dials. */
    machine_pass_time(w->m, 10 * NANOSECONDS_PER_SECOND);
}

static FarHost *input_host(Input *in)
{
    return &hosts[input_byte(in) % ARRAY_SIZE(hosts)];
}

static int *input_socket(Input *in)
{
    return &sockets[input_byte(in) % ARRAY_SIZE(sockets)];
}

/* Keep the device's latest token, if it has sent one to that host. */
static void overhear(FarHost *far)
{
    /* An advertisement ends with its payload and a 4-byte ICRC. */
    const ssize_t advert_frame = 14 + 20 + 8 + 12 + 8 + sizeof(RoceAdvert) + 4;
    ssize_t size;

    while ((size = recv(w->socket, w->frame, MAX_FRAME, MSG_DONTWAIT)) > 0) {
        const RoceAdvert *advert = (void *)w->frame + size - 4 -
                                   sizeof(RoceAdvert);

        if (size == advert_frame && w->frame[5] == far->number) {
            far->theirs.token = advert->token;
        }
    }
}

void step_advert(Input *in)
{
    FarHost *far = input_host(in);
    FarHost sender = *far;
    RoceAdvert advert = far->advert;
    uint8_t how = input_byte(in);

    if (how & 1) {
        advert.echo = far->theirs.token;
    }
    if (how & 2) {
        sender.number = input_byte(in);
    }
    input_patch(in, &advert, sizeof(advert));
    /* The device must dial no port of this machine but the fuzzer's own. */
    if (advert.carriers[ROCE_CARRIER_TCP].port) {
        advert.carriers[ROCE_CARRIER_TCP].port =
            far->advert.carriers[ROCE_CARRIER_TCP].port;
    }
    far_host_send(&sender, &advert,
                  how & 4 ? input_byte(in) % sizeof(advert) : sizeof(advert));
    overhear(far);
}

/* Dial the device, or take its call. */
void step_call(Input *in)
{
    static const char *const ips[] = { FAR_IP, OTHER_IP, FORBIDDEN_IP };
    FarHost *far = input_host(in);
    const char *ip = ips[input_byte(in) % ARRAY_SIZE(ips)];

    replace_socket(input_socket(in), far->number == FAR_DIALER
                                         ? far_host_dial(far, ip)
                                         : far_host_accept(far));
    machine_settle(w->m);
}

/* A hostile peer can work out a CRC, so a patched record gets a good one. */
static void reseal(RoceRecord *record, size_t size)
{
    record_seal(record, MIN(record->length, size - sizeof(*record)));
}

/* The bytes are patched, and may be cut short. */
static void write_some(Input *in, void *bytes, size_t patched, size_t size)
{
    int fd = *input_socket(in);
    uint8_t cut = input_byte(in);

    input_patch(in, bytes, patched);
    if (patched == sizeof(RoceRecord)) {
        reseal(bytes, size);
    }
    socket_write(fd, bytes, cut < 224 ? size : size * (cut - 224) / 32);
    machine_settle(w->m);
}

void step_greeting(Input *in)
{
    FarHost *far = input_host(in);
    RoceGreeting greeting = far->number == FAR_DIALER
                                ? far_greeting(&far->theirs.token, "dialer")
                                : far_greeting(&far->advert.token, "acceptor");

    write_some(in, &greeting, sizeof(greeting), sizeof(greeting));
}

void step_host_record(Input *in)
{
    RoceRecord record[MAX_RECORD_BYTES / sizeof(RoceRecord)] = {};
    Packet packet = input_packet(in, 3);

    wire_record(w, &packet, record);
    write_some(in, record, sizeof(RoceRecord), roce_record_size(packet.length));
}

void step_signal(Input *in)
{
    RoceRecord record = { .headers = { input_byte(in) } };

    write_some(in, &record, sizeof(record), sizeof(record));
}

void step_hang_up(Input *in)
{
    int *place = input_socket(in);

    if (input_byte(in) % 2) {
        shutdown(*place, SHUT_WR);
    } else {
        replace_socket(place, -1);
    }
    machine_settle(w->m);
}
