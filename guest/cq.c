/*
 * Extended CQs, and resizing any CQ
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

/* Hints, which a CQ may ignore. */
#define HARMLESS_FLAGS IBV_CREATE_CQ_ATTR_SINGLE_THREADED

struct ibv_cq *cq_real(struct ibv_cq *cq)
{
    if (cq && context_of(cq->context) &&
        cq->async_events_completed == PROXY_MARK) {
        return ((Cq *)cq)->real;
    }
    return cq;
}

struct ibv_cq *cq_visible(struct ibv_cq *cq)
{
    Cq *ours = object_of_event(context_of(cq->context), cq->handle, cq);

    return ours ? ibv_cq_ex_to_cq(&ours->proxy) : cq;
}

int cq_poll(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
    if (cq->async_events_completed == PROXY_MARK) {
        cq = ((Cq *)cq)->real;
    }
    return context_of(cq->context)->provider.poll_cq(cq, count, wc);
}

int cq_req_notify(struct ibv_cq *cq, int solicited_only)
{
    return context_of(cq->context)->provider.req_notify_cq(cq_real(cq),
                                                           solicited_only);
}

static int cq_next_poll(struct ibv_cq_ex *proxy)
{
    Cq *cq = (Cq *)proxy;
    int count = cq_poll(cq->real, 1, &cq->wc);

    if (count <= 0) {
        return count ? EIO : ENOENT;
    }
    proxy->wr_id = cq->wc.wr_id;
    proxy->status = cq->wc.status;
    return 0;
}

static void cq_end_poll(struct ibv_cq_ex *proxy)
{
    pthread_mutex_unlock(&((Cq *)proxy)->lock);
}

/* After a failure the program does not call end_poll. */
static int cq_start_poll(struct ibv_cq_ex *proxy, struct ibv_poll_cq_attr *attr)
{
    int error;

    if (attr && attr->comp_mask) {
        return with_errno(EINVAL);
    }
    pthread_mutex_lock(&((Cq *)proxy)->lock);
    error = cq_next_poll(proxy);
    if (error) {
        cq_end_poll(proxy);
    }
    return error;
}

#define READER(type, field)                              \
    static type cq_read_##field(struct ibv_cq_ex *proxy) \
    {                                                    \
        return ((Cq *)proxy)->wc.field;                  \
    }

READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, vendor_err)
READER(uint32_t, byte_len)
READER(__be32, imm_data)
READER(uint32_t, qp_num)
READER(uint32_t, src_qp)
READER(unsigned, wc_flags)
READER(uint32_t, slid)
READER(uint8_t, sl)
READER(uint8_t, dlid_path_bits)

static bool cq_attr_is_supported(const struct ibv_cq_init_attr_ex *attr)
{
    if (attr->wc_flags & ~(uint64_t)IBV_WC_STANDARD_FLAGS ||
        attr->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS) {
        return false;
    }
    return !attr->comp_mask || !(attr->flags & ~HARMLESS_FLAGS);
}

struct ibv_cq_ex *cq_create_ex(struct ibv_context *verbs,
                               struct ibv_cq_init_attr_ex *attr)
{
    Context *context = context_of(verbs);
    struct ibv_cq *real;
    Cq *cq;

    if (!cq_attr_is_supported(attr)) {
        return fail_with(EOPNOTSUPP);
    }
    if (!attr->cqe || attr->cqe > (uint32_t)context->stock.max_cqe) {
        return fail_with(EINVAL);
    }
    real = REAL(ibv_create_cq)(verbs, attr->cqe, attr->cq_context,
                               attr->channel, attr->comp_vector);
    if (!real) {
        return NULL;
    }
    cq = calloc(1, sizeof(*cq));
    if (!cq || !object_add(context, real->handle, real, cq)) {
        free(cq);
        REAL(ibv_destroy_cq)(real);
        return fail_with(ENOMEM);
    }
    cq->real = real;
    pthread_mutex_init(&cq->lock, NULL);
    cq->proxy = (struct ibv_cq_ex) {
        .context = verbs,
        .channel = real->channel,
        .cq_context = real->cq_context,
        .handle = real->handle,
        .cqe = real->cqe,
        .async_events_completed = PROXY_MARK,
        .start_poll = cq_start_poll,
        .next_poll = cq_next_poll,
        .end_poll = cq_end_poll,
        .read_opcode = cq_read_opcode,
        .read_vendor_err = cq_read_vendor_err,
        .read_byte_len = cq_read_byte_len,
        .read_imm_data = cq_read_imm_data,
        .read_qp_num = cq_read_qp_num,
        .read_src_qp = cq_read_src_qp,
        .read_wc_flags = cq_read_wc_flags,
        .read_slid = cq_read_slid,
        .read_sl = cq_read_sl,
        .read_dlid_path_bits = cq_read_dlid_path_bits,
    };
    return &cq->proxy;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *visible)
{
    Context *context = context_of(visible->context);
    uint32_t handle = visible->handle;
    Cq *cq = object_at(context, handle);
    int error;

    if (!cq) {
        return REAL(ibv_destroy_cq)(visible);
    }
    object_remove(context, handle);
    error = REAL(ibv_destroy_cq)(cq->real);
    if (error) {
        object_add(context, handle, cq->real, cq);
        return error;
    }
    free(cq);
    return 0;
}

/*
 * The request must name the CQ, but the provider hides the CQ's handle on the
 * device. So we make a temporary QP on the CQ, and name the QP.
 */
static int cq_resize_on_device(struct ibv_cq *real, int size)
{
    struct ibv_qp_init_attr attr = {
        .qp_type = IBV_QPT_RC, .send_cq = real, .recv_cq = real,
    };
    struct ibv_pd *pd = REAL(ibv_alloc_pd)(real->context);
    struct ibv_qp *qp = pd ? REAL(ibv_create_qp)(pd, &attr) : NULL;
    int error = ENOMEM;

    if (qp) {
        error = extension_call(pd, &(PvrdmaExtRequest) {
            .op = PVRDMA_EXT_RESIZE_CQ, .qpn = qp->qp_num, .count = size,
        });
        REAL(ibv_destroy_qp)(qp);
    }
    if (pd) {
        REAL(ibv_dealloc_pd)(pd);
    }
    return error;
}

EXPORT int ibv_resize_cq(struct ibv_cq *cq, int size)
{
    Context *context = context_of(cq->context);
    int error;

    if (!context) {
        return REAL(ibv_resize_cq)(cq, size);
    }
    if (size < 1 || size > context->stock.max_cqe) {
        return with_errno(EINVAL);
    }
    /* A CQ may have more room than was asked for, but its ring cannot grow. */
    if (!context->extended) {
        return size <= cq->cqe ? 0 : with_errno(EOPNOTSUPP);
    }
    error = cq_resize_on_device(cq_real(cq), size);
    if (!error) {
        cq->cqe = size;
    }
    return with_errno(error);
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel,
                            struct ibv_cq **cq, void **cq_context)
{
    int result = REAL(ibv_get_cq_event)(channel, cq, cq_context);

    if (!result) {
        *cq = cq_visible(*cq);
        *cq_context = (*cq)->cq_context;
    }
    return result;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    REAL(ibv_ack_cq_events)(cq_real(cq), count);
}
