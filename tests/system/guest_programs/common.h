/*
 * What the programs that run in guests share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef SYSTEM_COMMON_H
#define SYSTEM_COMMON_H

#include <err.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <infiniband/verbs.h>

#define MUST(condition)                                          \
    do {                                                         \
        if (!(condition)) {                                      \
            err(1, "%s:%d: %s", __func__, __LINE__, #condition); \
        }                                                        \
    } while (0)

#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | \
                       IBV_ACCESS_REMOTE_ATOMIC)

/* Where the peer can reach some memory */
typedef struct Place {
    uint64_t addr;
    uint32_t key;
} Place;

/*
 * One end of a program that is run as NAME serve|call ADDRESS PORT [MORE...].
 * The ends meet over TCP at the server's address, and connect their QPs without
 * rdma_cm, so that they can choose the timers.
 */
typedef struct End {
    bool serves;
    const char *address;
    const char *port;
    char **more;
    int listener;
    struct ibv_context *context;
    struct ibv_pd *pd;
} End;

/* These have the meaning that ibv_modify_qp() gives them. */
typedef struct Retries {
    uint8_t timeout;
    uint8_t count;
} Retries;

End open_end(int argc, char **argv, int more_arguments);

typedef struct Case {
    const char *name;
    void (*check)(const End *end, int peer);
} Case;

/* Check the case that the last argument names. The list ends with {}. */
void run_case(int argc, char **argv, const Case *cases);

/* Bind this thread to one vCPU. The numbers go round if there are too few. */
void stay_on_cpu(int number);

/* Each call returns one more TCP connection to the peer. */
int meet(const End *end);

/* Both ends call these together, and neither returns before the other calls. */
void trade(int peer, const void *ours, void *theirs, size_t size);
void barrier(int peer);
Place trade_places(int peer, const struct ibv_mr *mr);
void connect_qp(int peer, struct ibv_qp *qp, uint32_t psn, Retries retries);

/* The memory is zeroed, and allows every access. */
struct ibv_mr *new_region(const End *end, size_t size);
struct ibv_mr *register_region(const End *end, void *start, size_t size);

/* This has one CQ for both queues, with a channel, and one SGE a request. */
struct ibv_qp *new_plain_qp(const End *end, int depth, int inline_bytes);
void post_receive_at(struct ibv_qp *qp, const struct ibv_mr *mr, size_t offset,
                     uint32_t length, uint64_t id);

/* An error completion ends the program. */
bool poll_one(struct ibv_cq *cq, struct ibv_wc *wc);
struct ibv_wc sleep_for_one(struct ibv_cq *cq);

/* Sleep until one of the channel's armed CQs has had a completion. */
void await_event(struct ibv_comp_channel *channel);

#endif
