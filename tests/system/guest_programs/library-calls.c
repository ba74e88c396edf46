/*
 * library-calls serve|call ADDRESS PORT CASE: checks what the guest library
 * adds, where rdma-core's own suite does not
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include "common.h"
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define GIB         (1ULL << 30)
#define MAX_INLINE  1024
#define DEPTH       64

static const Retries retries = { .timeout = 14, .count = 7 };

static void compose(uint8_t *bytes, size_t length, int number)
{
    for (size_t i = 0; i < length; i++) {
        bytes[i] = number * 7 + i + i / 251;
    }
}

static void must_hold(const uint8_t *bytes, size_t length, int number)
{
    uint8_t right[length];

    compose(right, length, number);
    MUST(!memcmp(bytes, right, length));
}

static struct ibv_qp *new_inline_qp(const End *end, int inline_bytes)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(end->context);
    struct ibv_cq *cq = ibv_create_cq(end->context, DEPTH, NULL, channel, 0);
    struct ibv_qp_init_attr attr = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq,
        .cap = { DEPTH, DEPTH, 2, 1, inline_bytes },
    };

    return ibv_create_qp(end->pd, &attr);
}

/* The data is on the stack, in two SGEs with a false lkey, and is wiped. */
static int post_inline(struct ibv_qp *qp, int number, size_t length, int flags)
{
    uint8_t bytes[length];
    struct ibv_sge sges[] = {
        { (uintptr_t)bytes, 5, 0xbad }, { (uintptr_t)bytes + 5, length - 5 },
    };
    struct ibv_send_wr *refused, wr = {
        .opcode = IBV_WR_SEND_WITH_IMM, .sg_list = sges, .num_sge = 2,
        .send_flags = IBV_SEND_INLINE | flags, .imm_data = number,
    };
    int error;

    compose(bytes, length, number);
    error = ibv_post_send(qp, &wr, &refused);
    explicit_bzero(bytes, length);
    return error;
}

/* Each number below DEPTH must come once, with its data. */
static void receive_inline(const End *end, struct ibv_qp *qp)
{
    struct ibv_mr *mr = new_region(end, DEPTH * MAX_INLINE);
    uint64_t seen = 0;

    for (int i = 0; i < DEPTH; i++) {
        post_receive_at(qp, mr, i * MAX_INLINE, MAX_INLINE,
                        (uintptr_t)mr->addr + i * MAX_INLINE);
    }
    for (int i = 0; i < DEPTH; i++) {
        struct ibv_wc wc = sleep_for_one(qp->recv_cq);

        MUST(wc.byte_len == MAX_INLINE);
        must_hold((uint8_t *)(uintptr_t)wc.wr_id, MAX_INLINE, wc.imm_data);
        seen |= 1ULL << wc.imm_data;
    }
    MUST(seen == UINT64_MAX);
}

static void check_inline(const End *end, int peer)
{
    struct ibv_qp *qp = new_inline_qp(end, MAX_INLINE);
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;

    MUST(qp);
    MUST(!new_inline_qp(end, MAX_INLINE + 1) && errno == EINVAL);
    MUST(!ibv_query_qp(qp, &attr, IBV_QP_CAP, &init));
    MUST(attr.cap.max_inline_data == MAX_INLINE);
    MUST(init.cap.max_inline_data == MAX_INLINE);
    connect_qp(peer, qp, 0, retries);
    if (end->serves) {
        barrier(peer);
        receive_inline(end, qp);
        return;
    }
    MUST(post_inline(qp, 0, MAX_INLINE + 1, 0) == EINVAL);
    for (int i = 0; i < DEPTH; i++) {
        MUST(!post_inline(qp, i, MAX_INLINE,
                          i == DEPTH - 1 ? IBV_SEND_SIGNALED : 0));
    }
    /* Posts to the full queue must not spoil the data that waits in it. */
    for (int i = 0; i < 2 * DEPTH; i++) {
        MUST(post_inline(qp, 0, MAX_INLINE, 0) == ENOMEM);
    }
    barrier(peer);
    sleep_for_one(qp->send_cq);
}

static pthread_barrier_t together;
static bool posts_overlapped;

static void *post_quarter(void *qp)
{
    static int threads, next, posting;

    stay_on_cpu(__atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED));
    for (int i = 0; i < DEPTH / 4; i++) {
        int number = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);

        pthread_barrier_wait(&together);
        if (__atomic_fetch_add(&posting, 1, __ATOMIC_SEQ_CST)) {
            __atomic_store_n(&posts_overlapped, true, __ATOMIC_RELAXED);
        }
        MUST(!post_inline(qp, number, MAX_INLINE, IBV_SEND_SIGNALED));
        __atomic_fetch_sub(&posting, 1, __ATOMIC_SEQ_CST);
    }
    return NULL;
}

/* The child uses a device of its own, and lives between two barriers. */
static pid_t fork_a_user(const End *end, int *to_child)
{
    int sockets[2];
    pid_t child;

    MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    child = fork();
    MUST(child >= 0);
    if (!child) {
        End own = { .context = ibv_open_device(end->context->device) };

        close(sockets[0]);
        MUST(own.context);
        own.pd = ibv_alloc_pd(own.context);
        MUST(own.pd && new_inline_qp(&own, MAX_INLINE));
        barrier(sockets[1]);
        barrier(sockets[1]);
        _exit(0);
    }
    close(sockets[1]);
    *to_child = sockets[0];
    return child;
}

static void check_threads_and_fork(const End *end, int peer)
{
    struct ibv_qp *qp = new_inline_qp(end, MAX_INLINE);
    pthread_t threads[4];
    pid_t child;
    int to_child, status;

    connect_qp(peer, qp, 0, retries);
    if (end->serves) {
        receive_inline(end, qp);
        return;
    }
    child = fork_a_user(end, &to_child);
    barrier(to_child);
    MUST(!pthread_barrier_init(&together, NULL, 4));
    for (int i = 0; i < 4; i++) {
        MUST(!pthread_create(&threads[i], NULL, post_quarter, qp));
    }
    for (int i = 0; i < 4; i++) {
        MUST(!pthread_join(threads[i], NULL));
    }
    for (int i = 0; i < DEPTH; i++) {
        sleep_for_one(qp->send_cq);
    }
    barrier(to_child);
    MUST(waitpid(child, &status, 0) == child && !status);
    if (!posts_overlapped) {
        puts("apart");
    }
}

/* The guest is small, so the same memory repeats. Its size divides no GiB. */
static uint8_t *map_repeatedly(size_t size)
{
    const size_t real_size = 37 << 20;
    int memory = memfd_create("large", 0);
    uint8_t *start = mmap(NULL, size + real_size, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    MUST(start != MAP_FAILED && !ftruncate(memory, real_size));
    for (size_t at = 0; at < size; at += real_size) {
        MUST(mmap(start + at, real_size, PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_FIXED | MAP_POPULATE, memory,
                  0) != MAP_FAILED);
    }
    return start;
}

/* Each end writes to the other in turn, so both lkey and rkey are used. */
static void cross_at(const End *end, int peer, struct ibv_qp *qp,
                     struct ibv_mr *mr, uint64_t iova, size_t offset)
{
    enum { LENGTH = 6000 };
    uint8_t *bytes = (uint8_t *)mr->addr + offset;
    Place ours = { iova + offset, mr->rkey }, theirs;
    struct ibv_sge sge = { ours.addr, LENGTH, mr->lkey };
    struct ibv_send_wr *refused, wr = {
        .opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
        .send_flags = IBV_SEND_SIGNALED,
    };

    trade(peer, &ours, &theirs, sizeof(ours));
    wr.wr.rdma.remote_addr = theirs.addr;
    wr.wr.rdma.rkey = theirs.key;
    for (int writer = 0; writer < 2; writer++) {
        if (end->serves == writer) {
            compose(bytes, LENGTH, writer + 1);
            MUST(!ibv_post_send(qp, &wr, &refused));
            sleep_for_one(qp->send_cq);
        }
        barrier(peer);
        must_hold(bytes, LENGTH, writer + 1);
        barrier(peer);
    }
}

static void check_large_mr(const End *end, int peer)
{
    const size_t size = 2 * GIB + 12345;
    struct ibv_qp *qp = new_plain_qp(end, 1, 0);
    uint8_t *start = end->serves ? map_repeatedly(size + 1) + 1 : NULL;
    struct ibv_mr *mr = start ? register_region(end, start, size)
                              : new_region(end, 3 * 6000);
    uint64_t iova = (uintptr_t)mr->addr;
    size_t to_boundary = 2 * GIB - (iova + 3000) % GIB;

    connect_qp(peer, qp, 0, retries);
    cross_at(end, peer, qp, mr, iova, 0);
    cross_at(end, peer, qp, mr, iova, start ? to_boundary : 6000);
    cross_at(end, peer, qp, mr, iova, mr->length - 6000);
    MUST(!ibv_dereg_mr(mr));
}

static void check_iova(const End *end, int peer)
{
    const uint64_t iova = 0x123456700;
    static uint8_t memory[3 * 4096] __attribute__((aligned(4096)));
    struct ibv_qp *qp = new_plain_qp(end, 1, 0);
    struct ibv_mr *mr = ibv_reg_mr_iova(end->pd, memory + 0x700, 8000, iova,
                                        IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS);

    MUST(mr);
    connect_qp(peer, qp, 0, retries);
    cross_at(end, peer, qp, mr, iova, 2000);
    MUST(!ibv_dereg_mr(mr));
}

/* ibv_reg_mr_ex() is newer than the headers that the tests are built with. */
static void check_iova_ex(const End *end, int peer)
{
    enum { WITH_IOVA = 1, WITH_ADDR = 2 };
    static uint8_t memory[8000];
    struct {
        size_t length;
        int access;
        uint64_t comp_mask, iova;
        void *addr;
    } attr = { sizeof(memory), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
               WITH_IOVA | WITH_ADDR, 0x123456700, memory };
    struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *pd, void *attr) =
        dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_ex");
    struct ibv_qp *qp = new_plain_qp(end, 1, 0);

    MUST(reg_mr_ex);
    connect_qp(peer, qp, 0, retries);
    cross_at(end, peer, qp, reg_mr_ex(end->pd, &attr), attr.iova, 2000);
}

static int post_batch(struct ibv_qp_ex *qp, int first, int count)
{
    uint8_t bytes[MAX_INLINE];

    ibv_wr_start(qp);
    for (int number = first; number < first + count; number++) {
        qp->wr_flags = number == DEPTH - 1 ? IBV_SEND_SIGNALED : 0;
        compose(bytes, MAX_INLINE, number);
        ibv_wr_send_imm(qp, number);
        ibv_wr_set_inline_data(qp, bytes, MAX_INLINE);
    }
    return ibv_wr_complete(qp);
}

/* A batch that does not fit must leave nothing in the queue. */
static void check_batches(const End *end, int peer)
{
    struct ibv_cq *cq = new_inline_qp(end, 0)->send_cq;
    struct ibv_qp_init_attr_ex attr = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .pd = end->pd,
        .cap = { DEPTH, DEPTH, 1, 1, MAX_INLINE },
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(end->context, &attr);

    MUST(qp);
    connect_qp(peer, qp, 0, retries);
    if (end->serves) {
        barrier(peer);
        receive_inline(end, qp);
        return;
    }
    MUST(!post_batch(ibv_qp_to_qp_ex(qp), 0, DEPTH - 3));
    MUST(post_batch(ibv_qp_to_qp_ex(qp), 0, 4) == ENOMEM);
    MUST(!post_batch(ibv_qp_to_qp_ex(qp), DEPTH - 3, 3));
    barrier(peer);
    sleep_for_one(cq);
}

/* These are rules that the kernel would apply, if it knew of such objects. */
static void check_rules(const End *end, int peer)
{
    struct ibv_pd *pd = ibv_alloc_pd(end->context);
    struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
    struct ibv_cq *cq = ibv_create_cq(end->context, 4, NULL, NULL, 0);
    struct ibv_qp *uc = ibv_create_qp(end->pd, &(struct ibv_qp_init_attr) {
        .qp_type = IBV_QPT_UC, .send_cq = cq, .recv_cq = cq,
        .cap = { 1, 1, 1, 1 },
    });
    struct ibv_send_wr *refused, bad = {
        .opcode = IBV_WR_SEND, .num_sge = 1,
        .sg_list = &(struct ibv_sge) { 0, 1, 0xbad },
    };
    struct ibv_qp_attr recovery = {
        .qp_state = IBV_QPS_RTS, .cur_qp_state = IBV_QPS_SQE,
    };
    struct ibv_ah_attr self = {
        .is_global = true, .port_num = 1, .grh.sgid_index = 1,
    };
    struct ibv_ah *ah;
    struct ibv_wc wc;

    MUST(mw && ibv_dealloc_pd(pd) == EBUSY);
    MUST(!ibv_query_gid(end->context, 1, 1, &self.grh.dgid));
    ah = ibv_create_ah(pd, &self);
    MUST(ah && !ibv_dealloc_mw(mw) && ibv_dealloc_pd(pd) == EBUSY);
    MUST(!ibv_destroy_ah(ah) && !ibv_dealloc_pd(pd));
    MUST(!ibv_reg_mr(end->pd, &wc, 8, IBV_ACCESS_ON_DEMAND) &&
         errno == EOPNOTSUPP);
    MUST(!ibv_reg_dmabuf_mr(end->pd, 0, 8, 0, 0, 0) && errno == EOPNOTSUPP);
    MUST(!ibv_reg_mr_iova(end->pd, &wc, 8, 4,
                          IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS));

    connect_qp(peer, uc, 0, retries);
    MUST(!ibv_post_send(uc, &bad, &refused));
    while (!ibv_poll_cq(cq, 1, &wc)) {
        continue;
    }
    MUST(wc.status == IBV_WC_LOC_PROT_ERR);
    MUST(!ibv_modify_qp(uc, &recovery,
                        IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS));
}

/* On a device without the extension, the rest is not offered or accepted. */
static void check_alone(const End *end, int peer)
{
    struct ibv_cq *cq = ibv_create_cq(end->context, 4, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {
        .qp_type = IBV_QPT_UC, .send_cq = cq, .recv_cq = cq,
        .cap = { 1, 1, 1, 1 },
    };
    union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = 1 } };
    struct ibv_device_attr device;

    MUST(!ibv_query_device(end->context, &device));
    MUST(!device.max_mw && !device.max_mcast_grp && device.max_mr_size <= GIB);
    MUST(!(device.device_cap_flags & (IBV_DEVICE_MEM_WINDOW |
                                      IBV_DEVICE_MEM_MGT_EXTENSIONS |
                                      IBV_DEVICE_SRQ_RESIZE)));
    MUST(!ibv_alloc_mw(end->pd, IBV_MW_TYPE_2) && errno == EOPNOTSUPP);
    MUST(!ibv_create_qp(end->pd, &attr) && errno == EOPNOTSUPP);
    attr.qp_type = IBV_QPT_UD;
    MUST(ibv_attach_mcast(ibv_create_qp(end->pd, &attr), &group, 0) ==
         EOPNOTSUPP);
    MUST(ibv_resize_cq(cq, 1000) == EOPNOTSUPP);
    MUST(!ibv_reg_mr_iova(end->pd, &device, 8, 0, 0) && errno == EOPNOTSUPP);
}

int main(int argc, char **argv)
{
    static const Case cases[] = {
        { "inline", check_inline },
        { "threads", check_threads_and_fork },
        { "large", check_large_mr },
        { "iova", check_iova },
        { "iova-ex", check_iova_ex },
        { "batches", check_batches },
        { "rules", check_rules },
        { "alone", check_alone },
        {},
    };

    run_case(argc, argv, cases);
    return 0;
}
