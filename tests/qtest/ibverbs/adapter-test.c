/*
 * What only a host adapter has: its addresses, limits, failures and objects.
 *
 * These change the host's network, so they run in a guest that plays the host.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include "crowd.h"
#include "tests.h"

static char *shell(const char *script)
{
    const char *argv[] = { "/bin/sh", "-ec", script, NULL };
    char *output;
    int status;

    g_assert_true(g_spawn_sync(NULL, (char **)argv, NULL, 0, NULL, NULL,
                               &output, NULL, &status, NULL));
    g_assert_cmpint(status, ==, 0);
    return output;
}

static uint64_t host_packets(void)
{
    g_autofree char *count = shell("cat /sys/class/infiniband/$PVRDMA_IBDEV/"
                                   "ports/1/hw_counters/sent_pkts");

    return g_ascii_strtoull(count, NULL, 10);
}

static void test_host_carries_it(Pair *p)
{
    uint64_t on_host = host_packets(), own = counter(p->one, "tx-packets");

    PAIR(p);
    POST(p->a, RDMA_WRITE, .length = 64 * KiB);
    EXPECT(p->a, 0, SUCCESS);
    AWAIT(p->m, host_packets() >= on_host + 64);
    g_assert_cmpuint(counter(p->one, "tx-packets"), ==, own);

    PAIR(p, .type = RDMA_QP_UD);
    assert_traffic(p->a, p->b);
    g_assert_cmpuint(counter(p->one, "tx-packets"), ==,
                     own + (p->datapath == MAPPED));
}

static void test_host_limits(Pair *p)
{
    PvrdmaCaps *caps = &p->one->dsr->caps;
    g_autofree char *max_srq = shell("ibv_devinfo -v -d $PVRDMA_IBDEV | "
                                     "sed -n 's/.*max_srq:\\s*//p'");

    g_assert_cmpuint(caps->max_srq, ==, MIN(atoi(max_srq), 1024));
    PAIR(p, .depth = caps->max_qp_wr, .cq_depth = 4, .max_sge = caps->max_sge);
    assert_traffic(p->a, p->b);
    p->one->dsr->driver_version = 19;
    g_assert_true(device_offer_region(p->one));
}

static void test_gid_map(Pair *p)
{
    g_autofree char *said = qtest_hmp(p->m->qts, "qom-set rdma1 gid-map x=y");

    g_assert_nonnull(strstr(said, "'x=y' is not GUEST[/BITS]=HOST"));
    /* No host has the address that the longest prefix leads to. */
    device_set(p->one, "gid-map", "10.0.0.0/8=10.77.0.1;10.77.0.2/31=10.77.0.9;"
               "10.77.0.0/31=10.77.0.1;fd10::/16=10.77.0.1");
    p->a = ENDPOINT(p->one);
    p->a->peer = ENDPOINT(p->two);
    command_ok(p->one, transition(p->a, RDMA_QPS_INIT, &(Path) {}));
    g_assert_null(command(p->one, transition(p->a, RDMA_QPS_RTR, &(Path) {})));
    PAIR_BY(p, .gid_kind = GID_IPV6);
    assert_traffic(p->a, p->b);

    device_set(p->one, "gid-map", ";");
    PAIR(p);
    assert_traffic(p->a, p->b);
}

/* The cache of 256 handles fills while earlier datagrams still use them. */
static void test_many_datagram_addresses(void)
{
    enum { COUNT = 300 };
    Pair p = pair_start(NATIVE, with_log(" -trace verbs_handles_full"));

    PAIR(&p, .type = RDMA_QP_UD, .depth = 512);
    for (int i = 0; i < COUNT; i++) {
        PvrdmaSendHeader *wqe = POST(p.a, SEND, .id = i, .no_doorbell = true);

        wqe->wr.ud.av.hop_limit = 1 + i % 200;
        wqe->wr.ud.av.dgid[15] = 1 + i / 200;
        RECV(p.b, .id = i, .length = 100, .no_doorbell = i < COUNT - 1);
    }
    doorbell_sq(p.a);
    for (int i = 0; i < COUNT; i++) {
        EXPECT(p.a, i, SUCCESS);
        EXPECT(p.b, i, SUCCESS);
    }
    machine_stop(p.m);
    g_assert_cmpint(log_count("verbs_handles_full"), ==, 1);
}

/* A QP that drains completes just those sends that the host has been given. */
static void test_receives_leave_room_for_sends(Pair *p)
{
    enum { SENDS = 32 };

    PAIR(p, .depth = SENDS);
    crowd_of_receiving_qps(p->a, 16, 4096);
    for (int i = 0; i < SENDS; i++) {
        POST(p->a, SEND, .id = i);
    }
    endpoint_move(p->a, RDMA_QPS_SQD);
    for (int i = 0; i < SENDS; i++) {
        RECV(p->b);
        EXPECT(p->a, i, SUCCESS);
    }
}

/* rxe never says that it has flushed, so it gets all the time that we allow. */
static void test_last_wqe_waits_for_the_host(Pair *p)
{
    int64_t start_us;

    PAIR(p, .srq = true);
    start_us = g_get_monotonic_time();
    endpoint_move(p->a, RDMA_QPS_ERR);
    expect_event(p->one, RDMA_EVENT_QP_LAST_WQE_REACHED, p->a->handle);
    g_assert_cmpint(g_get_monotonic_time() - start_us, >=, 99 * 1000);
}

static void test_no_windows_unasked(void)
{
    Pair p = pair_start(MAPPED, with_log(",memory-windows=auto"));

    g_assert_cmpuint(p.one->dsr->caps.max_fast_reg_pages, ==, 0);
    PAIR(&p, .kernel = true);
    REFUSED(p.one, CREATE_MR, .create_mr = {
        .pd = p.a->pd, .type = PVRDMA_MR_FAST, .num_pages = 1,
    });
    RECV(p.b);
    POST(p.a, SEND_WITH_INV, .key = 0x80000100);
    EXPECT(p.a, 0, LOC_QP_OP_ERR);
    expect_no_cqe(p.b);
    machine_stop(p.m);
    g_assert_cmpint(log_count("set memory-windows=on if you trust"), ==, 2);
}

static void test_ram_is_pinned_before_a_doorbell(void)
{
    Pair p = pair_start(MAPPED, "");

    PAIR(&p);
    g_assert_cmpuint(machine_status(p.m, "VmPin") * KiB, <, p.m->ram_size);
    PAIR(&p, .kernel = true);
    g_assert_cmpuint(machine_status(p.m, "VmPin") * KiB, >, p.m->ram_size);
    assert_traffic(p.a, p.b);
    machine_stop(p.m);
}

static void test_unplugged_dimm(void)
{
    enum { ACPI_SLOT = 0xa00, ACPI_FLAGS = 0xa14, EJECT = 8 };
    Pair p = pair_start(MAPPED, " -m 32M,slots=1,maxmem=1G");

    g_free(qtest_hmp(p.m->qts, "object_add memory-backend-memfd,id=more,"
                     "size=16M"));
    qtest_qmp_device_add(p.m->qts, "pc-dimm", "dimm", "{'memdev': 'more'}");
    /* Each of the two devices pins it. */
    PAIR(&p, .kernel = true);
    g_assert_cmpuint(machine_status(p.m, "VmPin") * KiB, >=, 2 * 48 * MiB);
    g_assert_cmpuint(machine_status(p.m, "RssShmem") * KiB, >, 44 * MiB);
    qtest_qmp_device_del_send(p.m->qts, "dimm");
    qtest_outl(p.m->qts, ACPI_SLOT, 0);
    qtest_outb(p.m->qts, ACPI_FLAGS, EJECT);
    qtest_qmp_eventwait(p.m->qts, "DEVICE_DELETED");
    g_assert_cmpuint(machine_status(p.m, "VmPin") * KiB, <, 2 * 40 * MiB);
    qtest_qmp_assert_success(p.m->qts, "{'execute': 'object-del', "
                             "'arguments': {'id': 'more'}}");
    AWAIT(p.m, machine_status(p.m, "RssShmem") * KiB < 40 * MiB);
    assert_traffic(p.a, p.b);
    machine_stop(p.m);
}

/* A receive for datagrams has room to spare, which would hide a long SEND. */
static void test_srq_of_both_types(Pair *p)
{
    Endpoint *ud = ENDPOINT(p->two, .type = RDMA_QP_UD, .srq = true);

    RECV(ud, .length = 100);
    g_assert_null(command(p->two, qp_command(&(Endpoint) {
        .m = p->m, .pd = ud->pd, .cq = ud->cq, .srq = ud->srq,
    }, &(EndpointOptions) {})));
    g_assert_true(info_has(p->two, "receives that were posted for datagrams"));

    ud = ENDPOINT(p->two, .type = RDMA_QP_UD, .srq = true);
    p->a = ENDPOINT(p->one);
    p->b = ENDPOINT(p->two, .beside = ud);
    CONNECT(p->a, p->b);
    RECV(p->b, .length = 100);
    POST(p->a, SEND, .length = 101);
    g_assert_cmpuint(await_cqe(p->a).status, !=, PVRDMA_WC_SUCCESS);
}

static void test_path_mtu_above_the_port(void)
{
    Pair p;

    g_free(shell("ip link add narrow mtu 1500 type dummy; "
                 "ip link set narrow up; "
                 "ip address add 10.79.0.1/24 dev narrow; "
                 "rdma link add narrow type rxe netdev narrow"));
    p = pair_start(MAPPED, with_log(",ibdev=narrow"));
    PAIR_BY(&p, .mtu = 1024);
    assert_traffic(p.a, p.b);
    endpoint_move(p.a, RDMA_QPS_RESET);
    command_ok(p.one, transition(p.a, RDMA_QPS_INIT, &(Path) {}));
    g_assert_null(command(p.one, transition(p.a, RDMA_QPS_RTR,
                                            &(Path) { .mtu = 2048 })));
    machine_stop(p.m);
    g_assert_cmpint(log_count("path MTU 2048, but the port has 1024"), ==, 1);
    g_free(shell("rdma link delete narrow; ip link delete narrow"));
}

static void test_gibibyte(Pair *p)
{
    PvrdmaCommand *cmd;
    Mr mr;

    PAIR(p);
    cmd = huge_mr_command(p->b, GiB);
    mr = mr_create(p->b, cmd, NULL);
    fill(p->a->data, 3 * PAGE, 1);
    POST(p->a, RDMA_WRITE, .length = 3 * PAGE, .remote = &mr,
         .remote_offset = GiB - 3 * PAGE);
    POST(p->a, RDMA_READ, .offset = 4 * PAGE, .length = 3 * PAGE, .remote = &mr,
         .remote_offset = GiB - 3 * PAGE);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->a, 0, SUCCESS);
    assert_filled(p->a->data + 4 * PAGE, 3 * PAGE, 1);
}

static void test_objects_are_released(void)
{
    g_autofree char *none = shell("rdma resource show");
    Pair p = pair_start(MAPPED, "");
    g_autofree char *idle = shell("rdma resource show");
    g_autofree char *busy = NULL, *reset = NULL, *gone = NULL;
    Mr mr;

    PAIR(&p, .srq = true);
    PAIR(&p, .kernel = true);
    mr = fast_mr_new(p.a, 2);
    mr.data = p.a->data;
    post_fast_reg(p.a, &mr, 2 * PAGE, RDMA_ACCESS_ALL);
    POST(p.a, SEND, .length = 8);
    EXPECT(p.a, mr.key, SUCCESS);
    busy = shell("rdma resource show");
    g_assert_cmpstr(busy, !=, idle);

    pair_reset(&p);
    reset = shell("rdma resource show");
    g_assert_cmpstr(reset, ==, idle);
    PAIR(&p);
    machine_stop(p.m);
    gone = shell("rdma resource show");
    g_assert_cmpstr(gone, ==, none);
}

static void test_migration_is_blocked(Pair *p)
{
    g_autofree char *said = qtest_hmp(p->m->qts, "migrate exec:cat");

    g_assert_nonnull(strstr(said, "connections are in the host's adapter"));
}

static void expect_port(Device *dev, RdmaEvent event, int state)
{
    expect_event(dev, event, RDMA_PORT);
    g_assert_cmpuint(port_state(dev), ==, state);
}

static void test_port_events(void)
{
    Pair p;

    g_free(shell("ip link add flap type dummy; ip link set flap up; "
                 "ip address add 10.78.0.1/24 dev flap; "
                 "rdma link add spare type rxe netdev flap"));
    p = pair_start(MAPPED, ",ibdev=spare");
    g_free(shell("ip link set flap down"));
    expect_port(p.one, RDMA_EVENT_PORT_ERR, PVRDMA_PORT_DOWN);
    g_free(shell("ip link set flap up"));
    expect_port(p.one, RDMA_EVENT_PORT_ACTIVE, PVRDMA_PORT_ACTIVE);
    g_free(qtest_hmp(p.m->qts, "set_link net1 off"));
    g_assert_cmpuint(port_state(p.one), ==, PVRDMA_PORT_DOWN);
    g_free(qtest_hmp(p.m->qts, "set_link net1 on"));
    PAIR(&p);
    assert_traffic(p.a, p.b);

    RECV(p.a, .id = 2);
    POST(p.a, SEND, .id = 1);
    /* The removal ends only when QEMU has closed the device. */
    g_free(shell("rdma link delete spare >/dev/null &"));
    expect_port(p.one, RDMA_EVENT_PORT_ERR, PVRDMA_PORT_DOWN);
    expect_event(p.one, RDMA_EVENT_DEVICE_FATAL, RDMA_PORT);
    EXPECT(p.a, 1, WR_FLUSH_ERR);
    EXPECT(p.a, 2, WR_FLUSH_ERR);
    POST(p.a, SEND, .id = 3);
    EXPECT(p.a, 3, WR_FLUSH_ERR);
    g_assert_null(command(p.one, mr_command(p.a, p.a->data, PAGE, 0)));
    pair_reset(&p);
    machine_stop(p.m);
    g_free(shell("ip link delete flap"));
}

/* The guest is refused each time, and the operator told once. */
static void assert_limit_is_named(const char *limit, size_t mr_size)
{
    Pair p = pair_start(MAPPED, with_log(""));

    PAIR(&p);
    for (int i = 0; i < 2; i++) {
        g_assert_null(command(p.one, huge_mr_command(p.a, mr_size)));
    }
    assert_traffic(p.a, p.b);
    machine_stop(p.m);
    g_assert_cmpint(log_count(limit), ==, 1);
}

static void test_memlock_limit(void)
{
    struct rlimit usual;

    /* Or root's QEMU would be exempt */
    g_assert_no_errno(prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK));
    getrlimit(RLIMIT_MEMLOCK, &usual);
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit) { MiB, usual.rlim_max });
    assert_limit_is_named("memlock limit of 1024 KiB", 4 * MiB);
    setrlimit(RLIMIT_MEMLOCK, &usual);
}

static void test_mapping_limit(void)
{
    g_autofree char *usual = shell("sysctl -n vm.max_map_count");
    g_autofree char *restore = g_strconcat("sysctl vm.max_map_count=", usual,
                                           NULL);

    g_free(shell("sysctl vm.max_map_count=2000"));
    assert_limit_is_named("vm.max_map_count", GiB);
    g_free(shell(restore));
}

TESTS(adapter_tests)
{
    pair_test(IBVERBS, "host-carries-it", test_host_carries_it);
    pair_test(MAPPED, "host-limits", test_host_limits);
    pair_test(MAPPED, "gid-map", test_gid_map);
    plain_test(IBVERBS, "adapter/many-datagram-addresses",
               test_many_datagram_addresses);
    pair_test(MAPPED, "receives-leave-room-for-sends",
              test_receives_leave_room_for_sends);
    pair_test(MAPPED, "last-wqe-waits-for-the-host",
              test_last_wqe_waits_for_the_host);
    plain_test(IBVERBS, "adapter/no-windows-unasked", test_no_windows_unasked);
    plain_test(IBVERBS, "adapter/ram-is-pinned-before-a-doorbell",
               test_ram_is_pinned_before_a_doorbell);
    plain_test(IBVERBS, "adapter/unplugged-dimm", test_unplugged_dimm);
    pair_test(NATIVE, "srq-of-both-types", test_srq_of_both_types);
    plain_test(IBVERBS, "adapter/path-mtu-above-the-port",
               test_path_mtu_above_the_port);
    pair_test(MAPPED | LOOPBACK, "gibibyte", test_gibibyte);
    pair_test(MAPPED, "migration-is-blocked", test_migration_is_blocked);
    plain_test(IBVERBS, "adapter/objects-are-released",
               test_objects_are_released);
    plain_test(IBVERBS, "adapter/port-events", test_port_events);
    plain_test(IBVERBS, "adapter/memlock-limit", test_memlock_limit);
    plain_test(IBVERBS, "adapter/mapping-limit", test_mapping_limit);
}
