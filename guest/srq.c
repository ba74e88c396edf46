/*
 * Shared receive queues
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

static int srq_tell_kernel(Srq *srq, uint32_t limit)
{
    struct ibv_srq *verbs = &srq->verbs;
    struct ib_uverbs_create_srq in = {
        .user_handle = (uintptr_t)verbs,
        .pd_handle = KERNEL_HANDLE(verbs->pd),
        .max_wr = srq->rq.ring.depth,
        .max_sge = srq->rq.max_sge,
        .srq_limit = limit,
    };
    struct pvrdma_create_srq driver_in = { (uintptr_t)srq->pages, srq->size };
    struct ib_uverbs_create_srq_resp out = {};
    struct pvrdma_create_srq_resp driver_out = {};
    int error = KERNEL(verbs->context, CREATE_SRQ, BYTES(in), BYTES(out),
                       BYTES(driver_in), BYTES(driver_out));

    verbs->handle = out.srq_handle | OUR_HANDLE;
    srq->rq.doorbell_value = driver_out.srqn | PVRDMA_UAR_SRQ_RECV;
    return error;
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd,
                                      struct ibv_srq_init_attr *init)
{
    Context *context = context_of(pd->context);
    struct ibv_srq_attr *attr = &init->attr;
    int error;
    Srq *srq;

    if (!IS_OURS(pd)) {
        return REAL(ibv_create_srq)(pd, init);
    }
    if (!context->stock.max_srq) {
        return fail_with(EOPNOTSUPP);
    }
    if (attr->max_wr > (uint32_t)context->stock.max_srq_wr ||
        attr->max_sge > (uint32_t)context->stock.max_srq_sge) {
        return fail_with(EINVAL);
    }
    srq = calloc(1, sizeof(*srq));
    if (!srq) {
        return NULL;
    }
    srq->verbs.context = pd->context;
    srq->verbs.srq_context = init->srq_context;
    srq->verbs.pd = pd;
    pthread_mutex_init(&srq->verbs.mutex, NULL);
    pthread_cond_init(&srq->verbs.cond, NULL);
    srq->size = PAGE_BYTES + rq_shape(&srq->rq, attr->max_wr, attr->max_sge);
    srq->pages = pages_alloc(srq->size);
    error = srq->pages ? srq_tell_kernel(srq, attr->srq_limit) : ENOMEM;
    if (error) {
        pages_free(srq->pages, srq->size);
        free(srq);
        return fail_with(error);
    }
    ring_place(&srq->rq.ring, srq->pages, OTHER_INDICES, PAGE_BYTES);
    srq->rq.doorbell = doorbell_at(context, PVRDMA_UAR_SRQ_OFFSET);
    attr->max_wr = srq->rq.ring.depth;
    attr->max_sge = srq->rq.max_sge;
    return &srq->verbs;
}

EXPORT int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr,
                          int mask)
{
    struct ib_uverbs_modify_srq in = {
        KERNEL_HANDLE(srq), mask, attr->max_wr, attr->srq_limit,
    };

    if (!IS_OURS(srq)) {
        return REAL(ibv_modify_srq)(srq, attr, mask);
    }
    return KERNEL(srq->context, MODIFY_SRQ, BYTES(in));
}

EXPORT int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    struct ib_uverbs_query_srq in = { .srq_handle = KERNEL_HANDLE(srq) };
    struct ib_uverbs_query_srq_resp out = {};
    int error;

    if (!IS_OURS(srq)) {
        return REAL(ibv_query_srq)(srq, attr);
    }
    error = KERNEL(srq->context, QUERY_SRQ, BYTES(in), BYTES(out));
    if (!error) {
        *attr = (struct ibv_srq_attr) {
            out.max_wr, out.max_sge, out.srq_limit,
        };
    }
    return error;
}

EXPORT int ibv_destroy_srq(struct ibv_srq *verbs)
{
    struct ib_uverbs_destroy_srq in = { .srq_handle = KERNEL_HANDLE(verbs) };
    struct ib_uverbs_destroy_srq_resp out = {};
    Srq *srq = (Srq *)verbs;
    int error;

    if (!IS_OURS(verbs)) {
        return REAL(ibv_destroy_srq)(verbs);
    }
    error = KERNEL(verbs->context, DESTROY_SRQ, BYTES(in), BYTES(out));
    if (error) {
        return error;
    }
    kernel_await_acks(&verbs->mutex, &verbs->cond, &verbs->events_completed,
                      out.events_reported);
    pages_free(srq->pages, srq->size);
    free(srq);
    return 0;
}
