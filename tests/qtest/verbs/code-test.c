/*
 * Code that arrives by RDMA, where TCG has translated what was there before
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/atomic.h"
#include "tests.h"
#include "vcpu.h"

#define CODE_BYTES 13

/* Where the vCPU's stack has the address to which its NMI returns */
#define RETURN_ADDRESS (0x3000 - 12)

typedef struct Program {
    Pair p;
    uint8_t *code;
    uint32_t *result;
} Program;

/* This stores the number as the result, and sleeps. */
static void assemble(Program *program, uint8_t *to, uint32_t number)
{
    memcpy(to, (uint8_t[]) { 0xc7, 0x05, [10] = 0xf4, 0xeb, 0xfd }, CODE_BYTES);
    stl_le_p(to + 2, gpa(program->p.m, program->result));
    stl_le_p(to + 6, number);
}

static void assert_result(Program *program, uint32_t number)
{
    Machine *m = program->p.m;

    qatomic_set(program->result, 0);
    vcpu_start_write(m, RETURN_ADDRESS, gpa(m, program->code));
    AWAIT(m, qatomic_read(program->result));
    g_assert_cmpuint(*program->result, ==, number);
}

static void test_new_code_runs(void)
{
    Datapath datapath = g_getenv("PVRDMA_IBDEV") ? MAPPED : LOCAL;
    Program program = { pair_start(datapath, WITH_VCPU) };
    Pair *p = &program.p;
    Mr mr;

    PAIR(p, .kernel = true);
    program.code = p->b->data;
    program.result = ram_alloc(p->m, PAGE);
    assemble(&program, program.code, 1);
    assert_result(&program, 1);

    assemble(&program, p->a->data, 2);
    RECV(p->b, .length = CODE_BYTES);
    POST(p->a, SEND, .length = CODE_BYTES);
    EXPECT(p->a, 0, SUCCESS);
    EXPECT(p->b, 0, SUCCESS);
    assert_result(&program, 2);

    /* This is how NFS and NVMe-oF read a file into the page cache. */
    mr = fast_mr_over(p->b, program.code, 1);
    assert_result(&program, 2);
    assemble(&program, p->a->data, 3);
    POST(p->a, RDMA_WRITE, .length = CODE_BYTES, .remote = &mr);
    EXPECT(p->a, 0, SUCCESS);
    POST(p->b, LOCAL_INV, .key = mr.key);
    EXPECT(p->b, 0, SUCCESS);
    assert_result(&program, 3);

    PAIR(p);
    program.code = p->b->data;
    assemble(&program, program.code, 4);
    assert_result(&program, 4);
    assemble(&program, p->a->data, 5);
    POST(p->b, RDMA_READ, .length = CODE_BYTES);
    EXPECT(p->b, 0, SUCCESS);
    assert_result(&program, 5);
    machine_stop(p->m);
}

TESTS(code_tests)
{
    plain_test(LOCAL | MAPPED, "code/new-code-runs", test_new_code_runs);
    needs_pc("the vCPU's firmware is for x86");
}
