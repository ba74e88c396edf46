/*
 * Seeded, checked traffic of every kind over a pair
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_WORKLOAD_H
#define PVRDMA_TEST_WORKLOAD_H

#include "pair.h"

#define WORKLOAD_REQUESTS 12

typedef struct Workload {
    Pair *p;
    GRand *rand;
    GChecksum *record;  /* of every completion, and of memory at the endpoint */
    uint64_t sum;       /* of all that atomics have added */
    Wr posted[WORKLOAD_REQUESTS];
} Workload;

/* Connects the pair. */
Workload workload_start(Pair *p, uint32_t seed);
void workload_post(Workload *w);
void workload_check(Workload *w);
/* The caller frees the digest. */
char *workload_finish(Workload *w);

#endif
