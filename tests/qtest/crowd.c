/*
 * Very many objects or requests, for tests and benchmarks of the limits
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "crowd.h"

/* It waits for no answer but qtest's own, as there are so many. */
static void command_unchecked(Device *dev, const PvrdmaCommand *cmd)
{
    *dev->command = *cmd;
    qtest_writel(dev->m->qts, dev->regs + PVRDMA_REG_REQUEST, 0);
    g_assert_true(take_interrupt(dev, PVRDMA_VECTOR_RESPONSE));
}

void crowd_of_mrs(End *end, int pds, int mrs)
{
    PvrdmaCommand *create = mr_command(end, end->data, PAGE, 0);

    for (int pd = 0; pd < pds; pd++) {
        create->create_mr.pd = pd_new(end->dev, end->context);
        for (int i = 0; i < mrs / pds; i++) {
            command_unchecked(end->dev, create);
        }
    }
}

/*
 * A receive of all zeroes is a good one, so the rings' entries can all be one
 * page. Only the page with the indices is each QP's own.
 */
uint32_t *crowd_of_receiving_qps(End *end, int qps, uint32_t depth)
{
    const uint32_t stride = 32, num_pages = 2 + depth * stride / PAGE;
    g_autofree uint64_t *pages = g_new(uint64_t, num_pages);
    uint64_t zeroes = gpa(end->m, ram_alloc(end->m, PAGE));
    uint32_t *indices = NULL;
    End qp = *end;
    PvrdmaCommand *create = qp_command(&qp, &(EndOptions) {});

    create->create_qp.sizes = (PvrdmaQpSizes) { 1, depth, 1, 1 };
    create->create_qp.send_pages = 1;
    create->create_qp.num_pages = num_pages;
    for (uint32_t i = 1; i < num_pages; i++) {
        pages[i] = zeroes;
    }
    while (qps--) {
        uint8_t *header = ram_alloc(end->m, PAGE);

        indices = (uint32_t *)(header + PVRDMA_RING_RX);
        pages[0] = gpa(end->m, header);
        create->create_qp.directory = directory_of(end->m, pages, num_pages);
        qp.handle = command_ok(end->dev, create)->qp.handle;
        command_ok(end->dev, transition(&qp, RDMA_QPS_INIT, &(Path) {}));
        indices[TAIL] = depth;
        ring_rq(&qp);
    }
    return indices;
}

void crowd_of_inline_writes(End *end)
{
    for (uint32_t i = 0; i < end->sq.depth; i++) {
        POST(end, RDMA_WRITE, .id = i, .length = RDMA_MAX_INLINE,
             .flags = PVRDMA_SEND_INLINE, .unsignaled = i < end->sq.depth - 1,
             .no_doorbell = true);
    }
}
