/*
 * What one process of a guest can take from the others, or find out about them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "crowd.h"
#include "library.h"
#include "migrate.h"
#include "tests.h"

#define HOGS 8

/* Returns how often the request has been granted before it was refused. */
static int ask_until_refused(Endpoint *ep, PvrdmaExtRequest request)
{
    PvrdmaExtRequest *page = ram_alloc(ep->m, 2 * PAGE);
    PvrdmaCommand *cmd = request_command(ep, page);

    request.magic = PVRDMA_EXT_MAGIC;
    for (int granted = 0;; granted++) {
        PvrdmaReply *reply;

        stw_be_p(request.gid + 8, granted);
        *page = request;
        reply = command(ep->dev, cmd);
        if (reply) {
            DO(ep->dev, DESTROY_MR, .handle = reply->mr.handle);
        }
        g_assert_true(page->answered);
        if (page->error) {
            g_assert_cmpuint(page->error, ==, PVRDMA_EXT_ENOMEM);
            return granted;
        }
    }
}

static void assert_others_can_register(Pair *p)
{
    Endpoint *kernel = ENDPOINT(p->one, .kernel = true);

    fast_mr_new(kernel, 128);
    PAIR(p);
    assert_traffic(p->a, p->b);
}

static void test_windows(void)
{
    const PvrdmaExtRequest window = { .op = PVRDMA_EXT_CREATE_WINDOW,
                                      .count = 1 };
    Pair p = pair_start(LOOPBACK, ",dev-caps-max-mr=4096");

    g_assert_cmpint(ask_until_refused(ENDPOINT(p.one), window), ==, 1025);
    for (int i = 1; i < HOGS; i++) {
        ask_until_refused(ENDPOINT(p.one), window);
    }
    g_assert_true(info_has(p.one, "windows and indirect MRs, and its share"));
    assert_others_can_register(&p);
    window_new(p.a, 1);
    /* The shares depend on who came first, which a stream does not say. */
    migrate_by_file(p.m);
    assert_traffic(p.a, p.b);
    machine_stop(p.m);
}

static void test_indirect_mrs(void)
{
    Pair p = pair_start(LOOPBACK, ",max-registered=16M,dev-caps-max-mr=4096");
    Mr pieces[2];

    for (int i = 0; i < HOGS; i++) {
        Endpoint *hog = ENDPOINT(p.one);

        for (uint32_t count = 1024; count; count /= 2) {
            ask_until_refused(hog, (PvrdmaExtRequest) {
                .op = PVRDMA_EXT_CREATE_INDIRECT_MR, .count = count,
                .piece_shift = PVRDMA_PAGE_SHIFT, .length = count * PAGE,
            });
        }
    }
    assert_others_can_register(&p);
    indirect_mr_new(p.a, 0, pieces, ARRAY_SIZE(pieces));
    machine_stop(p.m);
}

static void test_memberships(Pair *p)
{
    PvrdmaExtRequest attach = { .op = PVRDMA_EXT_ATTACH_MCAST,
                                .gid = { 0xff, 0x0e } };

    for (int i = 0; i < HOGS; i++) {
        Endpoint *hog = ENDPOINT(p->one, .type = RDMA_QP_UD);
        int granted;

        attach.qpn = hog->qpn;
        granted = ask_until_refused(hog, attach);
        g_assert_cmpint(granted, >=, i ? 1 : RDMA_MAX_MEMBERSHIPS);
    }
}

static void test_cq_growth(Pair *p)
{
    for (int i = 0; i < HOGS; i++) {
        Endpoint *hog = ENDPOINT(p->one);

        for (uint32_t count = 262144; count > 64; count /= 2) {
            Endpoint *ep = ENDPOINT(p->one, .beside = hog);

            ask_with_keys(ep, (PvrdmaExtRequest) {
                .op = PVRDMA_EXT_RESIZE_CQ, .qpn = ep->qpn, .count = count,
            }, NULL, 0);
        }
    }
    PAIR(p);
    ASK(p->a, PVRDMA_EXT_ENOMEM, RESIZE_CQ, .qpn = p->a->qpn, .count = 8192);
    ASK(p->a, 0, RESIZE_CQ, .qpn = p->a->qpn, .count = 256);
}

static void test_inline_data(void)
{
    Pair p = pair_start_with_ram(LOOPBACK, "", 64 * MiB);
    Endpoint *hog, *user;

    for (int i = 0; i < HOGS; i++) {
        hog = inline_crowd(p.one, &(EndpointOptions) {
            .depth = DEEPEST, .max_sge = 1, .cq_depth = DEEPEST,
        });
    }
    user = inline_crowd(p.one, &(EndpointOptions) { .depth = 32 });
    endpoint_move(user, RDMA_QPS_RTS);
    EXPECT(user, 31, SUCCESS);
    endpoint_move(hog, RDMA_QPS_RTS);
    g_assert_cmpuint(await_cqe(hog).status, ==, PVRDMA_WC_LOC_QP_OP_ERR);
    machine_stop(p.m);
}

static void test_kernels_reserve(void)
{
    Pair p = pair_start(LOOPBACK, ",dev-caps-max-pd=64,dev-caps-max-cq=64,"
                        "dev-caps-max-qp=64,max-registered=32M");
    Endpoint *hog = ENDPOINT(p.one), copy = *hog, *kernel;
    Cq cq;

    g_assert_cmpint(create_all(p.one, CMD(CREATE_PD, .handle = hog->context)),
                    ==, 61);
    create_all(p.one, cq_command(p.one, hog->context, 4, &cq));
    create_all(p.one, qp_command(&copy, &(EndpointOptions) {}));
    create_all(p.one, mr_command(hog, hog->data, 64 * KiB, 0));
    g_assert_true(info_has(p.one, "are kept for the guest's kernel"));
    kernel = ENDPOINT(p.one, .kernel = true);
    fast_mr_new(kernel, 128);
    endpoint_connect(kernel, kernel, &(Path) {});
    assert_traffic(kernel, kernel);
    machine_stop(p.m);
}

#define KEYS 64

static GBytes *first_keys(const char *properties)
{
    Pair p = pair_start(LOOPBACK, properties);
    Endpoint *ep = ENDPOINT(p.one);
    uint32_t keys[KEYS], varying = 0;

    for (int i = 0; i < KEYS; i++) {
        keys[i] = mr_new(ep, PAGE, 0).key;
        varying |= keys[i] ^ keys[0];
    }
    g_assert_cmphex(varying, ==, UINT32_MAX);
    machine_stop(p.m);
    return g_bytes_new(keys, sizeof(keys));
}

static bool keys_repeat(const char *one, const char *other)
{
    g_autoptr(GBytes) a = first_keys(one), b = first_keys(other);

    return g_bytes_equal(a, b);
}

static void test_keys(void)
{
    g_assert_false(keys_repeat("", ""));
    g_assert_true(keys_repeat(",key-seed=0", ",key-seed=0"));
    g_assert_false(keys_repeat(",key-seed=1", ",key-seed=2"));
}

static void test_no_hint_at_a_key(Pair *p)
{
    Endpoint *ep = ENDPOINT(p->one);

    ASK(ep, 0, CHECK_UNBOUND, .key = ep->mr.key);
    ASK(ep, PVRDMA_EXT_EINVAL, CHECK_UNBOUND, .key = ep->mr.key ^ 1);
}

static void become_linux(Device *dev)
{
    dev->dsr->guest_os = PVRDMA_OS_LINUX;
    device_activate(dev);
}

static void assert_key_is_dead(Pair *p, const Mr *mr)
{
    POST(p->b, RDMA_WRITE, .length = 8, .remote = mr);
    EXPECT(p->b, 0, REM_ACCESS_ERR);
    assert_zero(mr->data, 8);
}

/* After a signal the program tries again, and is given the same page. */
static void test_abandoned_and_retried(Pair *p)
{
    uint8_t *data = ram_alloc(p->m, PAGE);
    PvrdmaCommand *cmd;
    Mr abandoned, kept;
    Srq srq;
    Cq cq;

    become_linux(p->one);
    PAIR(p);
    fill(p->b->data, 8, 1);
    cmd = mr_command(p->a, data, PAGE, RDMA_ACCESS_ALL);
    abandoned = mr_create(p->a, cmd, data);
    kept = mr_create(p->a, cmd, data);
    POST(p->b, RDMA_READ, .length = 8, .offset = 8, .remote = &kept);
    EXPECT(p->b, 0, SUCCESS);
    assert_key_is_dead(p, &abandoned);

    for (int i = 0; i < 3; i++) {
        static const char *const kinds[] = { "cq", "srq", "qp" };
        Endpoint copy = *p->a;
        PvrdmaCommand *creates[] = {
            cq_command(p->one, p->a->context, 4, &cq),
            srq_command(p->a, 4, &srq),
            qp_command(&copy, &(EndpointOptions) {}),
        };
        uint64_t before = device_usage(p->one, kinds[i]);

        command_ok(p->one, creates[i]);
        command_ok(p->one, creates[i]);
        g_assert_cmpuint(device_usage(p->one, kinds[i]), ==, before + 1);
    }
}

static void test_abandoned_and_overwritten(Pair *p)
{
    uint8_t *data = ram_alloc(p->m, PAGE);
    PvrdmaCommand *cmd;
    Mr abandoned;

    become_linux(p->one);
    PAIR(p);
    fill(p->b->data, 8, 1);
    cmd = mr_command(p->a, data, PAGE, RDMA_ACCESS_ALL);
    abandoned = mr_create(p->a, cmd, data);
    memset(ram_at(p->m, cmd->create_mr.directory), 0, PAGE);
    endpoint_state(p->a);
    assert_key_is_dead(p, &abandoned);
}

TESTS(neighbour_tests)
{
    plain_test(BUILT_IN, "shares/windows", test_windows);
    plain_test(BUILT_IN, "shares/indirect-mrs", test_indirect_mrs);
    plain_test(BUILT_IN, "shares/inline-data", test_inline_data);
    plain_test(BUILT_IN, "shares/kernels-reserve", test_kernels_reserve);
    pair_test(LOOPBACK, "shares/memberships", test_memberships);
    pair_test(LOOPBACK, "shares/cq-growth", test_cq_growth);
    plain_test(BUILT_IN, "keys/random-or-seeded", test_keys);
    pair_test(LOOPBACK, "keys/no-hint", test_no_hint_at_a_key);
    pair_test(LOCAL | MAPPED, "abandoned/retried", test_abandoned_and_retried);
    pair_test(LOCAL, "abandoned/overwritten", test_abandoned_and_overwritten);
}
