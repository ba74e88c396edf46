/*
 * Several senders and one receiver, behind a switch that the test plays
 *
 * It runs on the virtual clock, so the machine's speed does not matter. The
 * host's scheduler still decides in which step the switch finds a frame.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_INCAST_H
#define PVRDMA_TEST_INCAST_H

#define INCAST_MOST_SENDERS 7

typedef struct IncastOutcome {
    double megabytes_per_second;
    double slowest_of_mean;
    double lost_of_all;
} IncastOutcome;

/* With `marks`, the switch sets ECN's mark while its queue is long. */
IncastOutcome incast_run(int senders, bool marks);

#endif
