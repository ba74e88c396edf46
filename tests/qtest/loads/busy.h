/*
 * A device with one of everything, and work in flight both ways
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_BUSY_H
#define PVRDMA_TEST_BUSY_H

#include "wire.h"

#define BUSY_MTU 1024

typedef struct Busy {
    Endpoint *user;      /* the wire's endpoint */
    Endpoint *kernel;
    Endpoint *datagram;
    Mr fast;
} Busy;

/*
 * The user's QP has sent a SEND of two packets (PSNs 0 and 1), a READ of two
 * (2 and 3) and an atomic (4). It has taken an atomic (0), and the first packet
 * of a SEND (1). Requests are numbered from 1, and receives from 11.
 */
Busy busy_start(Wire *w);

#endif
