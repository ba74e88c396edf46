/*
 * Seeded, checked traffic of every kind over a pair
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migrate.h"
#include "workload.h"

/* Each request has a slot of its own at both ends. The first is the sum's. */
#define SLOT    (16 * KiB)
#define BYTES   ((WORKLOAD_REQUESTS + 1) * SLOT)
#define MTU     1024

Workload workload_start(Pair *p, uint32_t seed)
{
    /* The PSNs soon wrap. */
    pair_connect(p, &(EndpointOptions) { .size = BYTES },
                 &(Path) { .mtu = MTU, .psn = 0xffff00, .rd_atomic = 4 });
    return (Workload) {
        p, g_rand_new_with_seed(seed), g_checksum_new(G_CHECKSUM_SHA256),
    };
}

static bool takes_a_receive(const Wr *wr)
{
    return wr->opcode == PVRDMA_WR_SEND ||
           wr->opcode == PVRDMA_WR_RDMA_WRITE_WITH_IMM;
}

static void workload_fill_rings(Workload *w)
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
}

void workload_post(Workload *w)
{
    workload_fill_rings(w);
    doorbell_sq(w->p->a);
}

void workload_post_and_cut(Workload *w, GRand *points)
{
    int packets = 0;

    workload_fill_rings(w);
    for (Wr *wr = w->posted; wr < w->posted + WORKLOAD_REQUESTS; wr++) {
        packets += wr->opcode == PVRDMA_WR_RDMA_READ
                   ? 1 : MAX(1, DIV_ROUND_UP(wr->length, MTU));
    }
    qtest_qmp_assert_success(w->p->m->qts, "{'execute': 'rdma-add-fault', "
                             "'arguments': {'id': 'rdma1', 'fault': "
                             "{'action': 'drop', 'nth': %d, 'count': 0}}}",
                             g_rand_int_range(points, 1, packets + 1));
    doorbell_sq(w->p->a);
    machine_settle(w->p->m);
}

void workload_mend(Workload *w)
{
    g_assert_cmpuint(ring_count(&w->p->a->cq->ring), <, WORKLOAD_REQUESTS);
    device_remove_faults(w->p->one);
}

void workload_migrate(Workload *w)
{
    save(w->p->m);
    workload_mend(w);
    load_in_new_qemu(w->p->m, "");
    w->has_migrated = true;
}

/*
 * A CQ that was loaded with entries in it can keep later ones back until the
 * guest finds it empty and says so. An earlier doorbell would hide a device
 * that does not go on by itself.
 */
static void workload_poll(Workload *w, Endpoint *ep)
{
    AWAIT(ep->m, ring_count(&ep->cq->ring) || !ring_count(&w->p->a->sq));
    if (!ring_count(&ep->cq->ring)) {
        doorbell_cq(ep, PVRDMA_UAR_CQ_POLL);
    }
}

static PvrdmaCqe workload_expect(Workload *w, Endpoint *ep, const Wr *wr)
{
    PvrdmaCqe cqe;

    if (w->has_migrated) {
        workload_poll(w, ep);
    }
    cqe = EXPECT(ep, wr->id, SUCCESS);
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

int count_successes(Endpoint *ep)
{
    int count = 0;

    while (ring_count(&ep->cq->ring)) {
        count += await_cqe(ep).status == PVRDMA_WC_SUCCESS;
    }
    return count;
}

void workload_run(Workload *w, int rounds)
{
    while (rounds--) {
        workload_post(w);
        workload_check(w);
    }
}

void workload_stop(Workload *w)
{
    g_free(workload_finish(w));
    machine_stop(w->p->m);
}
