/*
 * How much of the host a guest can use, as the manual states it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "crowd.h"
#include "tests.h"
#include "workload.h"

#define MEASURES_MEMORY "a sanitizer's allocator would be measured instead"

/* For a while after QEMU has started, its RCU thread gives memory back. */
static size_t steady_memory(Machine *m)
{
    int attempts = 0;
    size_t bytes;

    do {
        g_assert_cmpint(attempts++, <, 100);
        bytes = machine_memory(m);
        g_usleep(200 * 1000);
    } while (machine_memory(m) != bytes);
    return bytes;
}

static void test_idle_device(void)
{
    Machine *bare = machine_start(32 * MiB, " ");
    Pair p = pair_start(LOCAL, "");

    g_assert_cmpuint(machine_memory(p.m), <, machine_memory(bare) + 16 * MiB);
    machine_stop(bare);
    machine_stop(p.m);
}

static void assert_idle_wakes_nobody(Datapath datapath)
{
    /* The PIT has a timer of its own. */
    Pair p = pair_start(datapath, board()->ecam ? "" : " -machine pit=off");
    uint64_t switches;
    int attempts = 0;

    PAIR(&p);
    for (int i = 0; i < 50; i++) {
        doorbell_cq(p.b, PVRDMA_UAR_CQ_POLL);
    }
    assert_traffic(p.a, p.b);
    machine_pass_time(p.m, 2 * TIMEOUT_NS);
    /* It may take a moment to fall asleep. */
    do {
        g_assert_cmpint(attempts++, <, 20);
        switches = machine_status(p.m, "voluntary_ctxt_switches");
        g_usleep(300 * 1000);
    } while (machine_status(p.m, "voluntary_ctxt_switches") != switches);
    machine_stop(p.m);
}

static void test_idle_wakes_nobody(void)
{
    bool has_adapter = g_getenv("PVRDMA_IBDEV");

    assert_idle_wakes_nobody(has_adapter ? MAPPED : LOCAL);
    assert_idle_wakes_nobody(has_adapter ? HOST_RDMA : TCP);
}

static void test_object_sizes(void)
{
    Pair p = pair_start(LOOPBACK, "");
    size_t before;

    PAIR(&p);
    before = steady_memory(p.m);
    for (int i = 0; i < 1000; i++) {
        Endpoint *ep = ENDPOINT(p.one, .beside = p.a, .same_cq = true,
                                .depth = 4);

        endpoint_connect(ep, ep, &(Path) { .rd_atomic = 16 });
        POST(ep, RDMA_READ, .length = 8);
        EXPECT(ep, 0, SUCCESS);
    }
    g_assert_cmpuint(machine_memory(p.m), <, before + 1000 * 4 * KiB);

    before = steady_memory(p.m);
    for (int i = 0; i < 8; i++) {
        command_ok(p.one, huge_mr_command(p.a, GiB));
    }
    g_assert_cmpuint(machine_memory(p.m), <,
                     before + 8 * 8 * (GiB / PAGE) + 256 * KiB);
    machine_stop(p.m);
}

/* It has the largest rings, full of requests that nobody will answer. */
static void add_full_qp(Wire *w, Endpoint ep, uint64_t directory, void *page)
{
    PvrdmaCommand *create = qp_command(&ep, &(EndpointOptions) {});
    PvrdmaReply *reply;

    create->create_qp.directory = directory;
    create->create_qp.sizes = (PvrdmaQpSizes) { 16384, 16384, 16, 16 };
    create->create_qp.send_pages = 2048;
    create->create_qp.num_pages = 4097;
    reply = command_ok(w->dev, create);
    ep.handle = reply->qp.handle;
    ep.qpn = reply->qp.qpn;
    /* As the first request's ID, this is harmless. */
    *(uint32_t *)page = 16384;
    endpoint_connect(&ep, &w->far, &(Path){ .mtu = 256, .rd_atomic = 255 });
    INJECT(w, READ_REQUEST, 0, .qpn = ep.qpn);
    w->ep->qpn = ep.qpn;
}

/* The newest QP gets 751 packets acknowledged, and 1007 more under way. */
static void grow_cwnd(Wire *w, uint64_t sent)
{
    for (int psn = 250; psn < 1000; psn += 500) {
        AWAIT(w->m, counter(w->dev, "tx-packets") > sent + psn + 2);
        INJECT(w, ACK, psn, .qpn = w->ep->qpn, .syndrome = AETH_ACK);
    }
    AWAIT(w->m, counter(w->dev, "tx-packets") >= sent + 751 + 1007);
}

static void test_every_limit_filled(void)
{
    enum { QPS = 128, CQS = 256, SRQS = 256, MRS = 4096, PDS = 1024 };
    enum { WIDE_QPS = 48 };
    /* It is the manual's, less what is for inline data. */
    const size_t bound = 48 * MiB + 64 * KiB * QPS + 33 * KiB * CQS +
                         17 * KiB * SRQS + 256 * (MRS + PDS) + 8 * GiB / 512;
    PvrdmaCommand *cmd;
    Endpoint *kernel;
    uint64_t directory;
    size_t before;
    void *page;
    Wire *w;

    w = wire_start(",dev-caps-max-qp=128,dev-caps-max-cq=256,"
                   "dev-caps-max-srq=256,dev-caps-max-mr=4096,"
                   "dev-caps-max-pd=1024,max-registered=8G,"
                   "dev-caps-qp-rd-atom=255,dev-caps-max-qp-init-rd-atom=255");
    before = steady_memory(w->m);
    kernel = WIRE_ENDPOINT(w, .kernel = true);
    page = ram_alloc(w->m, PAGE);
    directory = directory_of_one_page(w->m, page);

    /* So that no full link holds the requests back */
    device_set(w->dev, "fault-drop", "1");
    /* No single owner can use up the requests that the device holds. */
    for (int i = 2; i < QPS; i++) {
        uint64_t sent = counter(w->dev, "tx-packets");
        Endpoint owner = *kernel;

        if (i >= 10 && i < QPS - QPS / 32) {
            owner.context = context_new(w->dev);
            owner.pd = pd_new(w->dev, owner.context);
            owner.cq = cq_new(w->dev, owner.context, 1);
        }
        add_full_qp(w, owner, directory, page);
        if (i < 2 + WIDE_QPS) {
            grow_cwnd(w, sent);
        }
    }
    /* It is the kernel's part and all of the common one. */
    AWAIT(w->m, counter(w->dev, "tx-packets") > WIDE_QPS * 751 + 65536 * 3 / 4);

    command_ok(w->dev, mr_command(kernel, page, PAGE, 0));
    g_assert_cmpint(create_all(w->dev, huge_mr_command(kernel, GiB / 2)), ==,
                    15);
    create_all(w->dev, mr_command(kernel, page, PAGE, 0));
    create_all(w->dev, CMD(CREATE_PD));
    create_all(w->dev, CMD(CREATE_CQ,
                           .create_cq = { directory, KERNEL, 262144, 4097 }));
    cmd = CMD(CREATE_SRQ,
              .create_srq = { directory, kernel->pd, 2049, { 16384, 16 } });
    create_all(w->dev, cmd);

    g_assert_cmpuint(device_usage(w->dev, "qp"), ==, QPS - 1);
    g_assert_cmpuint(device_usage(w->dev, "cq"), ==, CQS);
    g_assert_cmpuint(device_usage(w->dev, "srq"), ==, SRQS);
    g_assert_cmpuint(device_usage(w->dev, "mr"), ==, MRS);
    g_test_message("%zu KiB of %zu", (machine_memory(w->m) - before) >> 10,
                   bound >> 10);
    g_assert_cmpuint(machine_memory(w->m), <, before + bound);
    wire_stop(w);
}

static void test_inline_data_is_bounded(void)
{
    enum { QPS = 10 };
    Endpoint *eps[QPS], *first, *last;
    Pair p = pair_start_with_ram(LOOPBACK, with_log(""), 64 * MiB);
    size_t before = steady_memory(p.m);

    for (int i = 0; i < QPS; i++) {
        eps[i] = inline_crowd(p.one, &(EndpointOptions) {
            .depth = DEEPEST, .max_sge = 1, .cq_depth = DEEPEST,
        });
    }
    g_assert_cmpuint(machine_memory(p.m), <, before + 136 * MiB);

    last = eps[QPS - 1];
    endpoint_move(last, RDMA_QPS_RTS);
    g_assert_cmpuint(await_cqe(last).status, ==, PVRDMA_WC_LOC_QP_OP_ERR);
    first = eps[0];
    endpoint_move(first, RDMA_QPS_RTS);
    EXPECT(first, DEEPEST - 1, SUCCESS);
    machine_stop(p.m);
    g_assert_cmpint(log_count("bytes for inline data, and its share"), >, 0);
}

static void test_nothing_grows(void)
{
    Pair p = pair_start(ETHERNET, "");
    Workload w = workload_start(&p, 1);
    size_t settled = 0;

    for (int round = 0; round < 1000; round++) {
        settled = round == 100 ? machine_memory(p.m) : settled;
        workload_run(&w, 1);
    }
    g_assert_cmpuint(machine_memory(p.m), <, settled + 256 * KiB);
    workload_stop(&w);
}

TESTS(bounds_tests)
{
    plain_test(BUILT_IN, "bounds/idle-device", test_idle_device);
    needs_no_sanitizer(MEASURES_MEMORY);
    plain_test(LOCAL | MAPPED, "bounds/idle-wakes-nobody",
               test_idle_wakes_nobody);
    plain_test(BUILT_IN, "bounds/object-sizes", test_object_sizes);
    needs_no_sanitizer(MEASURES_MEMORY);
    plain_test(BUILT_IN, "bounds/every-limit-filled", test_every_limit_filled);
    needs_no_sanitizer(MEASURES_MEMORY);
    plain_test(BUILT_IN, "bounds/inline-data", test_inline_data_is_bounded);
    needs_no_sanitizer(MEASURES_MEMORY);
    plain_test(BUILT_IN, "bounds/nothing-grows", test_nothing_grows);
    needs_no_sanitizer(MEASURES_MEMORY);
}
