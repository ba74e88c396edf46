/*
 * Seeded, checked traffic of every kind over a pair
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "workload.h"

/* Each request has a slot of its own at both ends. The first is the sum's. */
#define SLOT    (16 * KiB)
#define BYTES   ((WORKLOAD_REQUESTS + 1) * SLOT)

Workload workload_start(Pair *p, uint32_t seed)
{
    /* The PSNs soon wrap. */
    pair_connect(p, &(EndpointOptions) { .size = BYTES },
                 &(Path) { .psn = 0xffff00, .rd_atomic = 4 });
    return (Workload) {
        p, g_rand_new_with_seed(seed), g_checksum_new(G_CHECKSUM_SHA256),
    };
}

static bool takes_a_receive(const Wr *wr)
{
    return wr->opcode == PVRDMA_WR_SEND ||
           wr->opcode == PVRDMA_WR_RDMA_WRITE_WITH_IMM;
}

void workload_post(Workload *w)
{
    static const uint32_t opcodes[] = {
        PVRDMA_WR_SEND, PVRDMA_WR_RDMA_WRITE, PVRDMA_WR_RDMA_WRITE_WITH_IMM,
        PVRDMA_WR_RDMA_READ, PVRDMA_WR_ATOMIC_FETCH_AND_ADD,
    };
    Endpoint *a = w->p->a, *b = w->p->b;

    for (int i = 0; i < WORKLOAD_REQUESTS; i++) {
        Wr *wr = &w->posted[i];

        *wr = (Wr) {
            .offset = (i + 1) * SLOT, .remote_offset = (i + 1) * SLOT,
            .no_doorbell = true,
        };
        wr->id = wr->imm = g_rand_int(w->rand);
        wr->opcode = opcodes[g_rand_int(w->rand) % ARRAY_SIZE(opcodes)];
        wr->length = g_rand_int_range(w->rand, 0, SLOT);
        if (wr->opcode == PVRDMA_WR_ATOMIC_FETCH_AND_ADD) {
            wr->length = 8;
            wr->remote_offset = 0;
            wr->compare_add = wr->id;
        }
        fill((wr->opcode == PVRDMA_WR_RDMA_READ ? b : a)->data + wr->offset,
             wr->length, wr->id);
        if (takes_a_receive(wr)) {
            RECV(b, .id = wr->id, .offset = wr->offset, .length = SLOT);
        }
        post_send(a, wr);
    }
    doorbell_sq(a);
}

static PvrdmaCqe workload_expect(Workload *w, Endpoint *ep, const Wr *wr)
{
    PvrdmaCqe cqe = EXPECT(ep, wr->id, SUCCESS);

    g_checksum_update(w->record, (void *)&cqe, sizeof(cqe));
    return cqe;
}

void workload_check(Workload *w)
{
    Endpoint *a = w->p->a, *b = w->p->b;

    for (Wr *wr = w->posted; wr < w->posted + WORKLOAD_REQUESTS; wr++) {
        workload_expect(w, a, wr);
        if (takes_a_receive(wr)) {
            g_assert_cmpuint(workload_expect(w, b, wr).byte_len, ==,
                             wr->length);
        }
        if (wr->opcode == PVRDMA_WR_ATOMIC_FETCH_AND_ADD) {
            g_assert_cmpuint(*(uint64_t *)(a->data + wr->offset), ==, w->sum);
            w->sum += wr->compare_add;
        } else {
            assert_filled(a->data + wr->offset, wr->length, wr->id);
            assert_filled(b->data + wr->offset, wr->length, wr->id);
        }
    }
    g_assert_cmpuint(*(uint64_t *)b->data, ==, w->sum);
}

char *workload_finish(Workload *w)
{
    g_autoptr(GChecksum) record = w->record;

    expect_no_cqe(w->p->a);
    expect_no_cqe(w->p->b);
    g_checksum_update(record, w->p->a->data, BYTES);
    g_checksum_update(record, w->p->b->data, BYTES);
    g_rand_free(w->rand);
    return g_strdup(g_checksum_get_string(record));
}
