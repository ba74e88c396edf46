/*
 * A path with delay, on a host that need not have netem
 *
 * bench/parts.py runs this in a network namespace whose own traffic is
 * routed into a TUN device. A process holds each packet, and then gives it
 * back.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/prctl.h>
#include "pair.h"
#include "bench.h"

#define DELAYED_IP  "10.88.0.1"
#define DELAY_US    1000
#define MAX_HELD    512

typedef struct Held {
    int64_t due_us;
    ssize_t size;
    uint8_t bytes[64 * KiB];
} Held;

static G_NORETURN void run_delay_line(int tun)
{
    Held *line = g_new(Held, MAX_HELD);
    unsigned taken = 0, given = 0;

    for (;;) {
        Held *oldest = &line[given % MAX_HELD];
        int64_t wait_us = given == taken
                              ? G_USEC_PER_SEC / 2
                              : oldest->due_us - g_get_monotonic_time();
        struct pollfd input = { tun, taken - given < MAX_HELD ? POLLIN : 0 };

        if (wait_us <= 0) {
            g_assert_no_errno(write(tun, oldest->bytes, oldest->size));
            given++;
        } else if (ppoll(&input, 1, &(struct timespec) { 0, wait_us * 1000 },
                         NULL) > 0) {
            Held *newest = &line[taken++ % MAX_HELD];

            newest->size = read(tun, newest->bytes, sizeof(newest->bytes));
            newest->due_us = g_get_monotonic_time() + DELAY_US;
        }
    }
}

void bench_delay(void)
{
    int tun = tun_open("delay", IFF_TUN);

    if (!fork()) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_delay_line(tun);
    }
    measure_tcp("delayed", DELAYED_IP);
    pair_host_ip = DELAYED_IP;
    bench_tcp("delay.bandwidth");
}
