/*
 * Hosts that are not what they claim to be, played by rxe and quirks.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/ioctl.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include "quirk.h"
#include "tests.h"

#define FUTURE_DRIVER 99

/* libibverbs has the guest's numbers for events. */
static int events[2];

static Pair start_with_quirk(const char *quirk)
{
    Pair p;

    quirk_begin(quirk);
    p = pair_start(MAPPED, with_log(",memory-windows=auto"));
    quirk_end();
    return p;
}

static void assert_plug_is_refused(const char *quirk, const char *properties,
                                   const char *reason)
{
    g_autofree char *said = NULL;
    Machine *m;

    quirk_begin(quirk);
    m = machine_start(4 * MiB, " ");
    quirk_end();
    said = qtest_hmp(m->qts, "device_add pvrdma,addr=5.1,ibdev=%s%s",
                     g_getenv("PVRDMA_IBDEV"), properties);
    g_assert_nonnull(strstr(said, reason));
    machine_stop(m);
}

static void test_claimed_windows(void)
{
    assert_plug_is_refused("no-windows", ",memory-windows=on",
                           "has no type 2 memory windows");
}

static void test_ram_that_cannot_be_pinned(void)
{
    assert_plug_is_refused("no-pinning", "",
                           "RAM 'ram', which the host will not pin");
}

static void test_final_reset(void)
{
    Pair p = start_with_quirk("final-reset");

    PAIR(&p);
    RECV(p.a, .length = 8);
    POST(p.a, SEND, .length = 8);
    endpoint_move(p.a, RDMA_QPS_RESET);
    expect_no_cqe(p.a);
    g_assert_null(command(p.one, transition(p.a, RDMA_QPS_INIT, &(Path) {})));
    PAIR(&p);
    assert_traffic(p.a, p.b);
    machine_stop(p.m);
    g_assert_cmpint(log_count("cannot take a QP back from RESET"), ==, 2);
    g_assert_cmpint(log_count("the host cannot use this QP again"), ==, 1);
}

static void pass_for(int driver)
{
    g_autofree char *number = g_strdup_printf("%d", driver);

    g_setenv("PVRDMA_QUIRK_DRIVER", number, true);
}

static void test_unchecked_providers(void)
{
    Pair p;

    pass_for(RDMA_DRIVER_MLX4);
    assert_plug_is_refused("driver", "", "mlx4 takes an MR's page size");
    pass_for(RDMA_DRIVER_HNS);
    assert_plug_is_refused("driver", "", "hns takes the guest's addresses");
    pass_for(FUTURE_DRIVER);
    assert_plug_is_refused("driver", "", "has not been checked");

    quirk_begin("driver");
    p = pair_start(MAPPED, ",risk-host-memory=on");
    quirk_end();
    PAIR(&p);
    assert_traffic(p.a, p.b);
    machine_stop(p.m);
}

/* The receiver is told of no invalidation, and its key is still valid. */
static void test_no_send_with_inv(void)
{
    PvrdmaCqe cqe;
    Pair p;
    Mr mr;

    pass_for(RDMA_DRIVER_BNXT_RE);
    p = start_with_quirk("driver");
    PAIR(&p, .kernel = true);
    mr = fast_mr_over(p.b, p.b->data, 1);
    for (int i = 0; i < 2; i++) {
        RECV(p.b, .length = 8);
        POST(p.a, SEND_WITH_INV, .length = 8, .key = mr.key);
        EXPECT(p.a, 0, SUCCESS);
        cqe = EXPECT(p.b, 0, SUCCESS);
        g_assert_cmphex(cqe.wc_flags & PVRDMA_WC_WITH_INVALIDATE, ==, 0);
    }
    POST(p.b, LOCAL_INV, .key = mr.key);
    EXPECT(p.b, 0, SUCCESS);
    machine_stop(p.m);
    g_assert_cmpint(log_count("bnxt_re has no SEND_WITH_INV"), ==, 1);
}

static void test_carrier_waits_for_ibacm(void)
{
    int ibacm;
    Pair p;

    ibacm = ibacm_begin();
    p = pair_start(HOST_RDMA, "");
    quirk_end();
    p.a = ENDPOINT(p.one);
    p.b = ENDPOINT(p.two);
    CONNECT(p.a, p.b);
    do {
        assert_traffic(p.a, p.b);
    } while (!ibacm_is_asked(ibacm));
    assert_traffic(p.a, p.b);
    g_assert_cmpuint(counter(p.two, "rx-by-rdma"), ==, 0);

    /* The carrier may have given up meanwhile, and then asks again. */
    for (int i = 0; i < 16; i++) {
        ibacm_answer(ibacm);
    }
    PAIR(&p);
    assert_traffic(p.a, p.b);
    g_assert_cmpuint(counter(p.two, "rx-by-rdma"), >, 0);
    machine_stop(p.m);
    close(ibacm);
}

static bool event_is_unread(void)
{
    int bytes;

    g_assert_no_errno(ioctl(events[0], FIONREAD, &bytes));
    return bytes;
}

static void raise_on_host(Machine *m, RdmaEvent event)
{
    uint8_t byte = event;

    g_assert_cmpint(write(events[1], &byte, 1), ==, 1);
    AWAIT(m, !event_is_unread());
}

/* a is the newest QP, and so has the events. */
static Pair start_with_events(bool srq)
{
    g_autofree char *fd = NULL;
    Pair p;

    g_assert_no_errno(pipe(events));
    fd = g_strdup_printf("%d", events[0]);
    g_setenv("PVRDMA_QUIRK_FD", fd, true);
    p = start_with_quirk("events");
    p.b = ENDPOINT(p.two);
    p.a = ENDPOINT(p.one, .srq = srq);
    CONNECT(p.a, p.b);
    return p;
}

static void stop_with_events(Pair *p)
{
    machine_stop(p->m);
    close(events[0]);
    close(events[1]);
}

static void break_from_afar(Pair *p)
{
    POST(p->b, RDMA_WRITE, .length = 8, .remote = &(Mr) { .key = 5 });
    EXPECT(p->b, 0, REM_ACCESS_ERR);
}

static void test_event_from_before_a_reset(void)
{
    Pair p = start_with_events(false);

    break_from_afar(&p);
    endpoint_move(p.a, RDMA_QPS_RESET);
    endpoint_move(p.b, RDMA_QPS_RESET);
    raise_on_host(p.m, RDMA_EVENT_QP_ACCESS_ERR);
    CONNECT(p.a, p.b);
    raise_on_host(p.m, RDMA_EVENT_QP_ACCESS_ERR);
    assert_traffic(p.a, p.b);
    expect_no_event(p.one);

    break_from_afar(&p);
    raise_on_host(p.m, RDMA_EVENT_QP_ACCESS_ERR);
    expect_event(p.one, RDMA_EVENT_QP_ACCESS_ERR, p.a->handle);
    stop_with_events(&p);
}

/* Whichever of the two the host tells first, the guest gets each once. */
static void test_last_wqe_from_the_host(void)
{
    Pair p = start_with_events(true);

    break_from_afar(&p);
    raise_on_host(p.m, RDMA_EVENT_QP_LAST_WQE_REACHED);
    expect_no_event(p.one);
    raise_on_host(p.m, RDMA_EVENT_QP_ACCESS_ERR);
    expect_event(p.one, RDMA_EVENT_QP_ACCESS_ERR, p.a->handle);
    expect_event(p.one, RDMA_EVENT_QP_LAST_WQE_REACHED, p.a->handle);
    machine_pass_time(p.m, 200 * SCALE_MS);
    expect_no_event(p.one);
    stop_with_events(&p);
}

TESTS(quirk_tests)
{
    plain_test(IBVERBS, "quirks/claimed-windows", test_claimed_windows);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "quirks/no-pinning", test_ram_that_cannot_be_pinned);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "quirks/final-reset", test_final_reset);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "quirks/unchecked-providers", test_unchecked_providers);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "quirks/no-send-with-inv", test_no_send_with_inv);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "quirks/carrier-waits-for-ibacm",
               test_carrier_waits_for_ibacm);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "quirks/event-from-before-a-reset",
               test_event_from_before_a_reset);
    needs_no_sanitizer(PRELOADS);
    plain_test(IBVERBS, "quirks/last-wqe", test_last_wqe_from_the_host);
    needs_no_sanitizer(PRELOADS);
}
