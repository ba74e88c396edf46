/*
 * Two devices that can reach each other, on each datapath
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_PAIR_H
#define PVRDMA_TEST_PAIR_H

#include "endpoint.h"

typedef enum Datapath {
    LOOPBACK = 1,
    ETHERNET = 2,
    LOCAL = 4,
    TCP = 8,
    MAPPED = 16,    /* these three need PVRDMA_IBDEV */
    NATIVE = 32,
    HOST_RDMA = 64, /* with -m slow, it takes the pair tests of TCP too */
    DIRECT = 128,   /* the local link with local-direct */
    BUILT_IN = LOOPBACK | ETHERNET | LOCAL | TCP | DIRECT,
    IBVERBS = MAPPED | NATIVE,
    EVERY_DATAPATH = BUILT_IN | IBVERBS,
    LONG = 256,     /* no datapath, but a test for -m slow alone */
    RETRIES = 512,  /* nor this: the test has cause to send a packet again */
} Datapath;

/* For a loop over the built-in datapaths. After the last, it returns 0. */
static inline Datapath next_built_in(Datapath datapath)
{
    return datapath == TCP ? DIRECT : (2 * datapath) & BUILT_IN;
}

typedef struct Pair {
    Datapath datapath;
    Machine *m;
    Device *one;
    Device *two;
    Endpoint *a;
    Endpoint *b;
} Pair;

/* A directory that goes when the tests end */
const char *scratch_dir(void);
const char *scratch_path(const char *name);
void scratch_dir_remove(void);

/* Adds arguments that send QEMU's messages and guests' errors to a new log */
const char *with_log(const char *arguments);
/* How often the text is in that log */
int log_count(const char *text);

/* The address at which the devices of a TCP pair listen */
extern const char *pair_host_ip;

Pair pair_start(Datapath datapath, const char *properties);
Pair pair_start_with_ram(Datapath datapath, const char *properties,
                         size_t ram_size);
/* Two devices on one Ethernet, whose properties differ */
Pair pair_start_unlike(const char *for_one, const char *for_two);
void pair_reset(Pair *p);
/* From now on, no frame passes in either direction. */
void dam_ethernet(Pair *p);
/* On the host link, this waits until that carries the pair's traffic. */
void pair_connect(Pair *p, const EndpointOptions *options, const Path *path);
#define PAIR(p, ...) \
    pair_connect(p, &(EndpointOptions){ __VA_ARGS__ }, &(Path){})
#define PAIR_BY(p, ...) \
    pair_connect(p, &(EndpointOptions) {}, &(Path) { __VA_ARGS__ })

#endif
