/*
 * Memory regions, on every datapath: what a key opens, and what it does not
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "tests.h"

/* More than one page table's worth, backwards, and not on a page boundary */
static void test_scattered(Pair *p)
{
    enum { COUNT = 600, LEAD = 100, LENGTH = COUNT * 4096 - 2 * LEAD };
    uint8_t *memory = ram_alloc(p->m, COUNT * PAGE);
    g_autofree uint8_t *joined = g_malloc(COUNT * PAGE);
    uint64_t pages[COUNT];
    PvrdmaCommand *cmd;
    Mr mr;

    PAIR(p, .size = LENGTH);
    for (int i = 0; i < COUNT; i++) {
        pages[i] = gpa(p->m, memory) + (COUNT - 1 - i) * PAGE;
    }
    cmd = mr_command(p->b, memory + LEAD, LENGTH, RDMA_ACCESS_ALL);
    cmd->create_mr.directory = directory_of(p->m, pages, COUNT);
    mr = mr_create(p->b, cmd, NULL);

    fill(p->a->data, LENGTH, 1);
    POST(p->a, RDMA_WRITE, .length = LENGTH, .remote = &mr);
    EXPECT(p->a, 0, SUCCESS);
    for (int i = 0; i < COUNT; i++) {
        memcpy(joined + i * PAGE, ram_at(p->m, pages[i]), PAGE);
    }
    assert_zero(joined, LEAD);
    assert_filled(joined + LEAD, LENGTH, 1);
    assert_zero(joined + LEAD + LENGTH, LEAD);

    memset(p->a->data, 0, LENGTH);
    POST(p->a, RDMA_READ, .length = LENGTH, .remote = &mr);
    EXPECT(p->a, 0, SUCCESS);
    assert_filled(p->a->data, LENGTH, 1);
}

static void test_dma_mr(Pair *p)
{
    PAIR(p, .kernel = true);
    assert_traffic(p->a, p->b);
    POST(p->a, RDMA_WRITE, .length = 8);
    EXPECT(p->a, 0, REM_ACCESS_ERR);
}

/* With its key's low byte changed, over 10000 bytes at an odd address */
static void fast_register(Endpoint *ep, Mr *mr, uint64_t iova, uint32_t access)
{
    mr->data = ram_alloc(ep->m, 4 * PAGE) + 3000;
    mr->iova = iova ? iova + 3000 : gpa(ep->m, mr->data);
    mr->key = (mr->key & ~0xff) | ((mr->key + 0x55) & 0xff);
    post_fast_reg(ep, mr, 10000, access);
    doorbell_sq(ep);
    g_assert_cmpuint(EXPECT(ep, mr->key, SUCCESS).opcode, ==,
                     PVRDMA_WC_FAST_REG_MR);
}

static void assert_writable(Pair *p, const Mr *mr)
{
    fill(p->a->data, 10000, mr->key);
    POST(p->a, RDMA_WRITE, .length = 10000, .remote = mr);
    EXPECT(p->a, 0, SUCCESS);
    assert_filled(mr->data, 10000, mr->key);
}

static void assert_closed(Pair *p, const Mr *mr, int64_t offset)
{
    POST(p->a, RDMA_WRITE, .length = 1, .remote = mr, .remote_offset = offset);
    EXPECT(p->a, 0, REM_ACCESS_ERR);
}

static void test_fast_reg(Pair *p)
{
    Mr mr, stale;

    PAIR(p, .kernel = true);
    mr = fast_mr_new(p->b, 4);
    for (uint64_t iova = 0; iova < 6 * GiB; iova += 2 * GiB) {
        stale = mr;
        fast_register(p->b, &mr, iova, RDMA_ACCESS_ALL);
        assert_writable(p, &mr);

        RECV(p->a, .length = 100);
        POST(p->b, SEND, .num_sge = 1,
             .sges = &(PvrdmaSge) { mr.iova, 100, mr.key });
        POST(p->b, LOCAL_INV, .id = 1, .key = mr.key);
        POST(p->b, LOCAL_INV, .id = 2, .key = mr.key);
        EXPECT(p->b, 0, SUCCESS);
        g_assert_cmpuint(EXPECT(p->b, 1, SUCCESS).opcode, ==,
                         PVRDMA_WC_LOCAL_INV);
        EXPECT(p->b, 2, SUCCESS);
        EXPECT(p->a, 0, SUCCESS);
    }
    g_assert_cmphex(stale.key, !=, mr.key);
    assert_closed(p, &mr, 0);
}

/* As NVMe does: registered, advertised and used with no wait in between */
static void test_fast_reg_chain(Pair *p)
{
    uint8_t *pages = ram_alloc(p->m, 2 * PAGE);
    Mr mr;

    PAIR(p, .kernel = true);
    mr = fast_mr_new(p->a, 1);
    fill(pages, 2 * PAGE, 1);
    for (int i = 0; i < 2; i++) {
        mr = (Mr) { .key = mr.key ^ 1, .iova = GiB, .data = pages + i * PAGE };
        RECV(p->b, .offset = i * PAGE, .length = PAGE);
        post_fast_reg(p->a, &mr, PAGE, 0)->send_flags = 0;
        POST(p->a, SEND, .sges = &(PvrdmaSge) { GiB, PAGE, mr.key },
             .num_sge = 1, .unsignaled = true, .no_doorbell = true);
        POST(p->a, LOCAL_INV, .key = mr.key, .unsignaled = !i,
             .no_doorbell = !i);
    }
    EXPECT(p->a, 0, SUCCESS);
    assert_filled(p->b->data, 2 * PAGE, 1);
}

static void test_send_with_invalidate(Pair *p)
{
    PvrdmaCqe cqe;
    Mr mr;

    PAIR(p, .kernel = true);
    mr = fast_mr_new(p->b, 4);
    for (uint32_t length = 10; length < 5000; length += 4000) {
        fast_register(p->b, &mr, 0, RDMA_ACCESS_ALL);
        assert_writable(p, &mr);
        RECV(p->b, .length = length);
        POST(p->a, SEND_WITH_INV, .length = length, .key = mr.key);
        EXPECT(p->a, 0, SUCCESS);
        cqe = EXPECT(p->b, 0, SUCCESS);
        g_assert_cmpuint(cqe.wc_flags, ==, PVRDMA_WC_WITH_INVALIDATE);
        g_assert_cmphex(cqe.imm_data, ==, mr.key);
    }
    assert_closed(p, &mr, 0);
}

static void test_fast_reg_grants_no_more(Pair *p)
{
    for (int attempt = 0; attempt < 4; attempt++) {
        Mr mr;

        PAIR(p, .kernel = true);
        mr = fast_mr_new(p->b, 4);
        fast_register(p->b, &mr, 0, attempt == 3 ? RDMA_ACCESS_REMOTE_READ
                                                 : RDMA_ACCESS_ALL);
        mr.key ^= attempt == 2;
        p->a->data[0] = 1;
        assert_closed(p, &mr, attempt == 0 ? -1 : attempt == 1 ? 10000 : 0);
        assert_zero(mr.data - 3000, 4 * PAGE);
        DO(p->two, DESTROY_QP, .handle = p->b->handle);
    }
}

/* The driver says 4 KiB whatever size the pages have. */
static void test_fast_reg_large_pages(Pair *p)
{
    uint8_t *memory = ram_alloc(p->m, 48 * KiB);
    uint64_t base = ROUND_UP(gpa(p->m, memory), 16 * KiB);
    PvrdmaSendHeader *wqe;
    Mr mr;

    PAIR(p, .kernel = true);
    mr = fast_mr_new(p->b, 2);
    mr.data = memory;
    wqe = post_fast_reg(p->b, &mr, 32 * KiB, RDMA_ACCESS_ALL);
    wqe->wr.fast_reg.page_list_len = 2;
    wqe->wr.fast_reg.pl_pdir_dma =
        directory_of(p->m, (uint64_t[]) { base + 16 * KiB, base }, 2);
    doorbell_sq(p->b);
    EXPECT(p->b, mr.key, SUCCESS);
    fill(p->a->data, 32 * KiB, 1);
    POST(p->a, RDMA_WRITE, .length = 32 * KiB, .remote = &mr);
    EXPECT(p->a, 0, SUCCESS);
    g_assert_cmpmem(ram_at(p->m, base), 16 * KiB, p->a->data + 16 * KiB,
                    16 * KiB);
}

static void test_fast_reg_refusals(Pair *p)
{
    for (int attempt = 0; attempt < 5; attempt++) {
        PvrdmaSendHeader *wqe;
        Mr mr;

        PAIR(p, .kernel = true);
        mr = fast_mr_new(p->a, 4);
        mr.data = p->a->data;
        if (attempt == 0) {
            fast_register(p->a, &mr, 0, 0);
        }
        wqe = post_fast_reg(p->a, &mr, attempt == 1 ? 5 * PAGE : PAGE,
                            attempt == 2 ? RDMA_ACCESS_REMOTE_WRITE : 0);
        wqe->wr.fast_reg.rkey = attempt == 3 ? p->a->mr.key : mr.key;
        wqe->wr.fast_reg.page_list_len += attempt == 4 ? 1000 : 0;
        doorbell_sq(p->a);
        expect_cqe(p->a, mr.key, attempt == 4 ? PVRDMA_WC_LOC_QP_OP_ERR
                                              : PVRDMA_WC_MW_BIND_ERR);
    }
    PAIR(p, .kernel = true);
    POST(p->a, LOCAL_INV, .key = p->a->mr.key);
    EXPECT(p->a, 0, LOC_PROT_ERR);
}

static void test_invalidation_refusals(Pair *p)
{
    Endpoint *owner;
    Mr mr;

    /* The low byte of the key is not that of the registration. */
    PAIR(p, .kernel = true);
    mr = fast_mr_new(p->a, 4);
    fast_register(p->a, &mr, 0, 0);
    POST(p->a, LOCAL_INV, .key = mr.key ^ 1);
    EXPECT(p->a, 0, LOC_PROT_ERR);

    /* The MR is in another PD. */
    PAIR(p, .kernel = true);
    owner = p->a;
    mr = fast_mr_new(owner, 4);
    fast_register(owner, &mr, 0, 0);
    PAIR(p, .kernel = true);
    POST(p->a, LOCAL_INV, .key = mr.key);
    EXPECT(p->a, 0, LOC_PROT_ERR);
}

static void test_remote_bounds(Pair *p)
{
    const int64_t offsets[] = { -1, 64 * KiB - 7, 64 * KiB, INT64_MIN };

    for (int i = 0; i < 2 * ARRAY_SIZE(offsets); i++) {
        PAIR(p);
        fill(p->a->data, 8, 1);
        post_send(p->a, &(Wr) {
            .opcode = i % 2 ? PVRDMA_WR_RDMA_READ : PVRDMA_WR_RDMA_WRITE,
            .length = 8, .remote_offset = offsets[i / 2],
        });
        EXPECT(p->a, 0, REM_ACCESS_ERR);
        assert_zero(p->b->data, 64 * KiB);
        assert_filled(p->a->data, 8, 1);
    }
}

static void test_remote_rights(Pair *p)
{
    const struct { int opcode, right; } cases[] = {
        { PVRDMA_WR_RDMA_WRITE, RDMA_ACCESS_REMOTE_WRITE },
        { PVRDMA_WR_RDMA_READ, RDMA_ACCESS_REMOTE_READ },
        { PVRDMA_WR_ATOMIC_FETCH_AND_ADD, RDMA_ACCESS_REMOTE_ATOMIC },
    };

    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        Wr wr = { .opcode = cases[i].opcode, .length = 8, .compare_add = 1 };
        Mr mr;

        PAIR(p);
        mr = mr_new(p->b, PAGE, RDMA_ACCESS_ALL & ~cases[i].right);
        wr.remote = &mr;
        post_send(p->a, &wr);
        EXPECT(p->a, 0, REM_ACCESS_ERR);

        PAIR_BY(p, .access = RDMA_ACCESS_ALL & ~cases[i].right);
        wr.remote = NULL;
        post_send(p->a, &wr);
        EXPECT(p->a, 0, REM_INV_REQ_ERR);
    }
}

static void test_foreign_and_stale_keys(Pair *p)
{
    Endpoint *other = ENDPOINT(p->two);

    PAIR(p);
    assert_closed(p, &other->mr, 0);

    PAIR(p);
    DO(p->two, DESTROY_MR, .handle = p->b->mr.handle);
    mr_new(p->b, PAGE, RDMA_ACCESS_ALL);
    assert_closed(p, &p->b->mr, 0);

    PAIR(p);
    POST(p->b, RDMA_WRITE, .num_sge = 1,
         .sges = &(PvrdmaSge) { other->mr.iova, 8, other->mr.key });
    EXPECT(p->b, 0, LOC_PROT_ERR);
}

static void test_local_bounds(Pair *p)
{
    Mr read_only;

    PAIR(p);
    POST(p->a, RDMA_WRITE, .offset = 64 * KiB - 7, .length = 8);
    EXPECT(p->a, 0, LOC_PROT_ERR);

    PAIR(p);
    read_only = mr_new(p->a, PAGE, 0);
    POST(p->a, RDMA_READ, .num_sge = 1,
         .sges = &(PvrdmaSge) { read_only.iova, 8, read_only.key });
    EXPECT(p->a, 0, LOC_PROT_ERR);

    PAIR(p, .kernel = true);
    POST(p->a, SEND, .sges = &(PvrdmaSge) { -4, 8, p->a->mr.key },
         .num_sge = 1);
    EXPECT(p->a, 0, LOC_PROT_ERR);
}

TESTS(memory_tests)
{
    pair_test(EVERY_DATAPATH, "scattered", test_scattered);
    pair_test(EVERY_DATAPATH, "dma-mr", test_dma_mr);
    pair_test(EVERY_DATAPATH, "fast-reg", test_fast_reg);
    pair_test(EVERY_DATAPATH, "fast-reg-chain", test_fast_reg_chain);
    pair_test(EVERY_DATAPATH, "send-with-invalidate",
              test_send_with_invalidate);
    pair_test(EVERY_DATAPATH, "fast-reg-grants-no-more",
              test_fast_reg_grants_no_more);
    pair_test(EVERY_DATAPATH, "fast-reg-large-pages",
              test_fast_reg_large_pages);
    pair_test(EVERY_DATAPATH, "fast-reg-refusals", test_fast_reg_refusals);
    pair_test(EVERY_DATAPATH, "invalidation-refusals",
              test_invalidation_refusals);
    pair_test(EVERY_DATAPATH, "remote-bounds", test_remote_bounds);
    pair_test(EVERY_DATAPATH, "remote-rights", test_remote_rights);
    pair_test(EVERY_DATAPATH, "foreign-and-stale-keys",
              test_foreign_and_stale_keys);
    pair_test(EVERY_DATAPATH, "local-bounds", test_local_bounds);
}
