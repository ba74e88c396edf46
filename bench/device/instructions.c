/*
 * What small things cost in instructions, as callgrind counts them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "pair.h"
#include "bench.h"

#define BATCH   32
#define ROUNDS  200
#define POLLS   4000

/* Two harmless commands of the monitor mark where counting begins and ends. */
#define CALLGRIND                                                    \
    "valgrind -q --tool=callgrind --zero-before=qmp_query_name "     \
    "--dump-before=qmp_query_uuid --log-file=callgrind.log "

/* Count from where QEMU enters the device, which leaves out qtest's cost. */
#define ONLY_THE_DEVICE                                                 \
    "--toggle-collect=pvrdma_uar_write --toggle-collect=rdma_wake_bh "  \
    "--toggle-collect=roce_inbound_signalled"

static void write_batches(Pair *p)
{
    PvrdmaCqe cqe;

    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < BATCH; i++) {
            POST(p->a, RDMA_WRITE, .length = 64, .no_doorbell = i < BATCH - 1);
        }
        while (ring_count(&p->a->cq->ring) < BATCH) {
            g_usleep(100);
        }
        for (int i = 0; i < BATCH; i++) {
            ring_pop(&p->a->cq->ring, &cqe);
            g_assert(cqe.status == PVRDMA_WC_SUCCESS);
        }
    }
    assert_filled(p->b->data, 64, 1);
}

static void poll_in_vain(Pair *p)
{
    for (int i = 0; i < POLLS; i++) {
        doorbell_cq(p->a, PVRDMA_UAR_CQ_POLL);
    }
}

static Pair pair_under_callgrind(const char *output)
{
    g_autofree char *qemu = g_strdup(g_getenv("QTEST_QEMU_BINARY"));
    g_autofree char *command = g_strdup_printf(
        CALLGRIND ONLY_THE_DEVICE " --callgrind-out-file=%s %s", output, qemu);
    Pair p;

    g_setenv("QTEST_QEMU_BINARY", command, true);
    p = pair_start(LOCAL, "");
    g_setenv("QTEST_QEMU_BINARY", qemu, true);
    return p;
}

/* The profile stays in the current folder, for callgrind_annotate. */
static double count(const char *name, void (*work)(Pair *))
{
    g_autofree char *output = g_strconcat(name, ".callgrind", NULL);
    g_autofree char *dump = g_strconcat(output, ".1", NULL);
    g_autofree char *text = NULL;
    Pair p = pair_under_callgrind(output);

    PAIR(&p, .depth = 2 * BATCH, .cq_depth = 2 * BATCH);
    fill(p.a->data, 64, 1);
    /* The local link is then open in both directions. */
    write_batches(&p);
    qtest_qmp_assert_success(p.m->qts, "{'execute': 'query-name'}");
    work(&p);
    qtest_qmp_assert_success(p.m->qts, "{'execute': 'query-uuid'}");
    machine_stop(p.m);
    g_assert(g_file_get_contents(dump, &text, NULL, NULL));
    return g_strtod(strstr(text, "\nsummary:") + strlen("\nsummary:"), NULL);
}

void bench_instructions(void)
{
    report(count("write", write_batches) / (ROUNDS * BATCH),
           "instructions.write");
    report(count("poll", poll_in_vain) / POLLS, "instructions.poll");
}
