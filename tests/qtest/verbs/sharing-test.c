/*
 * Memory that a guest's CPU polls and changes while the device writes to it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "tests.h"
#include "vcpu.h"

#define WRITES 3000

/* The CPU must come between this many, however long a busy host keeps it. */
#define MEETINGS    (WRITES / 10)
#define MAX_WRITES  (200 * WRITES)

/* A thread that plays one of the guest's CPUs */
typedef struct Cpu {
    Machine *m;
    GThread *thread;
    GThreadFunc program;
    void *address;
    uint64_t count;
    uint64_t changes;
    bool stop;
} Cpu;

static void *cpu_run(void *opaque)
{
    Cpu *cpu = opaque;

    cores_cross();
    return cpu->program(cpu);
}

/* False if the test is skipped. */
static bool cpu_start(Cpu *cpu, Machine *m, GThreadFunc program, void *address)
{
    if (!cores_divide(m)) {
        return false;
    }
    *cpu = (Cpu) { .m = m, .program = program, .address = address };
    cpu->thread = g_thread_new("cpu", cpu_run, cpu);
    return true;
}

static uint64_t cpu_stop(Cpu *cpu)
{
    qatomic_set(&cpu->stop, true);
    g_thread_join(cpu->thread);
    cores_unite(cpu->m);
    return cpu->count;
}

/* Counts how often it finds the byte set, and clears it each time. */
static void *poll_and_clear(void *opaque)
{
    Cpu *cpu = opaque;
    uint8_t *flag = cpu->address;

    while (!qatomic_read(&cpu->stop)) {
        if (qatomic_read(flag) && qatomic_xchg(flag, 0)) {
            qatomic_inc(&cpu->count);
        }
    }
    return NULL;
}

/* A byte that is stored twice can be found set twice. */
static void test_polled_byte(Pair *p)
{
    static const struct {
        uint32_t length, polled;
    } cases[] = { { 67, 66 }, { 67, 40 }, { 8, 7 }, { 3, 0 } };

    PAIR(p, .depth = 64);
    memset(p->a->data, 1, 100);
    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        uint8_t *flag = p->b->data + cases[i].polled;
        int sent = 0, missed = 0;
        Cpu cpu;

        memset(p->b->data, 0, 100);
        if (!cpu_start(&cpu, p->m, poll_and_clear, flag)) {
            return;
        }
        while (sent < WRITES || qatomic_read(&cpu.count) < MEETINGS) {
            g_assert_cmpint(sent, <, MAX_WRITES);
            POST(p->a, RDMA_WRITE, .length = cases[i].length);
            EXPECT(p->a, 0, SUCCESS);
            sent++;
            /* A WRITE that nobody counted would hide a later double store. */
            missed += qatomic_xchg(flag, 0);
            g_assert_cmpuint(qatomic_read(&cpu.count) + missed, <=, sent);
        }
        g_assert_cmpuint(cpu_stop(&cpu) + missed, ==, sent);
    }
}

/* Counts the values whose eight bytes are not all the same. */
static void *watch_for_tearing(void *opaque)
{
    Cpu *cpu = opaque;
    uint64_t last = 0;

    while (!qatomic_read(&cpu->stop)) {
        uint64_t value = qatomic_read((uint64_t *)cpu->address);

        cpu->count += value != (value & 0xff) * 0x0101010101010101;
        if (value != last) {
            qatomic_inc(&cpu->changes);
            last = value;
        }
    }
    return NULL;
}

/* The word comes from two SGEs, which the loopback link does not join. */
static void test_word_is_whole(Pair *p)
{
    Cpu cpu;

    PAIR(p);
    if (!cpu_start(&cpu, p->m, watch_for_tearing, p->b->data + 56)) {
        return;
    }
    for (int i = 0; i < WRITES || qatomic_read(&cpu.changes) < MEETINGS; i++) {
        const PvrdmaSge sges[] = {
            { p->a->mr.iova, 59, p->a->mr.key },
            { p->a->mr.iova + 100, 5, p->a->mr.key },
        };

        g_assert_cmpint(i, <, MAX_WRITES);
        memset(p->a->data, i, 200);
        POST(p->a, RDMA_WRITE, .sges = sges, .num_sge = 2);
        EXPECT(p->a, 0, SUCCESS);
        g_assert_cmpmem(p->b->data, 64, p->a->data, 64);
    }
    g_assert_cmpuint(cpu_stop(&cpu), ==, 0);
}

static void *add_for_ever(void *opaque)
{
    Cpu *cpu = opaque;

    while (!qatomic_read(&cpu->stop)) {
        qatomic_inc((uint64_t *)cpu->address);
        cpu->count++;
    }
    return NULL;
}

static void test_atomic_beside_a_cpu(Pair *p)
{
    uint64_t *word, *fetched, by_cpu, last = 0;
    int adds, meetings = 0;
    Cpu cpu;

    PAIR(p);
    word = (uint64_t *)p->b->data;
    fetched = (uint64_t *)p->a->data;
    if (!cpu_start(&cpu, p->m, add_for_ever, word)) {
        return;
    }
    for (adds = 0; adds < WRITES || meetings < MEETINGS; adds++) {
        g_assert_cmpint(adds, <, MAX_WRITES);
        POST(p->a, ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1);
        EXPECT(p->a, 0, SUCCESS);
        meetings += *fetched != last;
        last = *fetched + 1;
    }
    by_cpu = cpu_stop(&cpu);
    g_assert_cmpuint(*word, ==, by_cpu + adds);
}

TESTS(sharing_tests)
{
    pair_test(LOOPBACK | LOCAL | DIRECT, "polled-byte", test_polled_byte);
    pair_test(LOOPBACK, "word-is-whole", test_word_is_whole);
    pair_test(LOOPBACK, "atomic-beside-a-cpu", test_atomic_beside_a_cpu);
}
