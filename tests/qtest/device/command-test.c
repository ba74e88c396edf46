/*
 * Set-up, interrupts, and every command with its refusals
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "standard-headers/linux/pci_regs.h"
#include "tests.h"

#define EITHER_BACKEND (LOOPBACK | MAPPED)

static void test_capabilities(void)
{
    Pair p = pair_start(LOOPBACK, ",dev-caps-max-qp=11,dev-caps-max-cq=12,"
                        "dev-caps-max-mr=13,dev-caps-max-pd=14,"
                        "dev-caps-max-ah=15,dev-caps-max-srq=16,"
                        "dev-caps-qp-rd-atom=17,dev-caps-max-sge=7,"
                        "dev-caps-max-qp-init-rd-atom=18,"
                        "dev-caps-max-mr-size=19M");
    const uint8_t guid[] = { 0x50, 0x54, 0, 0xff, 0xfe, 0x10, 0, 1 };
    PvrdmaCaps *caps = &p.one->dsr->caps;

    g_assert_cmpuint(reg_read(p.one, PVRDMA_REG_VERSION), ==, 20);
    g_assert_cmphex(reg_read(p.one, PVRDMA_REG_MACL), ==, 0x10005452);
    g_assert_cmphex(reg_read(p.one, PVRDMA_REG_MACH), ==, 0x0100);
    g_assert_cmpmem(caps->node_guid, 8, guid, 8);
    g_assert_cmpuint(caps->max_qp, ==, 11);
    g_assert_cmpuint(caps->max_cq, ==, 12);
    g_assert_cmpuint(caps->max_mr, ==, 13);
    g_assert_cmpuint(caps->max_pd, ==, 14);
    g_assert_cmpuint(caps->max_ah, ==, 15);
    g_assert_cmpuint(caps->max_srq, ==, 16);
    g_assert_cmpuint(caps->max_qp_rd_atom, ==, 17);
    g_assert_cmpuint(caps->max_qp_init_rd_atom, ==, 18);
    g_assert_cmpuint(caps->max_mr_size, ==, 19 * MiB);
    g_assert_cmpuint(caps->max_sge, ==, 4);
    g_assert_cmpuint(caps->gid_types, ==, PVRDMA_GID_ROCE_V2);
    machine_stop(p.m);
}

/* The table takes `room` more, and one again after a destroy. */
static void assert_limit(Device *dev, const PvrdmaCommand *create, int room,
                         uint32_t destroy)
{
    PvrdmaCommand undo = { .code = destroy };

    while (room--) {
        PvrdmaReply *reply = command_ok(dev, create);

        undo.handle = destroy == PVRDMA_CMD_DESTROY_QP ? reply->qp.handle
                                                       : reply->handle;
    }
    g_assert_null(command(dev, create));
    command_ok(dev, &undo);
    command_ok(dev, create);
}

static void test_limits(void)
{
    Pair p = pair_start(LOOPBACK, ",dev-caps-max-qp=5,dev-caps-max-cq=4,"
                        "dev-caps-max-mr=6,dev-caps-max-pd=3,"
                        "dev-caps-max-srq=2,dev-caps-max-mr-size=64K,"
                        "max-registered=132K,dev-caps-qp-rd-atom=3,"
                        "dev-caps-max-qp-init-rd-atom=2");
    Endpoint *ep = ENDPOINT(p.one);
    Srq srq;
    Cq cq;

    g_assert_null(command(p.one, mr_command(ep, ep->data, 64 * KiB + 1, 0)));
    assert_limit(p.one, mr_command(ep, ep->data, 32 * KiB, 0), 2,
                 PVRDMA_CMD_DESTROY_MR);
    assert_limit(p.one, mr_command(ep, ep->data, 0, 0), 3,
                 PVRDMA_CMD_DESTROY_MR);
    assert_limit(p.one, CMD(CREATE_PD), 2, PVRDMA_CMD_DESTROY_PD);
    assert_limit(p.one, cq_command(p.one, KERNEL, 4, &cq), 3,
                 PVRDMA_CMD_DESTROY_CQ);
    assert_limit(p.one, srq_command(ep, 4, &srq), 2, PVRDMA_CMD_DESTROY_SRQ);
    /* One QP is kept for the GSI. */
    assert_limit(p.one, qp_command(ep, &(EndpointOptions) {}), 3,
                 PVRDMA_CMD_DESTROY_QP);

    ep->peer = ep;
    command_ok(p.one, transition(ep, RDMA_QPS_INIT, &(Path) {}));
    for (int depth = 3; depth >= 2; depth--) {
        RdmaQpState state = depth == 3 ? RDMA_QPS_RTR : RDMA_QPS_RTS;

        g_assert_null(command(p.one, transition(
            ep, state, &(Path) { .rd_atomic = depth + 1 })));
        command_ok(p.one, transition(ep, state,
                                     &(Path) { .rd_atomic = depth }));
    }
    machine_stop(p.m);
}

static void test_older_drivers(Pair *p)
{
    p->one->dsr->driver_version = 17;
    g_assert_cmpuint(device_offer_region(p->one), !=, 0);
    for (int version = 18; version <= 21; version++) {
        p->one->dsr->driver_version = version;
        /* Before 19, the high half of the field means something else. */
        p->one->dsr->uar_frame = deposit64(p->one->dsr->uar_frame, 32, 32,
                                           version == 18);
        device_activate(p->one);
        PAIR(p);
        assert_traffic(p->a, p->b);
        g_assert_cmpuint(ENDPOINT(p->one, .type = RDMA_QP_GSI,
                                  .kernel = true)->qpn, ==, 1);
    }
}

static void test_interrupt_mask(Pair *p)
{
    reg_write(p->one, PVRDMA_REG_IMR, UINT32_MAX);
    g_assert_cmphex(reg_read(p->one, PVRDMA_REG_IMR), ==, UINT32_MAX);
    *p->one->command = *CMD(CREATE_PD, .cookie = 0x1122334455667788);
    g_assert_cmpuint(reg_write(p->one, PVRDMA_REG_REQUEST, 0), ==, 0);
    g_assert_cmphex(p->one->reply->cookie, ==, 0x1122334455667788);
    g_assert_false(take_interrupt(p->one, PVRDMA_VECTOR_RESPONSE));
    reg_write(p->one, PVRDMA_REG_IMR, 0);
    g_assert_true(take_interrupt(p->one, PVRDMA_VECTOR_RESPONSE));
}

static void test_interrupt_pin(Pair *p)
{
    const uint32_t asserted = PCI_STATUS_INTERRUPT << 16;

    device_config_write(p->one, 1, MSIX_CAPABILITY, 0);
    *p->one->command = *CMD(CREATE_PD);
    reg_write(p->one, PVRDMA_REG_REQUEST, 0);
    g_assert_true(device_config_read(p->one, PCI_COMMAND) & asserted);
    g_assert_cmphex(reg_read(p->one, PVRDMA_REG_ICR), ==, 1);
    g_assert_false(device_config_read(p->one, PCI_COMMAND) & asserted);
    g_assert_cmphex(reg_read(p->one, PVRDMA_REG_ICR), ==, 0);
}

static void test_port(Pair *p)
{
    PvrdmaPortAttr port = DO(p->one, QUERY_PORT, .query.port = 1)->port;

    g_assert_cmpuint(port.state, ==, PVRDMA_PORT_ACTIVE);
    g_assert_cmpuint(ib_mtu_bytes(port.active_mtu), ==, 4096);
    g_assert_cmpuint(port.gid_tbl_len, ==, RDMA_MAX_GIDS);
    g_assert_cmphex(DO(p->one, QUERY_PKEY, .query.port = 1)->pkey, ==, 0xffff);
    REFUSED(p->one, QUERY_PORT, .query.port = 2);
    REFUSED(p->one, QUERY_PKEY, .query.port = 0);
    REFUSED(p->one, QUERY_PKEY, .query = { 1, 1 });
    REFUSED(p->one, RESIZE_CQ, .handle = ENDPOINT(p->one)->cq->handle);
    REFUSED(p->one, _MAX);
}

static void test_gids(Pair *p)
{
    REFUSED(p->one, CREATE_BIND, .bind = { {}, 64, { 1 }, PVRDMA_GID_ROCE_V2 });
    REFUSED(p->one, CREATE_BIND, .bind = { {}, 5, {}, PVRDMA_GID_ROCE_V2 });
    REFUSED(p->one, CREATE_BIND, .bind = { {}, 5, { 1 }, 1 });
    REFUSED(p->one, DESTROY_BIND, .handle = 5);
    REFUSED(p->one, DESTROY_BIND, .handle = UINT32_MAX);
    DO(p->one, CREATE_BIND, .bind = { {}, 63, { 1 }, PVRDMA_GID_ROCE_V2 });
    g_assert_true(info_has(p->one, "gid 63: 100::"));
    DO(p->one, DESTROY_BIND, .handle = 63);
    g_assert_false(info_has(p->one, "gid 63"));
}

static void test_contexts(Pair *p)
{
    uint64_t first = p->one->uar / PAGE;
    Endpoint *ep = ENDPOINT(p->one, .srq = true);

    REFUSED(p->one, CREATE_CONTEXT, .uar_frame = first);
    REFUSED(p->one, CREATE_CONTEXT, .uar_frame = first - 1);
    REFUSED(p->one, CREATE_CONTEXT, .uar_frame = first + 512);
    REFUSED(p->one, DESTROY_CONTEXT, .handle = KERNEL);
    REFUSED(p->one, DESTROY_CONTEXT, .handle = 7);
    REFUSED(p->one, CREATE_PD, .handle = 7);
    REFUSED(p->one, CREATE_PD, .handle = UINT32_MAX);

    /* A page that is asked for again has been abandoned, with all it had. */
    DO(p->one, CREATE_CONTEXT, .uar_frame = first + ep->context);
    assert_no_objects(p->one);
    DO(p->one, DESTROY_CONTEXT, .handle = ENDPOINT(p->one)->context);
    assert_no_objects(p->one);
}

/* The command is good, but not with this one field changed. */
#define REFUSED_WITH(dev, good, change)         \
    do {                                        \
        PvrdmaCommand cmd = *(good);            \
                                                \
        cmd.change;                             \
        g_assert_null(command(dev, &cmd));      \
    } while (0)

static void test_mr_refusals(Pair *p)
{
    Endpoint *ep = ENDPOINT(p->one);
    PvrdmaCommand *good = mr_command(ep, ep->data, 2 * PAGE, 0);
    uint64_t odd = gpa(p->m, ep->data) + 8;

    REFUSED_WITH(p->one, good, create_mr.pd = 99);
    REFUSED_WITH(p->one, good, create_mr.type = 3);
    REFUSED_WITH(p->one, good, create_mr.type = PVRDMA_MR_DMA);
    REFUSED_WITH(p->one, good, create_mr.type = PVRDMA_MR_FAST);
    REFUSED_WITH(p->one, good, create_mr.num_pages = 0);
    REFUSED_WITH(p->one, good, create_mr.num_pages = 1);
    REFUSED_WITH(p->one, good, create_mr.num_pages = 512 * 512 + 1);
    REFUSED_WITH(p->one, good, create_mr.num_pages = 1 << 29);
    REFUSED_WITH(p->one, good, create_mr.start++);
    REFUSED_WITH(p->one, good, create_mr.start = -PAGE);
    REFUSED_WITH(p->one, good, create_mr.length = UINT64_MAX);
    REFUSED_WITH(p->one, good, create_mr.directory = NOT_RAM);
    REFUSED_WITH(p->one, good, create_mr.directory = -4);
    REFUSED_WITH(p->one, good, create_mr.directory =
                 directory_of(p->m, (uint64_t[]) { odd, odd }, 2));
    REFUSED_WITH(p->one, good, create_mr.access = RDMA_ACCESS_REMOTE_WRITE);
    command_ok(p->one, good);

    ep = ENDPOINT(p->one, .kernel = true);
    REFUSED(p->one, CREATE_MR, .create_mr = {
        .pd = ep->pd, .type = PVRDMA_MR_DMA, .access = RDMA_ACCESS_ALL,
    });
    REFUSED(p->one, CREATE_MR, .create_mr = {
        .pd = ep->pd, .type = PVRDMA_MR_FAST, .num_pages = 129,
    });
    g_assert_cmpuint(device_usage(p->one, "mr"), ==, 3);
}

static void test_cq_refusals(Pair *p)
{
    Cq cq;
    PvrdmaCommand *good = cq_command(p->one, KERNEL, 128, &cq);

    REFUSED_WITH(p->one, good, create_cq.context = 7);
    REFUSED_WITH(p->one, good, create_cq.depth = 0);
    REFUSED_WITH(p->one, good, create_cq.depth = 100);
    REFUSED_WITH(p->one, good, create_cq.depth = 256);
    REFUSED_WITH(p->one, good, create_cq.depth = 1 << 26);
    REFUSED_WITH(p->one, good, create_cq.num_pages = 0);
    REFUSED_WITH(p->one, good, create_cq.num_pages = UINT32_MAX);
    REFUSED_WITH(p->one, good, create_cq.directory = NOT_RAM);
    assert_no_objects(p->one);
    g_assert_cmpuint(command_ok(p->one, good)->cq.depth, ==, 128);
}

static void test_srq_commands(Pair *p)
{
    Srq srq;
    PvrdmaCommand *good = srq_command(ENDPOINT(p->one), 8, &srq);
    PvrdmaSrqAttr attr;
    uint32_t handle;

    REFUSED_WITH(p->one, good, create_srq.pd = 99);
    REFUSED_WITH(p->one, good, create_srq.attr.max_wr = 7);
    REFUSED_WITH(p->one, good, create_srq.attr.max_wr = 1 << 15);
    REFUSED_WITH(p->one, good, create_srq.attr.max_sge = 17);
    REFUSED_WITH(p->one, good, create_srq.num_pages = 1);
    handle = command_ok(p->one, good)->handle;

    good = CMD(MODIFY_SRQ,
               .modify_srq = { handle, PVRDMA_SRQ_ATTR_LIMIT, { .limit = 5 } });
    REFUSED_WITH(p->one, good, modify_srq.handle++);
    REFUSED_WITH(p->one, good, modify_srq.mask = 1);
    REFUSED_WITH(p->one, good, modify_srq.attr.limit = 9);
    command_ok(p->one, good);
    attr = DO(p->one, QUERY_SRQ, .handle = handle)->srq_attr;
    g_assert_cmpuint(attr.max_wr, ==, 8);
    g_assert_cmpuint(attr.max_sge, ==, 2);
    g_assert_cmpuint(attr.limit, ==, 5);
    DO(p->one, DESTROY_SRQ, .handle = handle);
    REFUSED(p->one, QUERY_SRQ, .handle = handle);
}

static void test_qp_refusals(Pair *p)
{
    Endpoint *ep = ENDPOINT(p->one), *other = ENDPOINT(p->one, .srq = true);
    PvrdmaCommand *good = qp_command(ep, &(EndpointOptions) {});

    REFUSED_WITH(p->one, good, create_qp.pd = 99);
    REFUSED_WITH(p->one, good, create_qp.pd = other->pd);
    REFUSED_WITH(p->one, good, create_qp.send_cq = 99);
    REFUSED_WITH(p->one, good, create_qp.send_cq = other->cq->handle);
    REFUSED_WITH(p->one, good, create_qp.recv_cq = other->cq->handle);
    good->create_qp.srq = other->srq->handle;
    REFUSED_WITH(p->one, good, create_qp.has_srq = true);
    REFUSED_WITH(p->one, good, create_qp.type = 3);
    REFUSED_WITH(p->one, good, create_qp.type = RDMA_QP_GSI);
    REFUSED_WITH(p->one, good, create_qp.sizes.max_send_wr = 0);
    REFUSED_WITH(p->one, good, create_qp.sizes.max_recv_wr = 1 << 31);
    REFUSED_WITH(p->one, good, create_qp.sizes.max_recv_wr = 1024);
    REFUSED_WITH(p->one, good, create_qp.sizes.max_send_sge = 17);
    REFUSED_WITH(p->one, good, create_qp.sizes.max_recv_sge = 1 << 28);
    REFUSED_WITH(p->one, good, create_qp.send_pages = UINT16_MAX);
    REFUSED_WITH(p->one, good, create_qp.num_pages = 0);
    g_assert_cmpuint(device_usage(p->one, "qp"), ==, 2);
    command_ok(p->one, good);

    ep = ENDPOINT(p->one, .type = RDMA_QP_GSI, .kernel = true);
    g_assert_null(command(p->one, qp_command(
        ep, &(EndpointOptions) { .type = RDMA_QP_GSI })));
}

static void test_attribute_refusals(Pair *p)
{
    Endpoint *ep = ENDPOINT(p->one);
    PvrdmaCommand *step[RDMA_QPS_RTS + 1];

    ep->peer = ENDPOINT(p->two);
    for (RdmaQpState to = RDMA_QPS_INIT; to <= RDMA_QPS_RTS; to++) {
        step[to] = transition(ep, to, &(Path) { .psn = 0xab123456 });
    }
#define ATTR_REFUSED(state, change) \
    REFUSED_WITH(p->one, step[RDMA_QPS_##state], modify_qp.change)

    ATTR_REFUSED(INIT, handle = 99);
    ATTR_REFUSED(INIT, attr.state = 7);
    ATTR_REFUSED(INIT, attr.port = 2);
    ATTR_REFUSED(INIT, attr.pkey_index = 1);
    ATTR_REFUSED(INIT, mask &= ~RDMA_ATTR_ACCESS);
    ATTR_REFUSED(INIT, mask |= RDMA_ATTR_QKEY);
    command_ok(p->one, step[RDMA_QPS_INIT]);
    ATTR_REFUSED(RTR, attr.path_mtu = 0);
    ATTR_REFUSED(RTR, attr.path_mtu = 6);
    ATTR_REFUSED(RTR, attr.dest_qpn = 1 << 24);
    ATTR_REFUSED(RTR, attr.min_rnr_timer = 32);
    ATTR_REFUSED(RTR, attr.path.sgid_index = GID_IPV6);
    ATTR_REFUSED(RTR, attr.path.sgid_index = 255);
    g_assert_cmpint(endpoint_state(ep), ==, RDMA_QPS_INIT);
    command_ok(p->one, step[RDMA_QPS_RTR]);
    ATTR_REFUSED(RTS, attr.timeout = 32);
    ATTR_REFUSED(RTS, attr.retry_cnt = 8);
    ATTR_REFUSED(RTS, attr.rnr_retry = 8);
    command_ok(p->one, step[RDMA_QPS_RTS]);
}

static void test_query_qp(Pair *p)
{
    RdmaGid peer = device_gid(p->two->number, GID_IPV4);
    PvrdmaQpAttr attr;

    PAIR_BY(p, .psn = 77, .mtu = 512, .timeout = 17, .retry_cnt = 3,
            .rnr_retry = 4, .rd_atomic = 8);
    attr = DO(p->one, QUERY_QP, .handle = p->a->handle)->qp_attr;
    g_assert_cmpuint(attr.sq_psn, ==, 77);
    g_assert_cmpuint(attr.rq_psn, ==, 77);
    g_assert_cmpuint(attr.path_mtu, ==, 2);
    g_assert_cmpuint(attr.timeout, ==, 17);
    g_assert_cmpuint(attr.retry_cnt, ==, 3);
    g_assert_cmpuint(attr.rnr_retry, ==, 4);
    g_assert_cmpuint(attr.max_rd_atomic, ==, 8);
    g_assert_cmpuint(attr.dest_qpn, ==, p->b->qpn);
    g_assert_cmpuint(attr.sizes.max_recv_sge, ==, 4);
    g_assert_cmpmem(attr.path.dgid, 16, &peer, 16);
    REFUSED(p->one, QUERY_QP, .handle = 99);
}

static void test_state_machine(Pair *p)
{
    /* For each state, those that it leads to. No RC QP gets to SQE. */
    static const char *const leads[] = {
        "01", "0126", "036", "0346", "0346", NULL, "06",
    };
    Endpoint *ep = ENDPOINT(p->one);

    ep->peer = ENDPOINT(p->two);
    for (int i = 0; i < RDMA_QPS__MAX * RDMA_QPS__MAX; i++) {
        RdmaQpState from = i / RDMA_QPS__MAX, to = i % RDMA_QPS__MAX;
        const PvrdmaCommand *move = MOVE(ep, to);
        bool allowed = leads[from] && strchr(leads[from], '0' + to);

        if (!leads[from]) {
            continue;
        }
        endpoint_move(ep, RDMA_QPS_RESET);
        for (int state = 1; state <= MIN(from, RDMA_QPS_RTS); state++) {
            command_ok(p->one, transition(ep, state, &(Path) {}));
        }
        if (from > RDMA_QPS_RTS) {
            endpoint_move(ep, from);
        }
        if (to > from && to <= RDMA_QPS_RTS) {
            move = transition(ep, to, &(Path) {});
        }
        g_assert_cmpint(!!command(p->one, move), ==, allowed);
        g_assert_cmpint(endpoint_state(ep), ==, allowed ? to : from);
    }
}

TESTS(command_tests)
{
    plain_test(LOOPBACK, "capabilities", test_capabilities);
    plain_test(LOOPBACK, "limits", test_limits);
    pair_test(LOOPBACK, "older-drivers", test_older_drivers);
    pair_test(LOOPBACK, "interrupt-mask", test_interrupt_mask);
    pair_test(LOOPBACK, "interrupt-pin", test_interrupt_pin);
    pair_test(EITHER_BACKEND, "port", test_port);
    pair_test(EITHER_BACKEND, "gids", test_gids);
    pair_test(EITHER_BACKEND, "contexts", test_contexts);
    pair_test(EITHER_BACKEND, "mr-refusals", test_mr_refusals);
    pair_test(EITHER_BACKEND, "cq-refusals", test_cq_refusals);
    pair_test(EITHER_BACKEND, "srq-commands", test_srq_commands);
    pair_test(EITHER_BACKEND, "qp-refusals", test_qp_refusals);
    pair_test(EITHER_BACKEND, "attribute-refusals", test_attribute_refusals);
    pair_test(EITHER_BACKEND, "query-qp", test_query_qp);
    pair_test(EITHER_BACKEND, "state-machine", test_state_machine);
}
