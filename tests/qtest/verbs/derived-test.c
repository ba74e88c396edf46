/*
 * Indirect MRs and memory windows
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "library.h"
#include "migrate.h"
#include "tests.h"

#define IOVA    0x123000
#define REMOTE  RDMA_ACCESS_REMOTE

/* Writes from a to b, and checks the bytes. */
static void assert_writable(Pair *p, const Mr *remote, uint32_t offset,
                            uint32_t length)
{
    static uint32_t seed;

    fill(p->a->data, length, ++seed);
    POST(p->a, RDMA_WRITE, .remote = remote, .remote_offset = offset,
         .length = length);
    EXPECT(p->a, 0, SUCCESS);
    assert_filled(remote->data + offset, length, seed);
}

/* It takes new QPs, which share the PDs of the pair, since it ends them. */
static void assert_refused(Pair *p, const Mr *remote, uint32_t opcode,
                           int64_t offset, uint32_t length)
{
    Endpoint *a = ENDPOINT(p->one, .beside = p->a);
    Endpoint *b = ENDPOINT(p->two, .beside = p->b);

    CONNECT(a, b);
    post_send(a, &(Wr) { .opcode = opcode, .remote = remote,
                         .remote_offset = offset, .length = length });
    EXPECT(a, 0, REM_ACCESS_ERR);
}

static Mr bind_ok(Endpoint *ep, uint32_t key, const Mr *mr, uint32_t offset,
                  uint32_t length, uint32_t access)
{
    Mr window = post_bind(ep, key, mr, offset, length, access);

    g_assert_cmpuint(EXPECT(ep, key, SUCCESS).opcode, ==, 5);
    return window;
}

static void test_indirect(Pair *p)
{
    Mr pieces[3], whole;

    PAIR(p);
    whole = indirect_mr_new(p->b, IOVA, pieces, ARRAY_SIZE(pieces));
    assert_writable(p, &whole, 100, 3 * PAGE - 100);
    assert_zero(whole.data, 100);

    /* The same key serves as an lkey. */
    fill(whole.data + 1, 2 * PAGE, 77);
    POST(p->b, RDMA_WRITE, .num_sge = 1,
         .sges = &(PvrdmaSge) { IOVA + 1, 2 * PAGE, whole.key });
    EXPECT(p->b, 0, SUCCESS);
    assert_filled(p->a->data, 2 * PAGE, 77);

    assert_refused(p, &whole, PVRDMA_WR_RDMA_WRITE, 3 * PAGE - 1, 2);
    assert_refused(p, &whole, PVRDMA_WR_RDMA_WRITE, -1, 2);
    assert_refused(p, &pieces[0], PVRDMA_WR_RDMA_WRITE, 0, 1);
    ASK(p->b, 0, DESTROY_KEY, .key = whole.key);
    assert_refused(p, &whole, PVRDMA_WR_RDMA_WRITE, 0, 1);
}

/* The kernel has unpinned that page, and may have given it to anybody. */
static void test_indirect_without_a_piece(Pair *p)
{
    Mr pieces[2], whole;

    PAIR(p);
    whole = indirect_mr_new(p->b, IOVA, pieces, ARRAY_SIZE(pieces));
    DO(p->two, DESTROY_MR, .handle = pieces[1].handle);
    assert_writable(p, &whole, 0, PAGE);
    POST(p->a, RDMA_WRITE, .remote = &whole, .remote_offset = PAGE,
         .length = 8);
    g_assert_cmpuint(await_cqe(p->a).status, !=, PVRDMA_WC_SUCCESS);
    assert_zero(pieces[1].data, PAGE);
}

static void assert_piece_is_useless(Pair *p, const Mr *piece)
{
    PvrdmaExtRequest request = ask_with_keys(p->b, (PvrdmaExtRequest) {
        .op = PVRDMA_EXT_CREATE_INDIRECT_MR, .base = piece->iova,
        .length = PAGE, .access = RDMA_ACCESS_ALL, .count = 1,
        .piece_shift = PVRDMA_PAGE_SHIFT,
    }, &piece->key, 1);

    fill(p->a->data, 8, 1);
    POST(p->a, RDMA_WRITE, .remote = &(Mr) { .key = request.key }, .length = 8);
    g_assert_cmpuint(await_cqe(p->a).status, !=, PVRDMA_WC_SUCCESS);
    assert_zero(piece->data, PAGE);
}

static void test_indirect_gains_no_rights(Pair *p)
{
    Mr read_only;

    PAIR(p);
    assert_piece_is_useless(p, &ENDPOINT(p->two)->mr);
    PAIR(p);
    read_only = mr_new(p->b, PAGE, 0);
    assert_piece_is_useless(p, &read_only);
}

static void test_bad_indirect_mrs(Pair *p)
{
    static const PvrdmaExtRequest bad[] = {
        { .count = 0, .piece_shift = 12, .length = PAGE },
        { .count = 1, .piece_shift = 12, .length = PAGE + 1 },
        { .count = 1, .piece_shift = 12, .length = PAGE, .base = 1 },
        { .count = 1, .piece_shift = 12, .length = PAGE, .iova = -1 },
        { .count = 1, .piece_shift = 0, .length = 1 },
        { .count = 1, .piece_shift = 64, .length = 1 },
        { .count = 1, .piece_shift = 268, .length = 1 },
        { .count = 1025, .piece_shift = 12, .length = 1025 * PAGE },
        { .count = -1, .piece_shift = 12, .length = PAGE },
    };

    PAIR(p);
    for (int i = 0; i < ARRAY_SIZE(bad); i++) {
        PvrdmaExtRequest request = bad[i];

        request.op = PVRDMA_EXT_CREATE_INDIRECT_MR;
        ask(p->a, PVRDMA_EXT_EINVAL, request);
    }
}

static void test_window_1(Pair *p)
{
    Mr mr, first, second;

    PAIR(p);
    mr = mr_new(p->b, 2 * PAGE, BINDABLE);
    first = bind_ok(p->b, window_new(p->b, 1) ^ 1, &mr, 10, PAGE,
                    RDMA_ACCESS_REMOTE_WRITE);
    assert_writable(p, &first, 0, PAGE);
    assert_refused(p, &first, PVRDMA_WR_RDMA_WRITE, 1, PAGE);
    assert_refused(p, &first, PVRDMA_WR_RDMA_WRITE, -1, 2);
    assert_refused(p, &first, PVRDMA_WR_RDMA_READ, 0, 1);
    ASK(p->b, PVRDMA_EXT_EBUSY, CHECK_UNBOUND, .key = mr.key);

    second = bind_ok(p->b, first.key ^ 2, &mr, PAGE, 100, REMOTE);
    assert_writable(p, &second, 0, 100);
    assert_refused(p, &first, PVRDMA_WR_RDMA_WRITE, 0, 1);

    bind_ok(p->b, second.key, &mr, 0, 0, REMOTE);
    assert_refused(p, &second, PVRDMA_WR_RDMA_WRITE, 0, 1);
    ASK(p->b, 0, CHECK_UNBOUND, .key = mr.key);
}

static void test_window_2(Pair *p)
{
    Mr pieces[2], mr, window;
    PvrdmaCqe cqe;

    PAIR(p);
    mr = indirect_mr_new(p->b, IOVA, pieces, ARRAY_SIZE(pieces));
    window = bind_ok(p->b, window_new(p->b, 2), &mr, 8, PAGE,
                     REMOTE | RDMA_ACCESS_ZERO_BASED);
    assert_writable(p, &window, 0, PAGE);
    /* It serves only the QP that bound it. */
    assert_refused(p, &window, PVRDMA_WR_RDMA_WRITE, 0, 1);

    POST(p->b, SEND_WITH_IMM, .flags = PVRDMA_EXT_SEND_LOCAL_INV,
         .imm = window.key);
    g_assert_cmpuint(EXPECT(p->b, 0, SUCCESS).opcode, ==, 6);
    window = bind_ok(p->b, window.key ^ 1, &mr, 0, PAGE, REMOTE);
    assert_writable(p, &window, 0, PAGE);

    ASK(p->a, 0, HELLO);
    RECV(p->b, .length = 8);
    POST(p->a, SEND_WITH_IMM, .flags = PVRDMA_EXT_SEND_WITH_INV,
         .imm = window.key, .length = 8);
    EXPECT(p->a, 0, SUCCESS);
    cqe = EXPECT(p->b, 0, SUCCESS);
    g_assert_cmphex(cqe.wc_flags, ==, 8);
    g_assert_cmphex(cqe.imm_data, ==, window.key);
    POST(p->a, RDMA_WRITE, .remote = &window, .length = 1);
    EXPECT(p->a, 0, REM_ACCESS_ERR);
}

static void assert_bind_fails(Pair *p, uint32_t key, const Mr *mr,
                              uint32_t offset, uint32_t length, uint32_t access)
{
    Endpoint *ep = ENDPOINT(p->two, .beside = p->b);

    endpoint_connect(ep, p->a, &(Path) {});
    post_bind(ep, key, mr, offset, length, access);
    EXPECT(ep, key, MW_BIND_ERR);
}

static void test_bad_binds(Pair *p)
{
    Endpoint *other;
    Mr mr, read_only, others;
    uint32_t one, two;

    PAIR(p);
    other = ENDPOINT(p->two);
    others = mr_new(other, PAGE, BINDABLE);
    mr = mr_new(p->b, PAGE, BINDABLE);
    read_only = mr_new(p->b, PAGE, RDMA_ACCESS_MW_BIND);
    one = window_new(p->b, 1);
    two = window_new(p->b, 2);

    assert_bind_fails(p, one, &mr, 1, PAGE, REMOTE);
    assert_bind_fails(p, one, &mr, PAGE + 1, 1, REMOTE);
    assert_bind_fails(p, one, &p->b->mr, 0, 1, REMOTE);
    assert_bind_fails(p, one, &read_only, 0, 1, RDMA_ACCESS_REMOTE_WRITE);
    assert_bind_fails(p, one, &mr, 0, 1, RDMA_ACCESS_ZERO_BASED);
    assert_bind_fails(p, one, &others, 0, 1, REMOTE);
    assert_bind_fails(p, window_new(other, 1), &mr, 0, 1, REMOTE);
    assert_bind_fails(p, read_only.key, &mr, 0, 1, REMOTE);
    assert_bind_fails(p, two, &mr, 0, 0, REMOTE);
    bind_ok(p->b, one, &read_only, 0, 1, RDMA_ACCESS_REMOTE_READ);
    bind_ok(p->b, two, &mr, 0, 1, REMOTE);
    assert_bind_fails(p, two, &mr, 0, 1, REMOTE);
}

static void test_window_without_its_mr(Pair *p)
{
    Mr mr, window;

    PAIR(p);
    mr = mr_new(p->b, PAGE, BINDABLE);
    window = bind_ok(p->b, window_new(p->b, 1), &mr, 0, PAGE, REMOTE);
    DO(p->two, DESTROY_MR, .handle = mr.handle);
    fill(p->a->data, 8, 1);
    POST(p->a, RDMA_WRITE, .remote = &window, .length = 8);
    g_assert_cmpuint(await_cqe(p->a).status, !=, PVRDMA_WC_SUCCESS);
    assert_zero(mr.data, PAGE);
}

/* A process that dies destroys nothing, and its kernel knows only of the PD. */
static void test_keys_go_with_their_pd(Pair *p)
{
    Endpoint ep = { p->one, p->m, .context = context_new(p->one) };

    ep.pd = pd_new(p->one, ep.context);
    window_new(&ep, 2);
    g_assert_cmpuint(device_usage(p->one, "mr"), ==, 1);
    DO(p->one, DESTROY_PD, .handle = ep.pd);
    g_assert_cmpuint(device_usage(p->one, "mr"), ==, 0);
}

static void test_migration(void)
{
    Pair p = pair_start(ETHERNET, "");
    Mr pieces[2], mr, window;

    PAIR(&p);
    mr = indirect_mr_new(p.b, IOVA, pieces, ARRAY_SIZE(pieces));
    window = bind_ok(p.b, window_new(p.b, 2), &mr, 8, PAGE, REMOTE);
    g_assert_true(info_has(p.two, "window-2") && info_has(p.two, "indirect"));
    migrate_by_file(p.m);

    assert_writable(&p, &mr, 0, 2 * PAGE);
    assert_writable(&p, &window, 0, PAGE);
    assert_refused(&p, &window, PVRDMA_WR_RDMA_WRITE, 0, 1);
    ASK(p.b, PVRDMA_EXT_EBUSY, CHECK_UNBOUND, .key = mr.key);
    POST(p.b, SEND_WITH_IMM, .flags = PVRDMA_EXT_SEND_LOCAL_INV,
         .imm = window.key);
    EXPECT(p.b, 0, SUCCESS);
    ASK(p.b, 0, CHECK_UNBOUND, .key = mr.key);
    machine_stop(p.m);
}

TESTS(derived_tests)
{
    pair_test(BUILT_IN, "derived/indirect", test_indirect);
    pair_test(ETHERNET, "derived/lost-piece", test_indirect_without_a_piece);
    pair_test(ETHERNET, "derived/no-rights", test_indirect_gains_no_rights);
    pair_test(ETHERNET, "derived/bad-indirect", test_bad_indirect_mrs);
    pair_test(BUILT_IN, "derived/window-1", test_window_1);
    pair_test(BUILT_IN, "derived/window-2", test_window_2);
    pair_test(ETHERNET, "derived/bad-binds", test_bad_binds);
    pair_test(ETHERNET, "derived/lost-mr", test_window_without_its_mr);
    pair_test(ETHERNET, "derived/dead-process", test_keys_go_with_their_pd);
    plain_test(ETHERNET, "derived/migration", test_migration);
}
