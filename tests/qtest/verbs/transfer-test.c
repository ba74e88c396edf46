/*
 * Moving data, on every datapath: each opcode, shape and size
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "tests.h"

static void test_send(Pair *p)
{
    PvrdmaCqe cqe;

    PAIR(p);
    fill(p->a->data, 3000, 1);
    RECV(p->b, .id = 7, .offset = 5, .length = 4000);
    POST(p->a, SEND, .id = 8, .length = 3000);
    g_assert_cmpuint(EXPECT(p->a, 8, SUCCESS).opcode, ==, PVRDMA_WC_SEND);
    cqe = EXPECT(p->b, 7, SUCCESS);
    g_assert_cmpuint(cqe.opcode, ==, PVRDMA_WC_RECV);
    g_assert_cmpuint(cqe.byte_len, ==, 3000);
    g_assert_cmpuint(cqe.wc_flags, ==, 0);
    g_assert_cmpuint(cqe.src_qp, ==, p->a->qpn);
    assert_zero(p->b->data, 5);
    assert_filled(p->b->data + 5, 3000, 1);
    assert_zero(p->b->data + 3005, 1000);
}

static void assert_immediate(PvrdmaCqe cqe, int opcode, uint32_t length)
{
    g_assert_cmpuint(cqe.opcode, ==, opcode);
    g_assert_cmpuint(cqe.wc_flags, ==, PVRDMA_WC_WITH_IMM);
    g_assert_cmphex(be32_to_cpu(cqe.imm_data), ==, 0x11223344);
    g_assert_cmpuint(cqe.byte_len, ==, length);
}

static void test_immediates(Pair *p)
{
    PAIR(p);
    for (uint32_t length = 10; length < 5000; length += 4000) {
        fill(p->a->data, length, length);
        RECV(p->b, .id = 1, .length = length);
        RECV(p->b, .id = 2);
        POST(p->a, SEND_WITH_IMM, .length = length, .imm = 0x11223344);
        POST(p->a, RDMA_WRITE_WITH_IMM, .length = length, .imm = 0x11223344,
             .remote_offset = 9000);
        assert_immediate(EXPECT(p->b, 1, SUCCESS), PVRDMA_WC_RECV, length);
        assert_immediate(EXPECT(p->b, 2, SUCCESS),
                         PVRDMA_WC_RECV_RDMA_WITH_IMM, length);
        assert_filled(p->b->data, length, length);
        assert_filled(p->b->data + 9000, length, length);
    }
}

/* There by WRITE, back by READ, and there again by SEND */
static void round_trip(Pair *p, uint32_t length)
{
    uint32_t second = length + 3;
    PvrdmaCqe cqe;

    fill(p->a->data, length, length);
    RECV(p->b, .offset = second, .length = length);
    POST(p->a, RDMA_WRITE, .id = 1, .length = length, .remote_offset = 1);
    POST(p->a, RDMA_READ, .id = 2, .offset = second, .length = length,
         .remote_offset = 1);
    POST(p->a, SEND, .id = 3, .offset = second, .length = length,
         .flags = PVRDMA_SEND_FENCE);
    g_assert_cmpuint(EXPECT(p->a, 1, SUCCESS).opcode, ==, PVRDMA_WC_RDMA_WRITE);
    cqe = EXPECT(p->a, 2, SUCCESS);
    g_assert_cmpuint(cqe.opcode, ==, PVRDMA_WC_RDMA_READ);
    g_assert_cmpuint(cqe.byte_len, ==, length);
    EXPECT(p->a, 3, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    assert_filled(p->b->data + second, length, length);
}

static void test_every_mtu(Pair *p)
{
    for (uint32_t mtu = 256; mtu <= 4096; mtu *= 2) {
        PAIR_BY(p, .mtu = mtu);
        round_trip(p, 1);
        round_trip(p, mtu - 1);
        round_trip(p, mtu);
        round_trip(p, mtu + 1);
        round_trip(p, 3 * mtu);
    }
}

static void test_large(Pair *p)
{
    PAIR(p, .size = 5 * MiB);
    round_trip(p, 2 * MiB + 77);
}

static void test_ipv6(Pair *p)
{
    PAIR_BY(p, .gid_kind = GID_IPV6);
    round_trip(p, 5000);
}

static void test_psn_wrap(Pair *p)
{
    for (uint32_t before = 2; before < 15; before += 5) {
        PAIR_BY(p, .psn = 0x1000000 - before);
        round_trip(p, 5000);
    }
}

static void test_zero_length(Pair *p)
{
    const Mr nothing = {};

    PAIR(p);
    RECV(p->b, .id = 1);
    RECV(p->b, .id = 2);
    POST(p->a, SEND, .id = 1);
    POST(p->a, RDMA_WRITE_WITH_IMM, .id = 2, .remote = &nothing,
         .imm = 0x11223344);
    POST(p->a, RDMA_WRITE, .id = 3, .remote = &nothing);
    POST(p->a, RDMA_READ, .id = 4, .remote = &nothing);
    for (int id = 1; id <= 4; id++) {
        EXPECT(p->a, id, SUCCESS);
    }
    g_assert_cmpuint(EXPECT(p->b, 1, SUCCESS).byte_len, ==, 0);
    assert_immediate(EXPECT(p->b, 2, SUCCESS), PVRDMA_WC_RECV_RDMA_WITH_IMM, 0);
}

static void test_sges(Pair *p)
{
    PvrdmaSge from[16], to[16];
    uint8_t sent[16 * 700], got[16 * 700];
    uint32_t total = 0, room = 0;

    PAIR(p, .max_sge = 16);
    fill(p->a->data, 64 * KiB, 1);
    for (int i = 0; i < 16; i++) {
        uint32_t offset = (15 - i) * 4000;

        from[i] = (PvrdmaSge) {
            p->a->mr.iova + offset, i == 5 ? 0 : 600 + i, p->a->mr.key,
        };
        to[i] = (PvrdmaSge) { p->b->mr.iova + offset, 700, p->b->mr.key };
        memcpy(sent + total, p->a->data + offset, from[i].length);
        total += from[i].length;
    }
    RECV(p->b, .sges = to, .num_sge = 16);
    POST(p->a, SEND, .sges = from, .num_sge = 16);
    EXPECT(p->a, 0, SUCCESS);
    g_assert_cmpuint(EXPECT(p->b, 0, SUCCESS).byte_len, ==, total);
    for (int i = 0; i < 16; i++, room += 700) {
        memcpy(got + room, p->b->data + (15 - i) * 4000, 700);
    }
    g_assert_cmpmem(sent, total, got, total);

    POST(p->b, RDMA_READ, .sges = to, .num_sge = 2);
    EXPECT(p->b, 0, SUCCESS);
    g_assert_cmpmem(p->b->data + 15 * 4000, 700, p->a->data, 700);
    g_assert_cmpmem(p->b->data + 14 * 4000, 700, p->a->data + 700, 700);
}

static void test_atomics(Pair *p)
{
    uint64_t *result, *word;
    PvrdmaCqe cqe;

    PAIR(p);
    result = (uint64_t *)p->a->data;
    word = (uint64_t *)(p->b->data + 64);
    *word = 0x0102030405060708;
    POST(p->a, ATOMIC_FETCH_AND_ADD, .length = 8, .remote_offset = 64,
         .compare_add = 0xf8);
    POST(p->a, ATOMIC_CMP_AND_SWP, .offset = 8, .length = 8,
         .remote_offset = 64, .compare_add = 1, .swap = 2);
    POST(p->a, ATOMIC_CMP_AND_SWP, .offset = 16, .length = 8,
         .remote_offset = 64, .compare_add = 0x0102030405060800, .swap = 3);
    cqe = EXPECT(p->a, 0, SUCCESS);
    g_assert_cmpuint(cqe.opcode, ==, PVRDMA_WC_FETCH_ADD);
    g_assert_cmpuint(cqe.byte_len, ==, 8);
    g_assert_cmpuint(EXPECT(p->a, 0, SUCCESS).opcode, ==, PVRDMA_WC_COMP_SWAP);
    EXPECT(p->a, 0, SUCCESS);
    g_assert_cmphex(result[0], ==, 0x0102030405060708);
    g_assert_cmphex(result[1], ==, 0x0102030405060800);
    g_assert_cmphex(result[2], ==, 0x0102030405060800);
    g_assert_cmphex(*word, ==, 3);
}

static void test_reads_beyond_depth(Pair *p)
{
    PAIR_BY(p, .rd_atomic = 2);
    fill(p->b->data, 16 * 3000, 1);
    for (int i = 0; i < 16; i++) {
        POST(p->a, RDMA_READ, .id = i, .offset = i * 3000, .length = 3000,
             .remote_offset = i * 3000, .no_doorbell = i < 15);
    }
    for (int i = 0; i < 16; i++) {
        EXPECT(p->a, i, SUCCESS);
    }
    assert_filled(p->a->data, 16 * 3000, 1);
}

static void test_unsignaled(Pair *p)
{
    PAIR(p, .depth = 4);
    for (int round = 0; round < 5; round++) {
        for (int i = 0; i < 4; i++) {
            POST(p->a, RDMA_WRITE, .id = i, .length = 8, .unsignaled = i < 3);
        }
        EXPECT(p->a, 3, SUCCESS);
        g_assert_cmpuint(ring_count(&p->a->sq), ==, 0);
    }
    PAIR(p, .signal_all = true);
    POST(p->a, RDMA_WRITE, .id = 9, .length = 8, .unsignaled = true);
    EXPECT(p->a, 9, SUCCESS);
}

/* Every ring is full to its last slot, and its indices go round twice. */
static void test_full_rings(Pair *p)
{
    PAIR(p, .depth = 64, .cq_depth = 64);
    for (int round = 0; round < 5; round++) {
        fill(p->a->data, 6400, round);
        for (int i = 0; i < 64; i++) {
            RECV(p->b, .id = i, .offset = i * 100, .length = 100,
                 .no_doorbell = i < 63);
        }
        for (int i = 0; i < 64; i++) {
            POST(p->a, SEND, .id = i, .offset = i * 100, .length = 100,
                 .no_doorbell = i < 63);
        }
        AWAIT(p->m, ring_count(&p->a->cq->ring) == 64);
        for (int i = 0; i < 64; i++) {
            EXPECT(p->a, i, SUCCESS);
            EXPECT(p->b, i, SUCCESS);
        }
        assert_filled(p->b->data, 6400, round);
    }
    expect_no_event(p->one);
}

static void test_late_receive(Pair *p)
{
    PAIR(p);
    fill(p->a->data, 3000, 1);
    POST(p->a, SEND, .length = 3000);
    expect_no_cqe(p->a);
    RECV(p->b, .length = 3000);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    assert_filled(p->b->data, 3000, 1);
}

static void test_datagram(Pair *p)
{
    for (int kind = GID_IPV4; kind <= GID_IPV6; kind++) {
        RdmaGid from = device_gid(p->one->number, kind);
        uint8_t *grh;
        PvrdmaCqe cqe;

        pair_connect(p, &(EndpointOptions) { .type = RDMA_QP_UD },
                     &(Path) { .gid_kind = kind });
        grh = p->b->data;
        fill(p->a->data, 1001, kind);
        RECV(p->b, .length = 1041);
        POST(p->a, SEND_WITH_IMM, .length = 1001, .imm = 5, .qkey = BIT(31));
        EXPECT(p->a, 0, SUCCESS);
        cqe = EXPECT(p->b, 0, SUCCESS);
        g_assert_cmpuint(cqe.byte_len, ==, 1041);
        g_assert_cmpuint(cqe.src_qp, ==, p->a->qpn);
        g_assert_cmpuint(cqe.wc_flags, ==, PVRDMA_WC_GRH | PVRDMA_WC_WITH_IMM);
        g_assert_cmpuint(be32_to_cpu(cqe.imm_data), ==, 5);
        assert_filled(grh + 40, 1001, kind);
        if (p->datapath != NATIVE) {
            g_assert_cmpuint(cqe.sl, ==, kind == GID_IPV4 ? 2 : 1);
        }
        if (kind == GID_IPV4) {
            g_assert_cmphex(grh[20], ==, 0x45);
            g_assert_cmpmem(grh + 32, 4, from.s6_addr + 12, 4);
        } else {
            g_assert_cmphex(grh[0] >> 4, ==, 6);
            g_assert_cmpmem(grh + 8, 16, &from, 16);
        }
    }
}

static void test_datagram_drops(Pair *p)
{
    PAIR(p, .type = RDMA_QP_UD);
    POST(p->a, SEND, .length = 10);
    EXPECT(p->a, 0, SUCCESS);
    expect_no_cqe(p->b);
    RECV(p->b, .length = 100);
    POST(p->a, SEND, .length = 20, .qkey = QKEY + 1);
    POST(p->a, SEND, .length = 30);
    g_assert_cmpuint(EXPECT(p->b, 0, SUCCESS).byte_len, ==, 70);
}

static void test_gsi(Pair *p)
{
    PvrdmaCqe cqe;

    PAIR(p, .type = RDMA_QP_GSI, .kernel = true);
    g_assert_cmpuint(p->a->qpn, ==, 1);
    RECV(p->b, .length = 296);
    POST(p->a, SEND, .length = 300);
    POST(p->a, SEND, .length = 200);
    POST(p->a, SEND, .length = 256);
    cqe = EXPECT(p->b, 0, SUCCESS);
    g_assert_cmpuint(cqe.byte_len, ==, 296);
    g_assert_cmpuint(cqe.wc_flags, ==,
                     PVRDMA_WC_GRH | PVRDMA_WC_WITH_NETWORK_HDR_TYPE);
    g_assert_cmpuint(cqe.network_hdr_type, ==, 1);
}

TESTS(transfer_tests)
{
    pair_test(EVERY_DATAPATH, "send", test_send);
    pair_test(EVERY_DATAPATH, "immediates", test_immediates);
    pair_test(EVERY_DATAPATH, "every-mtu", test_every_mtu);
    pair_test(EVERY_DATAPATH, "large", test_large);
    pair_test(EVERY_DATAPATH, "ipv6", test_ipv6);
    pair_test(EVERY_DATAPATH, "psn-wrap", test_psn_wrap);
    pair_test(EVERY_DATAPATH, "zero-length", test_zero_length);
    pair_test(EVERY_DATAPATH, "sges", test_sges);
    pair_test(EVERY_DATAPATH, "atomics", test_atomics);
    pair_test(EVERY_DATAPATH, "reads-beyond-depth", test_reads_beyond_depth);
    pair_test(EVERY_DATAPATH, "unsignaled", test_unsignaled);
    pair_test(EVERY_DATAPATH, "full-rings", test_full_rings);
    pair_test(EVERY_DATAPATH | RETRIES, "late-receive", test_late_receive);
    pair_test(EVERY_DATAPATH, "datagram", test_datagram);
    pair_test(EVERY_DATAPATH, "datagram-drops", test_datagram_drops);
    pair_test(EVERY_DATAPATH & ~LOOPBACK, "gsi", test_gsi);
}
