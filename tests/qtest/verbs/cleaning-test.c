/*
 * A CQ whose ring the guest is cleaning of a QP's completions
 *
 * The test does what the provider and the kernel do, and stops in the middle.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "library.h"
#include "migrate.h"
#include "tests.h"

#define DEPTH 8

/* The CQ's ring is full. Its newest entry is of the QP that is returned. */
static Endpoint *fill_ring(Pair *p, uint32_t resized_to)
{
    Endpoint *doomed;

    PAIR(p, .cq_depth = DEPTH);
    doomed = ENDPOINT(p->one, .beside = p->a, .same_cq = true);
    CONNECT(doomed, ENDPOINT(p->two));
    if (resized_to) {
        ASK(p->a, 0, RESIZE_CQ, .qpn = p->a->qpn, .count = resized_to);
    }
    for (int id = 0; id < DEPTH - 1; id++) {
        POST(p->a, RDMA_WRITE, .id = id);
    }
    AWAIT(p->m, ring_count(&p->a->cq->ring) == DEPTH - 1);
    POST(doomed, RDMA_WRITE, .id = 99);
    AWAIT(p->m, ring_count(&p->a->cq->ring) == DEPTH);
    return doomed;
}

static void end_qp(Endpoint *ep, bool by_reset)
{
    if (by_reset) {
        command_ok(ep->dev, MOVE(ep, RDMA_QPS_RESET));
    } else {
        DO(ep->dev, DESTROY_QP, .handle = ep->handle);
    }
}

/* The head is up, but the oldest entry is still in the slot before it. */
static void begin_cleaning(Pair *p)
{
    qatomic_inc(&p->a->cq->ring.indices[HEAD]);
}

static void finish_cleaning(Pair *p)
{
    PvrdmaCqe *entries = (PvrdmaCqe *)p->a->cq->ring.entries;

    memmove(entries + 1, entries, (DEPTH - 1) * sizeof(*entries));
}

static void complete_one_more(Pair *p, uint64_t id)
{
    POST(p->a, RDMA_WRITE, .id = id);
    AWAIT(p->m, !ring_count(&p->a->sq));
}

static void expect_each_once(Pair *p, int count)
{
    poll_many(p->a, count);
    doorbell_cq(p->a, PVRDMA_UAR_CQ_POLL);
    expect_no_cqe(p->a);
    expect_no_event(p->one);
}

static void complete_while_cleaning(Pair *p, uint32_t resized_to)
{
    for (int by_reset = 0; by_reset < 2; by_reset++) {
        end_qp(fill_ring(p, resized_to), by_reset);
        begin_cleaning(p);
        complete_one_more(p, DEPTH - 1);
        finish_cleaning(p);
        expect_each_once(p, DEPTH);
    }
}

static void test_plain_cq(Pair *p)
{
    complete_while_cleaning(p, 0);
}

static void test_resized_cq(Pair *p)
{
    complete_while_cleaning(p, 4 * DEPTH);
}

/* The CQ has room for what was cleaned away, and for no more. */
static void test_overrun(Pair *p)
{
    end_qp(fill_ring(p, 0), false);
    begin_cleaning(p);
    finish_cleaning(p);
    complete_one_more(p, DEPTH - 1);
    expect_no_event(p->one);
    complete_one_more(p, DEPTH);
    expect_event(p->one, RDMA_EVENT_CQ_ERR, p->a->cq->handle);
}

/* The kernel arms a CQ and looks at its ring, with no empty poll between. */
static void test_arming_brings_the_rest(Pair *p)
{
    end_qp(fill_ring(p, 0), false);
    begin_cleaning(p);
    finish_cleaning(p);
    complete_one_more(p, DEPTH - 1);
    for (int id = 0; id < DEPTH - 1; id++) {
        EXPECT(p->a, id, SUCCESS);
    }
    doorbell_cq(p->a, PVRDMA_UAR_CQ_ARM);
    g_assert_cmpuint(ring_count(&p->a->cq->ring), ==, 1);
}

static void test_resizing_takes_nothing_from_it(Pair *p)
{
    Endpoint *doomed = fill_ring(p, 0);

    /* These two use up their context's share. */
    for (int i = 0; i < 2; i++) {
        Endpoint *ep = ENDPOINT(p->one, .beside = p->a, .cq_depth = 1);

        ASK(ep, 0, RESIZE_CQ, .qpn = ep->qpn, .count = i ? 258 : 262144);
        ASK(ep, i ? ENOMEM : 0, RESIZE_CQ, .qpn = ep->qpn,
            .count = i ? 259 : 262144);
    }
    end_qp(doomed, false);
    begin_cleaning(p);
    complete_one_more(p, DEPTH - 1);
    finish_cleaning(p);
    expect_each_once(p, DEPTH);
}

static void test_migration(Pair *p)
{
    end_qp(fill_ring(p, 0), false);
    begin_cleaning(p);
    migrate_by_file(p->m);
    complete_one_more(p, DEPTH - 1);
    migrate_by_file(p->m);
    finish_cleaning(p);
    expect_each_once(p, DEPTH);
}

TESTS(cleaning_tests)
{
    pair_test(LOOPBACK | LOCAL | MAPPED, "cleaning/plain-cq", test_plain_cq);
    pair_test(LOOPBACK | LOCAL, "cleaning/resized-cq", test_resized_cq);
    pair_test(LOOPBACK, "cleaning/overrun", test_overrun);
    pair_test(LOOPBACK, "cleaning/arming", test_arming_brings_the_rest);
    pair_test(LOOPBACK, "cleaning/beside-resized-cqs",
              test_resizing_takes_nothing_from_it);
    pair_test(LOOPBACK | RETRIES, "cleaning/migration", test_migration);
}
