/*
 * library-objects serve|call ADDRESS PORT CASE: checks the guest library's
 * objects at limits, under signals, and while they are changed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include "common.h"
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <time.h>

/* These are newer than the oldest headers that the tests are built with. */
enum { WITH_FLUSH = 1 << 11, WITH_ATOMIC_WRITE = 1 << 12 };
enum { ACCESS_FLUSH_GLOBAL = 1 << 8, ACCESS_FLUSH_PERSISTENT = 1 << 9 };
enum { WC_FLUSH = 8, WC_ATOMIC_WRITE = 9 };

typedef struct LaterCalls {
    void (*atomic_write)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr,
                         const void *bytes);
    void (*flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr,
                  size_t length, uint8_t type, uint8_t level);
} LaterCalls;

static const Retries retries = { .timeout = 14, .count = 7 };

static struct ibv_qp *new_qp(const End *end, enum ibv_qp_type type,
                             struct ibv_cq *cq, struct ibv_srq *srq,
                             uint64_t more_ops)
{
    struct ibv_qp *qp = ibv_create_qp_ex(end->context,
                                         &(struct ibv_qp_init_attr_ex) {
        .qp_type = type, .send_cq = cq, .recv_cq = cq, .srq = srq,
        .pd = end->pd, .cap = { 4, 16, 1, 1 }, .sq_sig_all = true,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | more_ops,
    });

    MUST(qp);
    return qp;
}

static struct ibv_cq *new_cq(const End *end)
{
    struct ibv_cq *cq = ibv_create_cq(end->context, 64, NULL, NULL, 0);

    MUST(cq);
    return cq;
}

static struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;

    while (!ibv_poll_cq(cq, 1, &wc)) {
        usleep(100);
    }
    return wc;
}

/* One batch, with an inline SEND for each letter */
static int send_letters(struct ibv_qp *qp, char *letters)
{
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

    ibv_wr_start(ex);
    for (char *letter = letters; *letter; letter++) {
        ibv_wr_send(ex);
        ibv_wr_set_inline_data(ex, letter, 1);
    }
    return ibv_wr_complete(ex);
}

static void await_successes(struct ibv_cq *cq, int count)
{
    while (count--) {
        MUST(next_completion(cq).status == IBV_WC_SUCCESS);
    }
}

static enum ibv_wc_status write_to(struct ibv_qp *qp, Place place, char *text)
{
    struct ibv_send_wr *refused, wr = {
        .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_INLINE,
        .sg_list = &(struct ibv_sge) { (uintptr_t)text, strlen(text) },
        .num_sge = 1, .wr.rdma = { place.addr, place.key },
    };

    MUST(!ibv_post_send(qp, &wr, &refused));
    return next_completion(qp->send_cq).status;
}

/* From here on, the kernel pins nothing more for this process. */
static void use_up_locked_memory(const End *end)
{
    static char byte;

    MUST(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit) { 4096, 4096 }));
    MUST(!setuid(65534));
    MUST(!ibv_reg_mr(end->pd, &byte, 1, 0) && errno == ENOMEM);
}

static void check_memlock(const End *end, int peer)
{
    const union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = 1 } };
    struct ibv_cq *cq = new_cq(end);
    struct ibv_qp *qp = new_qp(end, IBV_QPT_RC, cq, NULL, 0);
    struct ibv_qp *ud = new_qp(end, IBV_QPT_UD, cq, NULL, 0);
    struct ibv_mr *mr = new_region(end, 16);
    struct ibv_mr *moved = ibv_reg_mr_iova(end->pd, mr->addr, 16, 0, 0);
    struct ibv_mw *mw = ibv_alloc_mw(end->pd, IBV_MW_TYPE_1);
    Place ours = { (uintptr_t)mr->addr + 8 }, theirs;

    connect_qp(peer, qp, 0, retries);
    MUST(moved && mw && !ibv_attach_mcast(ud, &group, 0));
    MUST(!ibv_bind_mw(qp, mw, &(struct ibv_mw_bind) {
        .bind_info = { mr, ours.addr, 8, IBV_ACCESS_REMOTE_WRITE },
    }));
    await_successes(cq, 1);
    ours.key = mw->rkey;
    trade(peer, &ours, &theirs, sizeof(ours));
    use_up_locked_memory(end);

    /* Two SENDs wait for receives, so three more do not fit in four slots. */
    MUST(!send_letters(qp, "01") && send_letters(qp, "abc") == ENOMEM);
    barrier(peer);
    for (int i = 0; i < 8; i++) {
        post_receive_at(qp, mr, i, 1, i);
    }
    await_successes(cq, 2 * 2);
    barrier(peer);
    MUST(!send_letters(qp, "abc"));
    await_successes(cq, 2 * 3);
    MUST(!strcmp(mr->addr, "01abc"));

    MUST(!ibv_resize_cq(cq, 1000) && !ibv_detach_mcast(ud, &group, 0));
    MUST(ibv_dereg_mr(mr) == EBUSY && !ibv_dealloc_mw(mw));
    barrier(peer);
    MUST(end->serves || write_to(qp, theirs, "late") == IBV_WC_REM_ACCESS_ERR);
    barrier(peer);
    MUST(!ibv_dereg_mr(moved) && !ibv_dereg_mr(mr));
    MUST(!ibv_destroy_qp(qp) && !ibv_destroy_qp(ud) && !ibv_destroy_cq(cq));
    MUST(!ibv_dealloc_pd(end->pd) && !ibv_close_device(end->context));
}

static volatile sig_atomic_t signals_taken;

static void take_signal(int number)
{
    signals_taken++;
}

static void make_and_free_one_of_each(struct ibv_device *device)
{
    static char bytes[8];
    End end = { .context = ibv_open_device(device) };
    struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
    struct ibv_qp_init_attr init;
    struct ibv_port_attr port;
    struct ibv_srq *srq;
    struct ibv_cq *cq;
    struct ibv_qp *qp;

    MUST(end.context && !ibv_query_port(end.context, 1, &port));
    MUST(!ibv_get_pkey_index(end.context, 1, 0xffff));
    end.pd = ibv_alloc_pd(end.context);
    MUST(end.pd && !ibv_dereg_mr(register_region(&end, bytes, sizeof(bytes))));
    srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr) {});
    MUST(srq);
    cq = new_cq(&end);
    /* Only a context that has found the extension has UC. */
    qp = new_qp(&end, IBV_QPT_UC, cq, NULL, 0);
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT |
                        IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
    MUST(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
    MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_destroy_srq(srq));
    MUST(!ibv_dealloc_pd(end.pd) && !ibv_close_device(end.context));
}

/* On one of the two vCPUs, the device's interrupt comes to the other. */
static void check_signals(const End *end, int peer)
{
    struct itimerval often = { { 0, 1000 }, { 0, 1000 } };

    MUST(!sigaction(SIGALRM, &(struct sigaction) {
        .sa_handler = take_signal, .sa_flags = SA_RESTART,
    }, NULL));
    MUST(!setitimer(ITIMER_REAL, &often, NULL));
    for (int i = 0; i < 40 && end->serves; i++) {
        stay_on_cpu(i);
        make_and_free_one_of_each(end->context->device);
    }
    MUST(!setitimer(ITIMER_REAL, &(struct itimerval) {}, NULL));
    MUST(!end->serves || signals_taken);
    MUST(!ibv_dealloc_pd(end->pd) && !ibv_close_device(end->context));
}

static void *seek_nobody(void *pd)
{
    struct ibv_ah_attr nobody = {
        .is_global = true, .port_num = 1, .grh.sgid_index = 1,
        .grh.dgid.raw = { [10] = 0xff, 0xff, 192, 168, 77, 200 },
    };

    for (;;) {
        ibv_create_ah(pd, &nobody);
        pthread_testcancel();
    }
    return NULL;
}

/* A thread is cancelled within a verb, and a child frees what it inherits. */
static void check_endings(const End *end, int peer)
{
    struct ibv_cq *cq = new_cq(end);
    struct ibv_qp *qp = new_qp(end, IBV_QPT_RC, cq, NULL, 0);
    struct ibv_mw *mw = ibv_alloc_mw(end->pd, IBV_MW_TYPE_1);
    pthread_t thread;
    int status;

    MUST(!pthread_create(&thread, NULL, seek_nobody, end->pd));
    usleep(500000);
    MUST(!pthread_cancel(thread) && !pthread_join(thread, NULL));
    if (!fork()) {
        ibv_dealloc_mw(mw);
        _exit(ibv_destroy_qp(qp) || ibv_destroy_cq(cq));
    }
    MUST(wait(&status) > 0 && !status && !ibv_dealloc_mw(mw));
}

static void check_rereg(const End *end, int peer)
{
    const int writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    static char first[8], second[8];
    struct ibv_qp *qp = new_qp(end, IBV_QPT_RC, new_cq(end), NULL, 0);
    struct ibv_pd *other = ibv_alloc_pd(end->context);
    struct ibv_mr *mr = ibv_reg_mr(other, first, 0, 0);
    Place old, new;

    MUST(mr && !mr->length);
    connect_qp(peer, qp, 0, retries);
    MUST(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION |
                       IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS,
                       end->pd, first, 8, IBV_ACCESS_LOCAL_WRITE));
    MUST(mr->pd == end->pd && !ibv_dealloc_pd(other));
    old = trade_places(peer, mr);
    MUST(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
                       writable));
    /* A change that is refused leaves the MR as it was. */
    MUST(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)8, 8,
                      0) == IBV_REREG_MR_ERR_INPUT);
    barrier(peer);
    MUST(!write_to(qp, old, "one"));
    barrier(peer);
    MUST(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, 8,
                       0));
    new = trade_places(peer, mr);
    MUST(!write_to(qp, new, "two"));
    barrier(peer);
    MUST(end->serves || write_to(qp, old, "bad") == IBV_WC_REM_ACCESS_ERR);
    barrier(peer);
    MUST(!strcmp(first, "one") && !strcmp(second, "two"));
}

static int post_shared(struct ibv_srq *srq, struct ibv_mr *mr, int offset)
{
    struct ibv_recv_wr *refused, wr = {
        .num_sge = 1,
        .sg_list = &(struct ibv_sge) { (uintptr_t)mr->addr + offset, 1,
                                       mr->lkey },
    };

    return ibv_post_srq_recv(srq, &wr, &refused);
}

/* The caller ends without destroying anything, as a killed process would. */
static void check_srq(const End *end, int peer)
{
    struct ibv_srq_init_attr init = { .attr = { 4, 1 } };
    struct ibv_srq *srq = ibv_create_srq(end->pd, &init);
    struct ibv_cq *cq = new_cq(end);
    struct ibv_qp *early = new_qp(end, IBV_QPT_RC, cq, srq, 0), *late;
    struct ibv_mr *mr = new_region(end, 16);
    struct ibv_srq_attr attr = { .max_wr = 2 };
    int posted = 0;

    connect_qp(peer, early, 0, retries);
    while (!post_shared(srq, mr, posted)) {
        posted++;
    }
    MUST(posted == 4 && ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR) == EINVAL);
    barrier(peer);
    MUST(!send_letters(early, "a"));
    await_successes(cq, 2);
    attr = (struct ibv_srq_attr) { .max_wr = 7, .srq_limit = 1 };
    MUST(!ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT));
    MUST(!ibv_query_srq(srq, &attr) && attr.max_wr == 8 && attr.srq_limit == 1);
    while (!post_shared(srq, mr, posted)) {
        posted++;
    }
    MUST(posted == 1 + 8);
    late = new_qp(end, IBV_QPT_RC, cq, srq, 0);
    connect_qp(peer, late, 0, retries);
    MUST(!send_letters(early, "bcde"));
    await_successes(cq, 2 * 4);
    barrier(peer);
    MUST(!send_letters(late, "fg"));
    await_successes(cq, 2 * 2);
    MUST(!strcmp(mr->addr, "abcdefg"));
    barrier(peer);
    MUST(!ibv_destroy_qp(late) && ibv_destroy_srq(srq) == EBUSY);
    MUST(!end->serves || (!ibv_destroy_qp(early) && !ibv_destroy_srq(srq)));
}

typedef struct Times {
    uint64_t device, wall;
} Times;

static Times times_now(const End *end)
{
    struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
    struct timespec wall;

    MUST(!ibv_query_rt_values_ex(end->context, &values));
    MUST(!clock_gettime(CLOCK_REALTIME, &wall));
    return (Times) { values.raw_clock.tv_nsec,
                     wall.tv_sec * 1000000000ULL + wall.tv_nsec };
}

/* A completion has the time at which it came, however late it is polled. */
static void check_times(const End *end, int peer)
{
    const uint64_t slack = 400000000;
    struct ibv_cq_ex *cq = ibv_create_cq_ex(end->context,
                                            &(struct ibv_cq_init_attr_ex) {
        .cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                              IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    });
    struct ibv_qp *qp = new_qp(end, IBV_QPT_RC, ibv_cq_ex_to_cq(cq), NULL, 0);
    struct ibv_device_attr_ex device;
    struct utsname system;
    Times before, after;

    MUST(!uname(&system));
    MUST(ibv_query_qp_data_in_order(qp, IBV_WR_RDMA_WRITE, 0) ==
         !strcmp(system.machine, "x86_64"));
    MUST(!ibv_query_device_ex(end->context, NULL, &device));
    MUST(device.hca_core_clock == 1000000 && device.completion_timestamp_mask);
    connect_qp(peer, qp, 0, retries);
    post_receive_at(qp, new_region(end, 1), 0, 1, 0);
    before = times_now(end);
    barrier(peer);
    if (!end->serves) {
        MUST(!send_letters(qp, "x"));
        await_successes(qp->send_cq, 1);
    }
    barrier(peer);
    after = times_now(end);
    if (end->serves) {
        sleep(1);
        MUST(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr) {}));
        MUST(ibv_wc_read_completion_ts(cq) > before.device);
        MUST(ibv_wc_read_completion_ts(cq) < after.device);
        MUST(ibv_wc_read_completion_wallclock_ns(cq) > before.wall - slack);
        MUST(ibv_wc_read_completion_wallclock_ns(cq) < after.wall + slack);
        ibv_end_poll(cq);
    }
}

static struct ibv_wc flush(struct ibv_qp_ex *ex, Place place)
{
    ibv_wr_start(ex);
    ((LaterCalls *)(&ex->wr_abort + 1))->flush(ex, place.key, place.addr, 16,
                                               1, 0);
    MUST(!ibv_wr_complete(ex));
    return next_completion(ex->qp_base.send_cq);
}

static void check_placement(const End *end, int peer)
{
    const int access = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS;
    struct ibv_qp *qp = new_qp(end, IBV_QPT_RC, new_cq(end), NULL,
                               WITH_FLUSH | WITH_ATOMIC_WRITE);
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);
    struct ibv_mr *plain = new_region(end, 16);
    struct ibv_mr *mr = ibv_reg_mr(end->pd, plain->addr, 16,
                                   access | ACCESS_FLUSH_GLOBAL);
    Place theirs, unflushable = trade_places(peer, plain);
    struct ibv_wc wc;

    MUST(mr && !ibv_reg_mr(end->pd, plain->addr, 16,
                           access | ACCESS_FLUSH_PERSISTENT));
    connect_qp(peer, qp, 0, retries);
    MUST(!ibv_modify_qp(qp, &(struct ibv_qp_attr) {
        .qp_access_flags = REMOTE_ACCESS | ACCESS_FLUSH_GLOBAL,
    }, IBV_QP_ACCESS_FLAGS));
    theirs = trade_places(peer, mr);
    ibv_wr_start(ex);
    ((LaterCalls *)(&ex->wr_abort + 1))->atomic_write(ex, theirs.key,
                                                      theirs.addr, "8 bytes!");
    MUST(!ibv_wr_complete(ex));
    wc = next_completion(qp->send_cq);
    MUST(!wc.status && (int)wc.opcode == WC_ATOMIC_WRITE);
    wc = flush(ex, theirs);
    MUST(!wc.status && (int)wc.opcode == WC_FLUSH);
    barrier(peer);
    MUST(!strcmp(mr->addr, "8 bytes!"));
    MUST(end->serves || flush(ex, unflushable).status == IBV_WC_REM_ACCESS_ERR);
}

int main(int argc, char **argv)
{
    static const Case cases[] = {
        { "memlock", check_memlock },
        { "signals", check_signals },
        { "endings", check_endings },
        { "rereg", check_rereg },
        { "srq", check_srq },
        { "times", check_times },
        { "placement", check_placement },
        {},
    };

    run_case(argc, argv, cases);
    return 0;
}
