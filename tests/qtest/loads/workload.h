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
    bool has_migrated;
    Wr posted[WORKLOAD_REQUESTS];
} Workload;

/* Connects the pair. */
Workload workload_start(Pair *p, uint32_t seed);
void workload_post(Workload *w);
/* Device 1 loses all from a random packet on, so the round cannot end. */
void workload_post_and_cut(Workload *w, GRand *points);
/* Checks that the round has not ended, and lets it go on. */
void workload_mend(Workload *w);
/* Moves to a new QEMU in the middle of a round that has been cut. */
void workload_migrate(Workload *w);
void workload_check(Workload *w);
/* Posts and checks that many rounds. */
void workload_run(Workload *w, int rounds);
/* The caller frees the digest. */
char *workload_finish(Workload *w);
/* Finishes, and stops the machine. */
void workload_stop(Workload *w);

/* Takes the completions that have come so far. */
int count_successes(Endpoint *ep);

#endif
