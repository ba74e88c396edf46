/*
 * Hosts that are not what they claim to be, played by rxe and quirks.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/ioctl.h>
#include "tests.h"

/* libibverbs has the guest's numbers for events. */
static int events[2];

static bool can_preload(void)
{
    if (g_getenv("PVRDMA_INSTRUMENTED")) {
        g_test_skip("a sanitizer's library must be the first that is loaded");
        return false;
    }
    return true;
}

static Pair start_with_quirk(const char *quirk)
{
    g_autofree char *more = g_strconcat(",memory-windows=auto", with_log(),
                                        NULL);
    Pair p;

    g_setenv("PVRDMA_QUIRK", quirk, true);
    g_setenv("LD_PRELOAD", QUIRKS_LIBRARY, true);
    p = pair_start(MAPPED, more);
    g_unsetenv("LD_PRELOAD");
    return p;
}

static void assert_plug_is_refused(const char *quirk, const char *properties,
                                   const char *reason)
{
    g_autofree char *said = NULL;
    Machine *m;

    g_setenv("PVRDMA_QUIRK", quirk, true);
    g_setenv("LD_PRELOAD", QUIRKS_LIBRARY, true);
    m = machine_start(4 * MiB, " ");
    g_unsetenv("LD_PRELOAD");
    said = qtest_hmp(m->qts, "device_add pvrdma,addr=5.1,ibdev=%s%s",
                     g_getenv("PVRDMA_IBDEV"), properties);
    g_assert_nonnull(strstr(said, reason));
    machine_stop(m);
}

static void test_claimed_windows(void)
{
    if (can_preload()) {
        assert_plug_is_refused("no-windows", ",memory-windows=on",
                               "has no type 2 memory windows");
    }
}

static void test_ram_that_cannot_be_pinned(void)
{
    if (can_preload()) {
        assert_plug_is_refused("no-pinning", "",
                               "RAM 'ram', which the host will not pin");
    }
}

static void test_final_reset(void)
{
    Pair p;

    if (!can_preload()) {
        return;
    }
    p = start_with_quirk("final-reset");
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
    Pair p;

    if (!can_preload()) {
        return;
    }
    p = start_with_events(false);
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
    Pair p;

    if (!can_preload()) {
        return;
    }
    p = start_with_events(true);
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
    plain_test(IBVERBS, "quirks/no-pinning", test_ram_that_cannot_be_pinned);
    plain_test(IBVERBS, "quirks/final-reset", test_final_reset);
    plain_test(IBVERBS, "quirks/event-from-before-a-reset",
               test_event_from_before_a_reset);
    plain_test(IBVERBS, "quirks/last-wqe", test_last_wqe_from_the_host);
}
