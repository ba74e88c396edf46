/*
 * Several senders and one receiver, behind a switch that the test plays
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "incast.h"
#include "wire.h"

/* Device 1 receives. Its link takes three frames of 4 KiB in each step. */
#define RECEIVER        1
#define STEP_NS         (100 * SCALE_US)
#define FRAMES_PER_STEP 3
#define QUEUE_FRAMES    32
#define MARK_FROM       8

#define RUN_MS          600
#define MESSAGE         (64 * KiB)
#define MESSAGES        2048

typedef struct Switch {
    Machine *m;
    int devices;
    int ports[1 + RECEIVER + INCAST_MOST_SENDERS];
    bool marks;
    GQueue queue;       /* of GBytes, for the receiver */
    unsigned steps, frames, lost;
} Switch;

static void switch_take(Switch *s, uint8_t *frame, size_t size)
{
    int to = frame[5];

    if (to != RECEIVER) {
        g_assert_cmpint(send(s->ports[to], frame, size, 0), ==, size);
        return;
    }
    s->frames++;
    if (s->queue.length == QUEUE_FRAMES) {
        s->lost++;
        return;
    }
    /* Byte 15 ends in IPv4's two bits for ECN. */
    if (s->marks && s->queue.length >= MARK_FROM && frame[15] & 3) {
        frame[15] |= 3;
    }
    g_queue_push_tail(&s->queue, g_bytes_new(frame, size));
}

/* Take a frame from each port in turn. Returns whether there was any. */
static bool switch_take_round(Switch *s)
{
    bool any = false;

    for (int i = 0; i < s->devices; i++) {
        int port = s->ports[1 + (s->steps + i) % s->devices];
        uint8_t frame[MAX_FRAME];
        ssize_t size = recv(port, frame, sizeof(frame), MSG_DONTWAIT);

        if (size > 0) {
            switch_take(s, frame, size);
            any = true;
        }
    }
    return any;
}

static void switch_step(Switch *s)
{
    for (int i = 0; i < FRAMES_PER_STEP && s->queue.length; i++) {
        g_autoptr(GBytes) frame = g_queue_pop_head(&s->queue);

        g_assert_no_errno(send(s->ports[RECEIVER],
                               g_bytes_get_data(frame, NULL),
                               g_bytes_get_size(frame), 0));
    }
    machine_pass_time(s->m, STEP_NS);
    while (switch_take_round(s)) {
        continue;
    }
    s->steps++;
}

static void switch_start(Switch *s)
{
    g_autoptr(GString) arguments = g_string_new("");
    int theirs[ARRAY_SIZE(s->ports)];

    for (int number = 1; number <= s->devices; number++) {
        g_autofree char *netdev = NULL, *device = NULL;
        int pair[2];

        g_assert_no_errno(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
        s->ports[number] = pair[0];
        theirs[number] = pair[1];
        netdev = g_strdup_printf("dgram,local.type=fd,local.str=%d", pair[1]);
        device = device_arguments(number, netdev, "");
        g_string_append(arguments, device);
    }
    s->m = machine_start(64 * MiB, "%s", arguments->str);
    for (int number = 1; number <= s->devices; number++) {
        close(theirs[number]);
    }
}

static void switch_stop(Switch *s)
{
    machine_stop(s->m);
    g_queue_clear_full(&s->queue, (GDestroyNotify)g_bytes_unref);
    for (int number = 1; number <= s->devices; number++) {
        close(s->ports[number]);
    }
}

static Endpoint *start_sender(Device *receiver, int number)
{
    Endpoint *ep = ENDPOINT(device_probe(receiver->m, number), .size = MESSAGE,
                            .depth = MESSAGES, .cq_depth = MESSAGES,
                            .max_sge = 1);

    CONNECT(ep, ENDPOINT(receiver, .size = MESSAGE), .mtu = 4096);
    fill(ep->data, MESSAGE, number);
    for (int i = 0; i < MESSAGES; i++) {
        POST(ep, RDMA_WRITE, .length = MESSAGE,
             .no_doorbell = i < MESSAGES - 1);
    }
    return ep;
}

IncastOutcome incast_run(int senders, bool marks)
{
    Switch s = { .devices = 1 + senders, .marks = marks };
    Endpoint *eps[INCAST_MOST_SENDERS];
    double total = 0, least = MESSAGES;
    Device *receiver;

    switch_start(&s);
    receiver = device_probe(s.m, RECEIVER);
    for (int i = 0; i < senders; i++) {
        eps[i] = start_sender(receiver, RECEIVER + 1 + i);
    }
    while (s.steps < RUN_MS * (SCALE_MS / STEP_NS)) {
        switch_step(&s);
    }
    for (int i = 0; i < senders; i++) {
        uint32_t done = ring_count(&eps[i]->cq->ring);

        g_assert_cmpint(endpoint_state(eps[i]), ==, RDMA_QPS_RTS);
        assert_filled(eps[i]->peer->data, done ? MESSAGE : 0, RECEIVER + 1 + i);
        total += done;
        least = MIN(least, done);
    }
    switch_stop(&s);
    return (IncastOutcome) {
        total * MESSAGE / 1000 / RUN_MS, least * senders / total,
        (double)s.lost / s.frames,
    };
}
