/*
 * Migration at every point of a transfer
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "migrate.h"
#include "tests.h"
#include "workload.h"

#define MTU     1024
#define PACKETS 4

static uint8_t payload[PACKETS * MTU];

static int nth(int first_opcode, int i)
{
    return first_opcode + !!i + (i == PACKETS - 1);
}

/* Each packet comes once before a migration, and once again after it. */
static void receive_message(Wire *w, int first_opcode, bool srq)
{
    Endpoint *ep = WIRE_ENDPOINT(w, .srq = srq);

    fill(payload, sizeof(payload), 1);
    RECV(ep, .id = 1, .length = sizeof(payload));
    RECV(ep, .id = 2, .length = sizeof(payload));
    for (int i = 0; i < 2 * PACKETS; i++) {
        INJECT(w, nth(first_opcode, i / 2), i / 2, .length = MTU,
               .data = i % 2 ? NULL : payload + i / 2 * MTU,
               .addr = ep->mr.iova, .rkey = ep->mr.key,
               .total = sizeof(payload));
        if (i % 2 == 0) {
            migrate_by_file(w->m);
        }
    }
    wire_expect_ack(w, PACKETS - 1, AETH_ACK);
    wire_expect_ack(w, PACKETS - 1, AETH_ACK);
    if (first_opcode == SEND_FIRST) {
        g_assert_cmpuint(EXPECT(ep, 1, SUCCESS).byte_len, ==, sizeof(payload));
    }
    expect_no_cqe(ep);
    assert_filled(ep->data, sizeof(payload), 1);
}

static void test_receiving(Wire *w)
{
    receive_message(w, SEND_FIRST, false);
    receive_message(w, SEND_FIRST, true);
    receive_message(w, WRITE_FIRST, false);
}

static void test_sending(Wire *w)
{
    for (int first = SEND_FIRST; first <= WRITE_FIRST; first += WRITE_FIRST) {
        Endpoint *ep = WIRE_CONNECT(w);

        fill(ep->data, sizeof(payload), 1);
        post_send(ep, &(Wr) {
            .opcode = first ? PVRDMA_WR_RDMA_WRITE : PVRDMA_WR_SEND,
            .length = sizeof(payload),
        });
        for (int acked = 0; acked < PACKETS; acked++) {
            wire_drain(w);
            migrate_by_file(w->m);
            for (int i = acked; i < PACKETS; i++) {
                g_assert_cmpmem(wire_expect(w, nth(first, i), i).data, MTU,
                                ep->data + i * MTU, MTU);
            }
            expect_no_cqe(ep);
            INJECT(w, ACK, acked, .syndrome = AETH_ACK);
        }
        EXPECT(ep, 0, SUCCESS);
    }
}

static void test_rd_atomics(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    fill(payload, sizeof(payload), 1);
    POST(ep, RDMA_READ, .id = 1, .length = sizeof(payload));
    POST(ep, ATOMIC_FETCH_AND_ADD, .id = 2, .offset = sizeof(payload),
         .length = 8, .compare_add = 5);
    for (int i = 0; i <= PACKETS; i++) {
        wire_drain(w);
        migrate_by_file(w->m);
        if (i < PACKETS) {
            g_assert_cmpuint(wire_expect(w, READ_REQUEST, i).total, ==,
                             (PACKETS - i) * MTU);
            INJECT(w, i < PACKETS - 1 ? RESPONSE_FIRST : RESPONSE_ONLY, i,
                   .data = payload + i * MTU, .length = MTU);
        }
        g_assert_cmpuint(wire_expect(w, FETCH_ADD, PACKETS).swap_add, ==, 5);
    }
    INJECT(w, ATOMIC_ACK, PACKETS, .original = 9);
    EXPECT(ep, 1, SUCCESS);
    EXPECT(ep, 2, SUCCESS);
    expect_no_cqe(ep);
    assert_filled(ep->data, sizeof(payload), 1);
    g_assert_cmpuint(ldq_le_p(ep->data + sizeof(payload)), ==, 9);
}

static void test_saved_replies(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w);

    stq_le_p(ep->data, 40);
    for (int i = 0; i < PACKETS; i++) {
        INJECT(w, FETCH_ADD, 0, .addr = ep->mr.iova, .rkey = ep->mr.key,
               .swap_add = 2);
        g_assert_cmpuint(wire_expect(w, ATOMIC_ACK, 0).original, ==, 40);
        INJECT(w, READ_REQUEST, 1 + i, .addr = ep->mr.iova + i * MTU,
               .rkey = ep->mr.key, .total = (PACKETS - i) * MTU);
        g_assert_cmpint(wire_drain(w), ==, PACKETS - i);
        migrate_by_file(w->m);
    }
    g_assert_cmpuint(ldq_le_p(ep->data), ==, 42);
}

static void test_rnr_wait(Wire *w)
{
    Endpoint *ep = WIRE_CONNECT(w, .rnr_retry = 1);

    POST(ep, SEND);
    wire_expect(w, SEND_ONLY, 0);
    INJECT(w, ACK, 0, .syndrome = AETH_RNR | RNR_TIMER_CODE);
    machine_pass_time(w->m, RNR_DELAY_NS / 2);
    migrate_by_file(w->m);
    wire_expect_silence_for(w, RNR_DELAY_NS / 2);
    wire_expect(w, SEND_ONLY, 0);
    INJECT(w, ACK, 0, .syndrome = AETH_RNR | RNR_TIMER_CODE);
    EXPECT(ep, 0, RNR_RETRY_EXC_ERR);
}

static void test_full_ring_and_armed_cq(Pair *p)
{
    PAIR(p);
    for (int i = 0; i < 16; i++) {
        POST(p->a, SEND, .id = i, .length = 3000);
    }
    doorbell_cq(p->b, PVRDMA_UAR_CQ_ARM);
    migrate_by_file(p->m);
    for (int i = 0; i < 16; i++) {
        RECV(p->b, .id = i, .length = 3000);
        EXPECT(p->b, i, SUCCESS);
        EXPECT(p->a, i, SUCCESS);
        g_assert_cmpint(take_interrupt(p->two, PVRDMA_VECTOR_CQ), ==, !i);
    }
    expect_no_cqe(p->a);
}

static void test_error_and_masked_events(Pair *p)
{
    int count = p->one->async_events.depth + 1;

    PAIR(p, .srq = true);
    for (int i = 0; i < count; i++) {
        provoke_event(p->a);
    }
    take_interrupt(p->one, PVRDMA_VECTOR_ASYNC);
    reg_write(p->one, PVRDMA_REG_IMR, UINT32_MAX);
    doorbell_cq(p->a, PVRDMA_UAR_CQ_ARM);
    POST(p->a, SEND, .id = 1);
    migrate_by_file(p->m);

    g_assert_false(take_interrupt(p->one, PVRDMA_VECTOR_CQ));
    reg_write(p->one, PVRDMA_REG_IMR, 0);
    g_assert_true(take_interrupt(p->one, PVRDMA_VECTOR_CQ));
    while (count--) {
        expect_event(p->one, RDMA_EVENT_QP_LAST_WQE_REACHED, p->a->handle);
    }
    POST(p->a, SEND, .id = 2);
    EXPECT(p->a, 1, WR_FLUSH_ERR);
    EXPECT(p->a, 2, WR_FLUSH_ERR);
    expect_no_event(p->one);
}

/* One registration has been applied, and one waits behind a fence. */
static void test_kernel_objects(Pair *p)
{
    Endpoint *gsi[2] = {
        ENDPOINT(p->one, .type = RDMA_QP_GSI, .kernel = true),
        ENDPOINT(p->two, .type = RDMA_QP_GSI, .kernel = true),
    };
    Mr mr[2];

    CONNECT(gsi[0], gsi[1]);
    PAIR(p, .kernel = true);
    POST(p->a, SEND);
    for (int i = 0; i < 2; i++) {
        mr[i] = fast_mr_new(p->a, 4);
        mr[i].data = p->a->data + i * PAGE;
        post_fast_reg(p->a, &mr[i], PAGE, RDMA_ACCESS_ALL)->send_flags |=
            i ? PVRDMA_SEND_FENCE : 0;
        POST(p->a, RDMA_READ, .unsignaled = true);
    }
    migrate_by_file(p->m);
    RECV(p->b);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    for (int i = 0; i < 2; i++) {
        EXPECT(p->a, mr[i].key, SUCCESS);
        fill(p->b->data, PAGE, i);
        POST(p->b, RDMA_WRITE, .length = PAGE, .remote = &mr[i]);
        EXPECT(p->b, 0, SUCCESS);
        assert_filled(mr[i].data, PAGE, i);
    }
    assert_traffic(gsi[0], gsi[1]);
    g_assert_cmphex(ENDPOINT(p->one)->qpn, >, p->a->qpn);
}

static char *run_workload(Datapath datapath, uint32_t seed, int rounds,
                          bool migrating)
{
    Pair p = pair_start(datapath, ",fault-drop=0.05");
    Workload w = workload_start(&p, seed);
    g_autoptr(GRand) points = g_rand_new_with_seed(seed);
    char *digest;

    while (rounds--) {
        if (migrating) {
            workload_post_and_cut(&w, points);
            machine_pass_time(p.m, g_rand_int_range(points, 1, 2 * TIMEOUT_NS));
            workload_migrate(&w);
        } else {
            workload_post(&w);
        }
        workload_check(&w);
    }
    digest = workload_finish(&w);
    machine_stop(p.m);
    return digest;
}

static void assert_migration_is_unseen(Datapath datapath, uint32_t seed,
                                       int rounds)
{
    g_autofree char *still = run_workload(datapath, seed, rounds, false);
    g_autofree char *moved = run_workload(datapath, seed, rounds, true);

    g_assert_cmpstr(moved, ==, still);
}

static void test_random_points(void)
{
    for (Datapath datapath = LOOPBACK; datapath;
         datapath = next_built_in(datapath)) {
        assert_migration_is_unseen(datapath, datapath, 8);
    }
}

static void test_a_thousand(void)
{
    assert_migration_is_unseen(ETHERNET, 1, 1000);
}

static void set_bandwidth(Machine *m, uint64_t bytes)
{
    qtest_qmp_assert_success(m->qts, "{'execute': 'migrate-set-parameters', "
                             "'arguments': {'max-bandwidth': %" PRIu64 ", "
                             "'downtime-limit': 1}}", bytes);
}

static int64_t pages_sent(Machine *m)
{
    g_autoptr(QDict) info = await_migration(m, "active");

    return qdict_get_int(qdict_get_qdict(info, "ram"), "normal");
}

/* Until the pages that the device uses have gone, and ballast follows. */
static void save_slowly(Machine *m)
{
    size_t pages = m->used / PAGE;

    memset(ram_alloc(m, 16 * MiB), 1, 16 * MiB);
    set_bandwidth(m, 4 * MiB);
    save_begin(m);
    AWAIT(m, pages_sent(m) > pages);
}

static void test_dirty_pages(void)
{
    Pair p = pair_start(ETHERNET, "");
    Workload w = workload_start(&p, 1);
    g_autofree void *before = NULL;

    doorbell_cq(p.a, PVRDMA_UAR_CQ_ARM);
    g_free(qtest_hmp(p.m->qts, "set_link net1 off"));
    workload_post(&w);
    save_slowly(p.m);
    g_free(qtest_hmp(p.m->qts, "set_link net1 on"));
    AWAIT(p.m, ring_count(&p.a->cq->ring) == WORKLOAD_REQUESTS);
    set_bandwidth(p.m, TiB);
    qobject_unref(await_migration(p.m, "completed"));

    before = g_memdup2(p.m->ram, p.m->ram_size);
    load_in_new_qemu(p.m, "");
    g_assert_cmpint(memcmp(before, p.m->ram, p.m->ram_size), ==, 0);
    workload_check(&w);
    workload_stop(&w);
}

static void test_source_goes_on(void)
{
    Pair p = pair_start(LOCAL, ",fault-drop=0.05,fault-delay=0.2");
    Workload w = workload_start(&p, 1);
    g_autoptr(GRand) points = g_rand_new_with_seed(1);
    g_autofree void *stopped = NULL;

    workload_post_and_cut(&w, points);
    machine_pause(p.m);
    workload_mend(&w);
    stopped = g_memdup2(p.m->ram, p.m->used);
    machine_pass_time(p.m, TIMEOUT_NS);
    g_assert_cmpint(memcmp(stopped, p.m->ram, p.m->used), ==, 0);
    machine_resume(p.m);
    workload_check(&w);

    workload_post_and_cut(&w, points);
    /* Not to a file, since QEMU leaks the name when it is given a second. */
    g_free(qtest_hmp(p.m->qts, "migrate -d \"exec:cat >/dev/null\""));
    qobject_unref(await_migration(p.m, "completed"));
    workload_mend(&w);
    machine_resume(p.m);
    workload_check(&w);

    /* The clock runs while this waits, and a cut QP would lose patience. */
    save_slowly(p.m);
    workload_post_and_cut(&w, points);
    qtest_qmp_assert_success(p.m->qts, "{'execute': 'migrate_cancel'}");
    qobject_unref(await_migration(p.m, "cancelled"));
    workload_mend(&w);
    workload_check(&w);

    workload_post_and_cut(&w, points);
    qtest_qmp_assert_success(p.m->qts, "{'execute': 'migrate', 'arguments': "
                             "{'uri': 'exec:head -c 9999 >/dev/null'}}");
    qobject_unref(await_migration(p.m, "failed"));
    workload_mend(&w);
    workload_check(&w);
    workload_stop(&w);
}

TESTS(migration_tests)
{
    wire_test("migrate-receiving", test_receiving);
    wire_test("migrate-sending", test_sending);
    wire_test("migrate-fetching", test_rd_atomics);
    wire_test("migrate-saved-replies", test_saved_replies);
    wire_test("migrate-rnr-wait", test_rnr_wait);
    pair_test(ETHERNET | LOCAL | DIRECT | TCP | RETRIES,
              "migrate-full-ring-and-armed-cq", test_full_ring_and_armed_cq);
    pair_test(ETHERNET | RETRIES, "migrate-error-and-masked-events",
              test_error_and_masked_events);
    pair_test(ETHERNET | RETRIES, "migrate-kernel-objects",
              test_kernel_objects);
    plain_test(BUILT_IN, "migration/random-points", test_random_points);
    plain_test(BUILT_IN, "migration/dirty-pages", test_dirty_pages);
    plain_test(BUILT_IN, "migration/source-goes-on", test_source_goes_on);
    plain_test(LONG, "long/a-thousand-migrations", test_a_thousand);
}
