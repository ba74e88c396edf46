/*
 * Memory that a guest's CPU polls and changes while the device writes to it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "tests.h"

#define WRITES 3000

/* A thread that plays one of the guest's CPUs */
typedef struct Cpu {
    GThread *thread;
    void *address;
    uint64_t count;
    bool stop;
} Cpu;

static void cpu_start(Cpu *cpu, GThreadFunc program, void *address)
{
    *cpu = (Cpu) { .address = address };
    cpu->thread = g_thread_new("cpu", program, cpu);
}

static uint64_t cpu_stop(Cpu *cpu)
{
    qatomic_set(&cpu->stop, true);
    g_thread_join(cpu->thread);
    return cpu->count;
}

/* Counts how often it finds the byte set, and clears it each time. */
static void *poll_and_clear(void *opaque)
{
    Cpu *cpu = opaque;
    uint8_t *flag = cpu->address;

    while (!qatomic_read(&cpu->stop)) {
        if (qatomic_read(flag)) {
            qatomic_set(flag, 0);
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
        Cpu cpu;

        memset(p->b->data, 0, 100);
        cpu_start(&cpu, poll_and_clear, flag);
        for (int sent = 0; sent < WRITES; sent++) {
            POST(p->a, RDMA_WRITE, .length = cases[i].length);
            EXPECT(p->a, 0, SUCCESS);
            g_assert_cmpuint(qatomic_read(&cpu.count), <=, sent + 1);
        }
        g_assert_cmpuint(cpu_stop(&cpu), <=, WRITES);
    }
}

/* Counts the values whose eight bytes are not all the same. */
static void *watch_for_tearing(void *opaque)
{
    Cpu *cpu = opaque;

    while (!qatomic_read(&cpu->stop)) {
        uint64_t value = qatomic_read((uint64_t *)cpu->address);

        cpu->count += value != (value & 0xff) * 0x0101010101010101;
    }
    return NULL;
}

/* The word comes from two SGEs, which the loopback link does not join. */
static void test_word_is_whole(Pair *p)
{
    Cpu cpu;

    PAIR(p);
    cpu_start(&cpu, watch_for_tearing, p->b->data + 56);
    for (int i = 0; i < WRITES; i++) {
        const PvrdmaSge sges[] = {
            { p->a->mr.iova, 59, p->a->mr.key },
            { p->a->mr.iova + 100, 5, p->a->mr.key },
        };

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
    uint64_t *word, by_cpu;
    Cpu cpu;

    PAIR(p);
    word = (uint64_t *)p->b->data;
    cpu_start(&cpu, add_for_ever, word);
    for (int i = 0; i < WRITES; i++) {
        POST(p->a, ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1);
        EXPECT(p->a, 0, SUCCESS);
    }
    by_cpu = cpu_stop(&cpu);
    g_assert_cmpuint(*word, ==, by_cpu + WRITES);
}

TESTS(sharing_tests)
{
    pair_test(LOOPBACK | LOCAL | DIRECT, "polled-byte", test_polled_byte);
    pair_test(LOOPBACK, "word-is-whole", test_word_is_whole);
    pair_test(LOOPBACK, "atomic-beside-a-cpu", test_atomic_beside_a_cpu);
}
