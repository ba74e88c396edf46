/*
 * Creating, modifying and destroying QPs
 *
 * The kernel driver knows no UC. So we ask the driver for an RC QP, which the
 * device then turns into a UC QP.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

/* As on rxe, a QP can send inline at least as many bytes as its SGEs occupy. */
#define LEAST_INLINE(cap) ((cap)->max_send_sge * sizeof(struct ibv_sge))

#define RC_RESPONDER (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RC_REQUESTER (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | \
                      IBV_QP_MAX_QP_RD_ATOMIC)

struct ibv_qp *qp_real(struct ibv_qp *qp)
{
    if (context_of(qp->context) && qp->events_completed == PROXY_MARK) {
        return ((Qp *)qp)->real;
    }
    return qp;
}

static int qp_check_attr(Context *context,
                         const struct ibv_qp_init_attr_ex *attr)
{
    const uint32_t known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
                           IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    const struct ibv_qp_cap *cap = &attr->cap;
    uint32_t max_wr = context->stock.max_qp_wr;
    uint32_t max_sge = context->stock.max_sge;
    bool has_type = attr->qp_type == IBV_QPT_RC ||
                    attr->qp_type == IBV_QPT_UD ||
                    (attr->qp_type == IBV_QPT_UC && context->extended);

    /* The provider would silently round some large sizes to small ones. */
    if (cap->max_send_wr > max_wr || cap->max_send_sge > max_sge ||
        cap->max_inline_data > MAX_INLINE) {
        return with_errno(EINVAL);
    }
    if (!attr->srq &&
        (cap->max_recv_wr > max_wr || cap->max_recv_sge > max_sge)) {
        return with_errno(EINVAL);
    }
    if (!has_type || attr->comp_mask & ~known ||
        (attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS &&
         attr->create_flags)) {
        return with_errno(EOPNOTSUPP);
    }
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->send_cq ||
        !attr->recv_cq) {
        return with_errno(EINVAL);
    }
    return 0;
}

static int qp_create_real(Qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp_init_attr stock = {
        .qp_context = attr->qp_context,
        .send_cq = cq_real(attr->send_cq),
        .recv_cq = cq_real(attr->recv_cq),
        .srq = attr->srq,
        .cap = attr->cap,
        .qp_type = attr->qp_type == IBV_QPT_UC ? IBV_QPT_RC : attr->qp_type,
        .sq_sig_all = attr->sq_sig_all,
    };

    stock.cap.max_inline_data = 0;
    qp->real = REAL(ibv_create_qp)(attr->pd, &stock);
    if (!qp->real) {
        return errno ?: ENOMEM;
    }
    qp->cap = stock.cap;
    qp->cap.max_inline_data = MAX(attr->cap.max_inline_data,
                                  LEAST_INLINE(&stock.cap));
    if (attr->qp_type != IBV_QPT_UC) {
        return 0;
    }
    return extension_call(attr->pd, &(PvrdmaExtRequest) {
        .op = PVRDMA_EXT_MAKE_UC, .qpn = qp->real->qp_num,
    });
}

static void qp_choose_visible(Qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp *real = qp->real;

    qp->visible = real;
    if (!qp->batch && qp->type == real->qp_type &&
        attr->send_cq == real->send_cq && attr->recv_cq == real->recv_cq) {
        return;
    }
    qp->visible = &qp->proxy.qp_base;
    *qp->visible = (struct ibv_qp) {
        .context = real->context,
        .qp_context = real->qp_context,
        .pd = real->pd,
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .srq = real->srq,
        .handle = real->handle,
        .qp_num = real->qp_num,
        .state = real->state,
        .qp_type = qp->type,
        .events_completed = PROXY_MARK,
    };
}

static void qp_free(Qp *qp)
{
    inline_slots_free(qp);
    batch_free(qp->batch);
    free(qp->groups);
    free(qp);
}

static int qp_set_up(Qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    int error = qp_create_real(qp, attr);

    if (!error && attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        error = batch_new(qp, attr->send_ops_flags);
    }
    /* Most QPs ask for no inline data, and need no slots unless they use it. */
    if (!error && attr->cap.max_inline_data) {
        error = inline_slots_alloc(qp);
    }
    if (error) {
        return error;
    }
    qp_choose_visible(qp, attr);
    return object_add(qp->context, qp->real->handle, qp->real, qp) ? 0 : ENOMEM;
}

struct ibv_qp *qp_create_ex(struct ibv_context *verbs,
                            struct ibv_qp_init_attr_ex *attr)
{
    Context *context = context_of(verbs);
    int error = qp_check_attr(context, attr);
    Qp *qp;

    if (error) {
        return fail_with(error);
    }
    qp = calloc(1, sizeof(*qp));
    if (!qp) {
        return NULL;
    }
    qp->context = context;
    qp->type = attr->qp_type;
    qp->plain_opcodes = qp_plain_opcodes(qp);
    pthread_mutex_init(&qp->slots_lock, NULL);
    pthread_mutex_init(&qp->groups_lock, NULL);
    error = qp_set_up(qp, attr);
    if (error) {
        if (qp->real) {
            REAL(ibv_destroy_qp)(qp->real);
        }
        qp_free(qp);
        return fail_with(error);
    }
    attr->cap = qp->cap;
    return qp->visible;
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd,
                                    struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex full = {
        .qp_context = attr->qp_context,
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .srq = attr->srq,
        .cap = attr->cap,
        .qp_type = attr->qp_type,
        .sq_sig_all = attr->sq_sig_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = pd,
    };
    struct ibv_qp *qp;

    if (!context_of(pd->context)) {
        return REAL(ibv_create_qp)(pd, attr);
    }
    qp = qp_create_ex(pd->context, &full);
    attr->cap = full.cap;
    return qp;
}

EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *visible)
{
    Qp *qp = qp_of(visible);

    if (!qp) {
        return REAL(ibv_qp_to_qp_ex)(visible);
    }
    return qp->batch ? &qp->proxy : NULL;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *visible)
{
    uint32_t handle = visible->handle;
    Qp *qp = qp_of(visible);
    int error;

    if (!qp) {
        return REAL(ibv_destroy_qp)(visible);
    }
    if (qp->num_groups) {
        return with_errno(EBUSY);
    }
    object_remove(qp->context, handle);
    error = REAL(ibv_destroy_qp)(qp->real);
    if (error) {
        object_add(qp->context, handle, qp->real, qp);
        return error;
    }
    qp_free(qp);
    return 0;
}

static bool qp_is_in_sqe(Qp *qp)
{
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;

    return !REAL(ibv_query_qp)(qp->real, &attr, IBV_QP_STATE, &init) &&
           attr.qp_state == IBV_QPS_SQE;
}

/* The kernel takes the QP for RC, and demands attributes that UC lacks. */
static int qp_modify_uc(Qp *qp, const struct ibv_qp_attr *wanted, int mask)
{
    struct ibv_qp_attr attr = *wanted;

    if (mask & (RC_RESPONDER | RC_REQUESTER)) {
        return with_errno(EINVAL);
    }
    /* RC has no SQE, so the kernel allows no attribute on leaving SQE. */
    if (mask & IBV_QP_STATE && attr.qp_state == IBV_QPS_RTS &&
        qp_is_in_sqe(qp)) {
        int error = REAL(ibv_modify_qp)(qp->real, &attr, IBV_QP_STATE);

        if (error) {
            return error;
        }
        mask &= ~IBV_QP_CUR_STATE;
    }
    if (mask & IBV_QP_STATE && attr.qp_state == IBV_QPS_RTR) {
        mask |= RC_RESPONDER;
    } else if (mask & IBV_QP_STATE && qp->real->state == IBV_QPS_RTR &&
               attr.qp_state == IBV_QPS_RTS) {
        mask |= RC_REQUESTER;
    }
    attr.max_dest_rd_atomic = 0;
    attr.min_rnr_timer = 0;
    attr.timeout = 0;
    attr.retry_cnt = 0;
    attr.rnr_retry = 0;
    attr.max_rd_atomic = 0;
    return REAL(ibv_modify_qp)(qp->real, &attr, mask);
}

EXPORT int ibv_modify_qp(struct ibv_qp *visible, struct ibv_qp_attr *attr,
                         int mask)
{
    Qp *qp = qp_of(visible);
    int error;

    if (!qp) {
        return REAL(ibv_modify_qp)(visible, attr, mask);
    }
    if (qp->type == IBV_QPT_UC) {
        error = qp_modify_uc(qp, attr, mask);
    } else {
        error = REAL(ibv_modify_qp)(qp->real, attr, mask);
    }
    qp->visible->state = qp->real->state;
    return error;
}

EXPORT int ibv_query_qp(struct ibv_qp *visible, struct ibv_qp_attr *attr,
                        int mask, struct ibv_qp_init_attr *init)
{
    Qp *qp = qp_of(visible);
    int error = REAL(ibv_query_qp)(qp_real(visible), attr, mask, init);

    if (error || !qp) {
        return error;
    }
    qp->visible->state = qp->real->state;
    /* For a QP in RESET, the driver gives sizes of 0. */
    attr->cap = qp->cap;
    init->cap = qp->cap;
    init->qp_type = qp->type;
    init->qp_context = qp->visible->qp_context;
    init->send_cq = qp->visible->send_cq;
    init->recv_cq = qp->visible->recv_cq;
    return 0;
}
