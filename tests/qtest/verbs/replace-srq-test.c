/*
 * Replacing an SRQ, by which the guest library resizes it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "crowd.h"
#include "library.h"
#include "migrate.h"
#include "tests.h"

#define MTU 1024

static void set_limit(Endpoint *ep, uint32_t limit)
{
    DO(ep->dev, MODIFY_SRQ, .modify_srq = {
        ep->srq->handle, PVRDMA_SRQ_ATTR_LIMIT, { .limit = limit },
    });
}

static uint32_t limit_of(Device *dev, const Srq *srq)
{
    return DO(dev, QUERY_SRQ, .handle = srq->handle)->srq_attr.limit;
}

static void post_receives(Endpoint *ep, int first, int count)
{
    for (int id = first; id < first + count; id++) {
        RECV(ep, .id = id, .offset = id * 8, .length = 8);
    }
}

static void expect_receives(Endpoint *ep, int first, int count)
{
    for (int id = first; id < first + count; id++) {
        fill(ep->peer->data, 8, id);
        POST(ep->peer, SEND, .length = 8);
        EXPECT(ep->peer, 0, SUCCESS);
        EXPECT(ep, id, SUCCESS);
        assert_filled(ep->data + id * 8, 8, id);
    }
}

static Endpoint *connected_beside(Pair *p, Endpoint *beside)
{
    Endpoint *ep = ENDPOINT(p->two, .beside = beside);
    Endpoint *peer = ENDPOINT(p->one);

    CONNECT(peer, ep);
    return ep;
}

static void test_grow_and_shrink(Pair *p)
{
    Endpoint *early, *late, *bystander;
    Srq *old;

    PAIR(p, .srq = true, .depth = 4);
    early = connected_beside(p, p->b);
    bystander = host_alloc(p->m, sizeof(*bystander));
    *bystander = *p->b;
    bystander->srq = srq_new(p->b, 4);
    bystander = connected_beside(p, bystander);

    /* The old ring is full, and has wrapped. */
    post_receives(p->b, 0, 3);
    expect_receives(p->b, 0, 3);
    post_receives(p->b, 3, 4);
    set_limit(p->b, 2);
    old = resize_srq(p->b, 16);
    g_assert_cmpuint(ring_count(&old->ring), ==, 0);
    g_assert_cmpuint(ring_count(&p->b->srq->ring), ==, 4);
    g_assert_cmpuint(limit_of(p->two, old), ==, 0);

    late = connected_beside(p, p->b);
    post_receives(p->b, 7, 12);
    expect_receives(p->b, 3, 2);
    expect_receives(early, 5, 5);
    expect_receives(late, 10, 5);

    resize_srq(p->b, 4);
    expect_receives(early, 15, 1);
    expect_receives(late, 16, 1);
    expect_no_event(p->two);
    expect_receives(p->b, 17, 1);
    expect_event(p->two, RDMA_EVENT_SRQ_LIMIT_REACHED, p->b->srq->handle);
    expect_receives(p->b, 18, 1);
    g_assert_cmpuint(ring_count(&p->b->srq->ring), ==, 0);
    post_receives(bystander, 30, 1);
    expect_receives(bystander, 30, 1);
}

static void test_deepest(Pair *p)
{
    PAIR(p, .srq = true);
    resize_srq(p->b, DEEPEST);
    for (int id = 0; id < DEEPEST; id++) {
        RECV(p->b, .id = id, .no_doorbell = true);
    }
    resize_srq(p->b, DEEPEST);
    g_assert_cmpuint(ring_count(&p->b->srq->ring), ==, DEEPEST);
    for (int id = 0; id < DEEPEST; id++) {
        Ring *ring = &p->b->srq->ring;
        PvrdmaRecvHeader *wqe = (void *)(ring->entries + id * ring->stride);

        g_assert_cmpuint(wqe->wr_id, ==, id);
    }
}

/* No doorbell of the new SRQ has announced the receives. */
static void test_without_doorbell(void)
{
    Pair p = pair_start(LOOPBACK, ",x-receives-need-doorbell=on");

    PAIR(&p, .srq = true);
    post_receives(p.b, 0, 1);
    RECV(p.b, .id = 1, .offset = 8, .length = 8, .no_doorbell = true);
    resize_srq(p.b, 2);
    expect_receives(p.b, 0, 2);
    machine_stop(p.m);
}

static void assert_refused(Endpoint *ep, const Srq *from, const Srq *to)
{
    vouch_for(ep, from);
    vouch_for(ep, to);
    ASK(ep, PVRDMA_EXT_EINVAL, REPLACE_SRQ, .key = from->handle,
        .count = to->handle);
}

/* A process can guess the handle of an SRQ that the driver has abandoned. */
static void test_abandoned(Wire *w)
{
    Endpoint *ep = WIRE_ENDPOINT(w, .srq = true);
    uint32_t known = ep->srq->handle;
    Srq *unknown = srq_new(ep, 64), *spare = srq_new(ep, 64);

    vouch_for(ep, ep->srq);
    vouch_for(ep, spare);
    migrate_by_file(w->m);
    ASK(ep, PVRDMA_EXT_EINVAL, REPLACE_SRQ, .key = known,
        .count = unknown->handle);
    ASK(ep, PVRDMA_EXT_EINVAL, REPLACE_SRQ, .key = unknown->handle,
        .count = spare->handle);
    ASK(ep, 0, REPLACE_SRQ, .key = known, .count = spare->handle);
}

static void test_refusals(Pair *p)
{
    Srq *srq, *small, *fit, other;
    PvrdmaCommand *cmd;
    Endpoint copy;

    PAIR(p, .srq = true);
    srq = p->b->srq;
    small = srq_new(p->b, 2);
    fit = srq_new(p->b, 4);
    post_receives(p->b, 0, 3);
    assert_refused(p->b, srq, small);
    set_limit(p->b, 5);
    assert_refused(p->b, srq, fit);
    set_limit(p->b, 4);
    assert_refused(p->b, srq, srq);
    assert_refused(p->b, fit, fit);
    ASK(p->b, PVRDMA_EXT_EINVAL, REPLACE_SRQ, .key = srq->handle, .count = -1);
    ASK(p->b, PVRDMA_EXT_EINVAL, REPLACE_SRQ, .key = -1, .count = fit->handle);

    cmd = srq_command(p->b, 4, &other);
    cmd->create_srq.attr.max_sge = 1;
    other.handle = command_ok(p->two, cmd)->handle;
    assert_refused(p->b, srq, &other);

    copy = *p->b;
    copy.srq = srq_new(p->b, 4);
    RECV(&copy);
    assert_refused(p->b, srq, copy.srq);
    copy.srq = srq_new(p->b, 4);
    ENDPOINT(p->two, .beside = &copy);
    assert_refused(p->b, srq, copy.srq);
    /* The kernel still counts that QP as the old SRQ's. */
    assert_refused(p->b, srq, resize_srq(&copy, 4));

    copy.pd = pd_new(p->two, copy.context);
    copy.srq = srq_new(&copy, 4);
    assert_refused(p->b, srq, copy.srq);
    assert_refused(&copy, srq, copy.srq);

    srq->ring.indices[TAIL] += 20;
    assert_refused(p->b, srq, fit);
    srq->ring.indices[TAIL] -= 20;

    cmd = srq_command(p->b, 4, &other);
    cmd->create_srq.directory = directory_of(p->m, (uint64_t[]) {
        gpa(p->m, ram_alloc(p->m, PAGE)), NOT_RAM,
    }, 2);
    other.handle = command_ok(p->two, cmd)->handle;
    assert_refused(p->b, srq, &other);

    g_assert_cmpuint(limit_of(p->two, srq), ==, 4);
    g_assert_cmpuint(limit_of(p->two, fit), ==, 0);
    g_assert_cmpuint(ring_count(&small->ring), ==, 0);
    g_assert_cmpuint(ring_count(&srq->ring), ==, 3);
    expect_receives(p->b, 0, 1);
    ASK(p->b, 0, REPLACE_SRQ, .key = srq->handle, .count = fit->handle);
    expect_receives(p->b, 1, 2);
}

/* Of three receives, the first is half filled. */
static Endpoint *begin_message(Wire *w)
{
    Endpoint *ep = WIRE_ENDPOINT(w, .srq = true);
    uint8_t payload[MTU];

    for (int id = 0; id < 3; id++) {
        RECV(ep, .id = id, .offset = id * 2 * MTU, .length = 2 * MTU);
    }
    fill(payload, MTU, 1);
    INJECT(w, SEND_FIRST, 0, .data = payload, .length = MTU,
           .ack_request = true);
    wire_expect_ack(w, 0, AETH_ACK);
    return ep;
}

static void check_message_under_way(Wire *w, bool migrates)
{
    Endpoint *ep = begin_message(w);
    uint8_t payload[MTU];

    /* The half-filled receive needs a slot too. */
    assert_refused(ep, ep->srq, srq_new(ep, 2));
    set_limit(ep, 1);
    resize_srq(ep, 4);
    g_assert_cmpuint(ring_count(&ep->srq->ring), ==, 3);
    if (migrates) {
        migrate_by_file(w->m);
    }
    fill(payload, MTU, 2);
    INJECT(w, SEND_LAST, 1, .data = payload, .length = MTU);
    g_assert_cmpuint(EXPECT(ep, 0, SUCCESS).byte_len, ==, 2 * MTU);
    assert_filled(ep->data, MTU, 1);
    assert_filled(ep->data + MTU, MTU, 2);
    for (int id = 1; id < 3; id++) {
        INJECT(w, SEND_ONLY, 1 + id);
        EXPECT(ep, id, SUCCESS);
    }
    g_assert_cmpuint(ring_count(&ep->srq->ring), ==, 0);
    expect_event(w->dev, RDMA_EVENT_SRQ_LIMIT_REACHED, ep->srq->handle);
}

static void test_message_under_way(Wire *w)
{
    check_message_under_way(w, false);
}

static void test_migration(Wire *w)
{
    check_message_under_way(w, true);
}

/* The kernel destroys the newest objects first, and knows of no moved QP. */
static void check_dead_process(Wire *w, bool migrates)
{
    Endpoint *ep = begin_message(w);
    Srq *first = resize_srq(ep, 8), *second = resize_srq(ep, 4);
    uint8_t *pages = ep->srq->ring.entries - PAGE;

    set_limit(ep, 4);
    if (migrates) {
        migrate_by_file(w->m);
    }
    fill(pages, 2 * PAGE, 7);
    DO(w->dev, DESTROY_SRQ, .handle = ep->srq->handle);
    DO(w->dev, DESTROY_SRQ, .handle = second->handle);
    g_assert_cmpuint(device_usage(w->dev, "srq"), ==, 1);
    if (migrates) {
        migrate_by_file(w->m);
    }
    INJECT(w, SEND_LAST, 1, .length = MTU);
    INJECT(w, SEND_ONLY, 2);
    expect_no_cqe(ep);
    g_assert_cmpuint(endpoint_state(ep), ==, RDMA_QPS_RESET);

    DO(w->dev, DESTROY_QP, .handle = ep->handle);
    DO(w->dev, DESTROY_SRQ, .handle = first->handle);
    DO(w->dev, DESTROY_CQ, .handle = ep->cq->handle);
    DO(w->dev, DESTROY_MR, .handle = ep->mr.handle);
    g_assert_cmpuint(device_usage(w->dev, "srq"), ==, 0);
    DO(w->dev, DESTROY_PD, .handle = ep->pd);
    assert_no_objects(w->dev);
    assert_filled(pages, 2 * PAGE, 7);
    expect_no_event(w->dev);
    g_assert_cmpuint(counter(w->dev, "guest-errors"), ==, 0);
}

static void test_dead_process(Wire *w)
{
    check_dead_process(w, false);
}

static void test_dead_process_migrates(Wire *w)
{
    check_dead_process(w, true);
}

/* As without a replacement, the SRQ that the kernel knows takes its QPs. */
static void test_first_srq_goes_first(Wire *w)
{
    Endpoint *ep = begin_message(w);

    DO(w->dev, DESTROY_SRQ, .handle = resize_srq(ep, 4)->handle);
    g_assert_cmpuint(device_usage(w->dev, "qp"), ==, 0);
    g_assert_cmpuint(ring_count(&ep->srq->ring), ==, 2);

    /* A QP that was made on the replacement goes with it. */
    ENDPOINT(w->dev, .beside = ep);
    DO(w->dev, DESTROY_SRQ, .handle = ep->srq->handle);
    g_assert_cmpuint(device_usage(w->dev, "qp"), ==, 0);
}

TESTS(replace_srq_tests)
{
    pair_test(BUILT_IN, "replace-srq/grow-and-shrink", test_grow_and_shrink);
    pair_test(ETHERNET, "replace-srq/deepest", test_deepest);
    plain_test(LOOPBACK, "replace-srq/no-doorbell", test_without_doorbell);
    pair_test(ETHERNET, "replace-srq/refusals", test_refusals);
    wire_test("replace-srq/under-way", test_message_under_way);
    wire_test("replace-srq/migration", test_migration);
    wire_test("replace-srq/dead-process", test_dead_process);
    wire_test("replace-srq/dead-process-migrates", test_dead_process_migrates);
    wire_test("replace-srq/first-goes-first", test_first_srq_goes_first);
    wire_test("replace-srq/abandoned", test_abandoned);
}
