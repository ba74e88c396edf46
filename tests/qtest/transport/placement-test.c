/*
 * ATOMIC WRITE and FLUSH, which InfiniBand calls memory placement extensions
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "library.h"
#include "migrate.h"
#include "tests.h"

#define WORD    0x0102030405060708
#define IOVA    0x7000000

/* libibverbs' numbers */
enum { WC_FLUSH = 8, WC_ATOMIC_WRITE = 9 };
enum { GLOBAL = 1, PERSISTENT = 2 };

#define MAY_FLUSH (RDMA_ACCESS_ALL | PVRDMA_EXT_ACCESS_FLUSH_GLOBAL)

/* The selectivity level lies elsewhere in a request than in the FETH. */
#define WHOLE_MR        0x100
#define FETH_WHOLE_MR   0x10

#define POST_ATOMIC_WRITE(ep, ...) \
    POST(ep, ATOMIC_FETCH_AND_ADD, .flags = PVRDMA_EXT_SEND_ATOMIC_WRITE, \
         .compare_add = WORD, __VA_ARGS__)
#define POST_FLUSH(ep, bytes, how, ...) \
    POST(ep, ATOMIC_FETCH_AND_ADD, .flags = PVRDMA_EXT_SEND_FLUSH, \
         .compare_add = (bytes), .swap = (how), __VA_ARGS__)

static const uint8_t word[16] = { 8, 7, 6, 5, 4, 3, 2, 1 };

/* An indirect MR of one page at IOVA */
static Mr indirect_page(Endpoint *ep, uint32_t access)
{
    Mr piece = mr_new(ep, PAGE, RDMA_ACCESS_LOCAL_WRITE);
    PvrdmaExtRequest request = ask_with_keys(ep, (PvrdmaExtRequest) {
        .op = PVRDMA_EXT_CREATE_INDIRECT_MR,
        .iova = IOVA,
        .base = piece.iova,
        .length = PAGE,
        .access = access,
        .piece_shift = PVRDMA_PAGE_SHIFT,
        .count = 1,
    }, &piece.key, 1);

    g_assert_true(request.answered && !request.error);
    return (Mr) { .key = request.key, .iova = IOVA, .data = piece.data };
}

static Mr flushable_page(Endpoint *ep)
{
    return indirect_page(ep, MAY_FLUSH);
}

static Endpoint *greeted(Endpoint *ep)
{
    ASK(ep, 0, HELLO);
    return ep;
}

static void expect_done(Endpoint *ep, uint64_t id, int opcode, uint32_t length)
{
    PvrdmaCqe cqe = EXPECT(ep, id, SUCCESS);

    g_assert_cmpuint(cqe.opcode, ==, opcode);
    g_assert_cmpuint(cqe.byte_len, ==, length);
}

static void inject_atomic_write(Wire *w, uint32_t psn, const Mr *mr)
{
    INJECT(w, ATOMIC_WRITE, psn, .addr = mr->iova, .rkey = mr->key, .total = 8,
           .data = word, .length = 8);
}

static void inject_flush(Wire *w, uint32_t psn, const Mr *mr)
{
    INJECT(w, FLUSH, psn, .feth = GLOBAL, .addr = mr->iova, .rkey = mr->key,
           .total = PAGE);
}

static void expect_empty_response(Wire *w, uint32_t psn)
{
    Packet response = wire_expect(w, RESPONSE_ONLY, psn);

    g_assert_cmpuint(response.length, ==, 0);
    g_assert_cmphex(response.syndrome, ==, AETH_ACK);
    g_assert_cmpuint(response.msn, ==, psn + 1);
}

/* The responder's guest has not said HELLO. */
static void test_atomic_write(Pair *p)
{
    uint64_t bytes = counter(p->one, "completed-bytes");
    Mr mr;

    PAIR_BY(p, .access = RDMA_ACCESS_REMOTE_WRITE);
    mr = mr_new(p->b, PAGE, RDMA_ACCESS_LOCAL_WRITE | RDMA_ACCESS_REMOTE_WRITE);
    stq_le_p(mr.data + PAGE - 8, 5);
    POST_ATOMIC_WRITE(greeted(p->a), .id = 1, .remote = &mr,
                      .remote_offset = PAGE - 8);
    expect_done(p->a, 1, WC_ATOMIC_WRITE, 8);
    g_assert_cmpmem(mr.data + PAGE - 8, 8, word, 8);
    assert_zero(mr.data, PAGE - 8);
    g_assert_cmpuint(counter(p->one, "completed-bytes"), ==, bytes + 8);
    expect_no_cqe(p->b);
    assert_traffic(p->a, p->b);
}

static void test_flush(Pair *p)
{
    Mr mr;

    PAIR_BY(p, .access = MAY_FLUSH);
    mr = flushable_page(p->b);
    fill(p->a->data, PAGE, 1);
    POST(greeted(p->a), RDMA_WRITE, .unsignaled = true, .length = PAGE,
         .remote = &mr);
    POST_FLUSH(p->a, PAGE, GLOBAL, .id = 1, .remote = &mr);
    POST_FLUSH(p->a, 0, GLOBAL | WHOLE_MR, .id = 2, .remote = &mr,
               .remote_offset = -IOVA);
    POST_ATOMIC_WRITE(p->a, .id = 3, .remote = &mr, .remote_offset = PAGE - 8);
    expect_done(p->a, 1, WC_FLUSH, PAGE);
    assert_filled(mr.data, PAGE - 8, 1);
    expect_done(p->a, 2, WC_FLUSH, 0);
    expect_done(p->a, 3, WC_ATOMIC_WRITE, 8);
    g_assert_cmpmem(mr.data + PAGE - 8, 8, word, 8);
    assert_traffic(p->a, p->b);
}

static void test_refused_atomic_writes(Pair *p)
{
    enum { NO_WRITE = RDMA_ACCESS_ALL & ~RDMA_ACCESS_REMOTE_WRITE };
    static const struct {
        int qp_access, mr_access, offset, status;
    } cases[] = {
        { NO_WRITE, RDMA_ACCESS_ALL, 0, PVRDMA_WC_REM_INV_REQ_ERR },
        { RDMA_ACCESS_ALL, NO_WRITE, 0, PVRDMA_WC_REM_ACCESS_ERR },
        { RDMA_ACCESS_ALL, RDMA_ACCESS_ALL, 4, PVRDMA_WC_REM_INV_REQ_ERR },
        { RDMA_ACCESS_ALL, RDMA_ACCESS_ALL, PAGE, PVRDMA_WC_REM_ACCESS_ERR },
        { RDMA_ACCESS_ALL, RDMA_ACCESS_ALL, -8, PVRDMA_WC_REM_ACCESS_ERR },
    };

    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        Mr mr;

        PAIR_BY(p, .access = cases[i].qp_access);
        mr = mr_new(p->b, PAGE, cases[i].mr_access);
        POST_ATOMIC_WRITE(greeted(p->a), .id = i, .remote = &mr,
                          .remote_offset = cases[i].offset);
        expect_cqe(p->a, i, cases[i].status);
        assert_zero(mr.data, PAGE);
    }
}

static void test_refused_flushes(Pair *p)
{
    static const struct {
        uint32_t access, how, length, offset, key_error;
    } cases[] = {
        { RDMA_ACCESS_ALL, GLOBAL, 8 },
        { RDMA_ACCESS_ALL, GLOBAL | WHOLE_MR },
        /* The guest cannot name the right by the device's own number. */
        { RDMA_ACCESS_FLUSH_GLOBAL, GLOBAL, 8 },
        { UINT32_MAX, PERSISTENT, 8 },
        { UINT32_MAX, GLOBAL | PERSISTENT, 8 },
        { UINT32_MAX, GLOBAL, PAGE, 1 },
        { UINT32_MAX, GLOBAL, 0, .key_error = 1 },
        { UINT32_MAX, GLOBAL | WHOLE_MR, .key_error = 1 },
        { UINT32_MAX, GLOBAL | WHOLE_MR, .key_error = 1 << 20 },
    };
    Mr mr;

    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        PAIR_BY(p, .access = MAY_FLUSH);
        mr = indirect_page(p->b, cases[i].access);
        mr.key ^= cases[i].key_error;
        POST_FLUSH(greeted(p->a), cases[i].length, cases[i].how, .id = i,
                   .remote = &mr, .remote_offset = cases[i].offset);
        EXPECT(p->a, i, REM_ACCESS_ERR);
        expect_event(p->b->dev, RDMA_EVENT_QP_ACCESS_ERR, p->b->handle);
    }
    PAIR_BY(p, .access = MAY_FLUSH);
    mr = mr_new(p->b, PAGE, MAY_FLUSH);
    POST_FLUSH(greeted(p->a), 8, GLOBAL, .remote = &mr);
    EXPECT(p->a, 0, REM_ACCESS_ERR);

    PAIR(p);
    mr = flushable_page(p->b);
    POST_FLUSH(greeted(p->a), 8, GLOBAL, .remote = &mr);
    EXPECT(p->a, 0, REM_INV_REQ_ERR);
}

static void test_bad_posts(Wire *w)
{
    enum {
        ADD = PVRDMA_WR_ATOMIC_FETCH_AND_ADD,
        AS_WRITE = PVRDMA_EXT_SEND_ATOMIC_WRITE,
        AS_FLUSH = PVRDMA_EXT_SEND_FLUSH,
    };
    static const Wr posts[] = {
        { .opcode = ADD, .flags = AS_WRITE, .length = 8 },
        { .opcode = ADD, .flags = AS_FLUSH, .swap = GLOBAL, .length = 8 },
        { .opcode = ADD, .flags = AS_WRITE | AS_FLUSH, .swap = GLOBAL },
        { .opcode = ADD, .flags = AS_FLUSH },
        { .opcode = ADD, .flags = AS_FLUSH, .swap = GLOBAL | 4 },
        { .opcode = ADD, .flags = AS_FLUSH, .swap = GLOBAL | 2 * WHOLE_MR },
        { .opcode = PVRDMA_WR_ATOMIC_CMP_AND_SWP, .flags = AS_WRITE },
        { .opcode = PVRDMA_WR_RDMA_WRITE, .flags = AS_FLUSH },
    };

    for (int i = 0; i < ARRAY_SIZE(posts); i++) {
        post_send(greeted(WIRE_CONNECT(w)), &posts[i]);
        EXPECT(w->ep, 0, LOC_QP_OP_ERR);
    }
    POST_FLUSH(greeted(WIRE_CONNECT(w)), 4 * GiB, GLOBAL);
    EXPECT(w->ep, 0, LOC_LEN_ERR);
    POST_ATOMIC_WRITE(greeted(WIRE_CONNECT(w, .rd_atomic = NONE)));
    EXPECT(w->ep, 0, LOC_QP_OP_ERR);
    /* Before HELLO, this is a fetch-and-add that lacks its SGE. */
    POST_ATOMIC_WRITE(WIRE_CONNECT(w));
    EXPECT(w->ep, 0, LOC_LEN_ERR);
    wire_expect_silence(w);
}

static void expect_requests(Wire *w)
{
    Packet packet = wire_expect(w, ATOMIC_WRITE, 0);

    g_assert_cmphex(packet.addr, ==, w->far.mr.iova + 8);
    g_assert_cmphex(packet.rkey, ==, w->far.mr.key);
    g_assert_cmpuint(packet.total, ==, 8);
    g_assert_cmpmem(packet.data, packet.length, word, 8);

    packet = wire_expect(w, FLUSH, 1);
    g_assert_cmphex(packet.feth, ==, PERSISTENT | FETH_WHOLE_MR);
    g_assert_cmphex(packet.addr, ==, w->far.mr.iova + 3);
    g_assert_cmphex(packet.rkey, ==, w->far.mr.key);
    g_assert_cmpuint(packet.total, ==, PAGE);
    g_assert_cmpuint(packet.length, ==, 0);

    /* However long its range, a FLUSH takes one PSN. */
    wire_expect(w, SEND_ONLY, 2);
    wire_expect_silence(w);
}

static void test_requests_are_retried(Wire *w)
{
    Endpoint *ep = greeted(WIRE_CONNECT(w));

    POST_ATOMIC_WRITE(ep, .id = 1, .remote_offset = 8);
    POST_FLUSH(ep, PAGE, PERSISTENT | WHOLE_MR, .id = 2, .remote_offset = 3);
    POST(ep, SEND, .id = 3);
    expect_requests(w);
    machine_pass_time(w->m, TIMEOUT_NS);
    expect_requests(w);
    migrate_by_file(w->m);
    expect_requests(w);
    /* An ACK does not stand for the responses. */
    INJECT(w, ACK, 2, .syndrome = AETH_ACK);
    expect_requests(w);
    expect_no_cqe(ep);

    INJECT(w, RESPONSE_ONLY, 0);
    INJECT(w, RESPONSE_ONLY, 1);
    INJECT(w, ACK, 2, .syndrome = AETH_ACK);
    expect_done(ep, 1, WC_ATOMIC_WRITE, 8);
    expect_done(ep, 2, WC_FLUSH, PAGE);
    EXPECT(ep, 3, SUCCESS);
}

static void test_fence_and_depth(Wire *w)
{
    Endpoint *ep = greeted(WIRE_CONNECT(w, .rd_atomic = 1));
    static const int opcodes[] = { ATOMIC_WRITE, FLUSH, ATOMIC_WRITE };

    POST_ATOMIC_WRITE(ep);
    POST_FLUSH(ep, 8, GLOBAL);
    POST_ATOMIC_WRITE(ep);
    POST(ep, SEND, .flags = PVRDMA_SEND_FENCE);
    for (int psn = 0; psn < ARRAY_SIZE(opcodes); psn++) {
        wire_expect(w, opcodes[psn], psn);
        wire_expect_silence(w);
        INJECT(w, RESPONSE_ONLY, psn);
    }
    wire_expect(w, SEND_ONLY, 3);
}

static void test_bad_responses(Wire *w)
{
    POST_ATOMIC_WRITE(greeted(WIRE_CONNECT(w)));
    INJECT(w, ATOMIC_ACK, 0);
    EXPECT(w->ep, 0, BAD_RESP_ERR);
    POST_FLUSH(greeted(WIRE_CONNECT(w)), 8, GLOBAL);
    INJECT(w, RESPONSE_ONLY, 0, .length = 8);
    EXPECT(w->ep, 0, LOC_LEN_ERR);
}

static void test_duplicates(Wire *w)
{
    Mr mr = flushable_page(WIRE_CONNECT(w, .access = MAY_FLUSH));

    for (int i = 0; i < 3; i++) {
        inject_atomic_write(w, 0, &mr);
        expect_empty_response(w, 0);
        g_assert_cmphex(ldq_le_p(mr.data), ==, i ? 7 : WORD);
        stq_le_p(mr.data, 7);
        inject_flush(w, 1, &mr);
        expect_empty_response(w, 1);
        if (i == 1) {
            migrate_by_file(w->m);
        }
    }
    /* The MR has kept its right. */
    inject_flush(w, 2, &mr);
    expect_empty_response(w, 2);
    g_assert_true(info_has(w->dev, "remote-atomic flush-global"));

    /* A READ that posed as a duplicate would escape the QP's access flags. */
    for (int psn = 0; psn < 2; psn++) {
        INJECT(w, READ_REQUEST, psn, .addr = mr.iova, .rkey = mr.key,
               .total = 8);
        INJECT(w, FETCH_ADD, psn, .addr = mr.iova, .rkey = mr.key);
    }
    wire_expect_silence(w);
}

static void test_malformed(Wire *w)
{
    static const Packet packets[] = {
        { ATOMIC_WRITE, .total = 8 },
        { ATOMIC_WRITE, .total = 8, .length = 7 },
        { ATOMIC_WRITE, .total = 8, .length = 16 },
        { ATOMIC_WRITE, .total = 0, .length = 8 },
        { ATOMIC_WRITE, .total = 16, .length = 8 },
        { FLUSH, .feth = GLOBAL, .total = 8, .length = 8 },
        { FLUSH, .feth = 0 },
        { FLUSH, .feth = GLOBAL | 4 },
        { FLUSH, .feth = GLOBAL | 2 * FETH_WHOLE_MR },
    };
    Mr mr;

    for (int i = 0; i < ARRAY_SIZE(packets); i++) {
        Packet packet = packets[i];

        mr = flushable_page(WIRE_CONNECT(w, .access = MAY_FLUSH));
        packet.addr = mr.iova;
        packet.rkey = mr.key;
        packet.data = word;
        wire_send(w, &packet);
        wire_expect_ack(w, 0, AETH_INVALID);
        assert_zero(mr.data, PAGE);
    }

    mr = flushable_page(WIRE_CONNECT(w, .access = MAY_FLUSH,
                                     .rd_atomic = NONE));
    inject_atomic_write(w, 0, &mr);
    wire_expect_ack(w, 0, AETH_INVALID);
    assert_zero(mr.data, PAGE);
    mr = flushable_page(WIRE_CONNECT(w, .access = MAY_FLUSH,
                                     .rd_atomic = NONE));
    inject_flush(w, 0, &mr);
    wire_expect_ack(w, 0, AETH_INVALID);
}

/* rxe sends any number of FLUSHes, whatever its max_rd_atomic. */
static void test_flush_beyond_depth(Wire *w)
{
    Endpoint *ep = wire_connect(w, &(EndpointOptions) { .size = 4 * MiB },
                                &(Path) { .access = MAY_FLUSH });
    Mr mr = flushable_page(ep);
    uint32_t psn = 4 * MiB / 1024;
    Packet packet;

    /* This response fills the link, so that no resource becomes free. */
    INJECT(w, READ_REQUEST, 0, .addr = ep->mr.iova, .rkey = ep->mr.key,
           .total = 4 * MiB);
    for (int i = 0; i < 16; i++) {
        inject_flush(w, psn + i, &mr);
    }
    do {
        AWAIT(w->m, wire_try_receive(w, &packet));
    } while (packet.opcode != ACK);
    g_assert_cmphex(packet.syndrome, ==, AETH_SEQUENCE);
    g_assert_cmpuint(packet.psn, ==, psn + 15);
    inject_flush(w, psn + 15, &mr);
    wire_expect(w, RESPONSE_ONLY, psn + 15);
}

static void test_aimed_faults(Wire *w)
{
    Endpoint *ep = greeted(WIRE_CONNECT(w, .access = MAY_FLUSH));
    Mr mr = flushable_page(ep);

    qtest_qmp_assert_success(w->m->qts, "{'execute': 'rdma-add-fault', "
        "'arguments': {'id': %s, 'fault': "
        "{'action': 'drop', 'opcode': 'flush'}}}", w->dev->id);
    qtest_qmp_assert_success(w->m->qts, "{'execute': 'rdma-add-fault', "
        "'arguments': {'id': %s, 'fault': {'action': 'nak', 'nak': 'access', "
        "'opcode': 'atomic-write'}}}", w->dev->id);
    POST_ATOMIC_WRITE(ep);
    POST_FLUSH(ep, 8, GLOBAL);
    g_assert_cmpmem(wire_expect(w, ATOMIC_WRITE, 0).data, 8, word, 8);
    wire_expect_silence(w);

    inject_flush(w, 0, &mr);
    expect_empty_response(w, 0);
    inject_atomic_write(w, 1, &mr);
    wire_expect_ack(w, 1, AETH_ACCESS);
    assert_zero(mr.data, PAGE);
}

TESTS(placement_tests)
{
    pair_test(BUILT_IN, "placement-atomic-write", test_atomic_write);
    pair_test(BUILT_IN, "placement-flush", test_flush);
    pair_test(BUILT_IN, "placement-refused-atomic-writes",
              test_refused_atomic_writes);
    pair_test(BUILT_IN, "placement-refused-flushes", test_refused_flushes);
    wire_test("placement-bad-posts", test_bad_posts);
    wire_test("placement-requests-are-retried", test_requests_are_retried);
    wire_test("placement-fence-and-depth", test_fence_and_depth);
    wire_test("placement-bad-responses", test_bad_responses);
    wire_test("placement-duplicates", test_duplicates);
    wire_test("placement-malformed", test_malformed);
    wire_test("placement-flush-beyond-depth", test_flush_beyond_depth);
    wire_test("placement-aimed-faults", test_aimed_faults);
}
