/*
 * Posting: inline data, and the opcodes that the provider does not know
 *
 * A chain of requests that needs neither goes to the provider as it is.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

/* Requests that are rewritten for one call of the provider */
#define CHUNK 16

#define PLAIN_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED)

typedef struct Rewritten {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
    struct ibv_send_wr *original;
    bool has_slot;
} Rewritten;

bool qp_has_opcode(const Qp *qp, enum ibv_wr_opcode opcode)
{
    switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
        return true;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return qp->type != IBV_QPT_UD;
    case IBV_WR_RDMA_READ:
        return qp->type == IBV_QPT_RC;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return qp->type == IBV_QPT_RC &&
               qp->context->stock.atomic_cap != IBV_ATOMIC_NONE;
    case IBV_WR_LOCAL_INV:
    case IBV_WR_BIND_MW:
        return qp->type != IBV_QPT_UD && qp->context->extended;
    case IBV_WR_SEND_WITH_INV:
        return qp->type == IBV_QPT_RC && qp->context->extended;
    default:
        return false;
    }
}

uint32_t qp_plain_opcodes(const Qp *qp)
{
    uint32_t opcodes = 0;

    for (int opcode = 0; opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD; opcode++) {
        opcodes |= qp_has_opcode(qp, opcode) << opcode;
    }
    return opcodes;
}

/*
 * The ring holds at most max_send_wr requests that have not completed. A chunk
 * more is needed, since we copy before we know whether the ring has room.
 */
int inline_slots_alloc(Qp *qp)
{
    size_t num_slots = qp->cap.max_send_wr + CHUNK;
    size_t size = num_slots * qp->cap.max_inline_data;
    void *pages = pages_alloc(size);

    if (!pages) {
        return with_errno(ENOMEM);
    }
    qp->slots = REAL(ibv_reg_mr_iova2)(qp->real->pd, pages, size,
                                       (uintptr_t)pages,
                                       IBV_ACCESS_LOCAL_WRITE);
    if (!qp->slots) {
        pages_free(pages, size);
        return with_errno(ENOMEM);
    }
    qp->num_slots = num_slots;
    return 0;
}

void inline_slots_free(Qp *qp)
{
    if (qp->slots) {
        struct ibv_mr slots = *qp->slots;

        REAL(ibv_dereg_mr)(qp->slots);
        pages_free(slots.addr, slots.length);
    }
}

bool is_send_or_write(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
           opcode == IBV_WR_SEND_WITH_INV || opcode == IBV_WR_RDMA_WRITE ||
           opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Gather the data in the next slot, and make the slot the request's one SGE. */
static int rewrite_inline(Qp *qp, Rewritten *out)
{
    const struct ibv_send_wr *wr = out->original;
    uint64_t length = 0;
    char *slot;

    for (int i = 0; i < wr->num_sge; i++) {
        length += wr->sg_list[i].length;
    }
    if (length > qp->cap.max_inline_data) {
        return with_errno(EINVAL);
    }
    if (!qp->slots && inline_slots_alloc(qp)) {
        return with_errno(ENOMEM);
    }
    slot = qp->slots->addr + (size_t)qp->next_slot * qp->cap.max_inline_data;
    out->sge = (struct ibv_sge) { (uintptr_t)slot, length, qp->slots->lkey };
    for (int i = 0; i < wr->num_sge; i++) {
        if (wr->sg_list[i].length) {
            slot = mempcpy(slot, (void *)(uintptr_t)wr->sg_list[i].addr,
                           wr->sg_list[i].length);
        }
    }
    out->wr.sg_list = &out->sge;
    out->wr.num_sge = 1;
    out->has_slot = true;
    qp->next_slot = (qp->next_slot + 1) % qp->num_slots;
    return 0;
}

static int rewrite_bind(Rewritten *out, enum ibv_mw_type type)
{
    const struct ibv_send_wr *wr = out->original;
    const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
    struct ibv_mw *mw = wr->bind_mw.mw;
    const uint32_t own_byte = 0xff;

    if (!mw || mw->type != type || (info->length && !info->mr)) {
        return with_errno(EINVAL);
    }
    out->sge = (struct ibv_sge) {
        .addr = info->addr,
        .lkey = info->mr ? info->mr->lkey : 0,
    };
    out->wr.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    out->wr.send_flags |= PVRDMA_EXT_SEND_BIND;
    out->wr.sg_list = &out->sge;
    out->wr.num_sge = 1;
    out->wr.imm_data = htobe32(info->mw_access_flags);
    out->wr.wr.rdma.remote_addr = info->length;
    /* Only the low byte of a window's key is the program's to choose. */
    out->wr.wr.rdma.rkey = (mw->handle & ~own_byte) |
                           (wr->bind_mw.rkey & own_byte);
    return 0;
}

static void rewrite_invalidation(Rewritten *out, uint32_t flag)
{
    out->wr.opcode = IBV_WR_SEND_WITH_IMM;
    out->wr.send_flags |= flag;
    out->wr.imm_data = htobe32(out->original->invalidate_rkey);
}

static int rewrite(Qp *qp, struct ibv_send_wr *wr, enum ibv_mw_type mw_type,
                   Rewritten *out)
{
    *out = (Rewritten) { .wr = *wr, .original = wr };
    out->wr.next = NULL;
    out->wr.send_flags &= PLAIN_FLAGS;
    if (!qp_has_opcode(qp, wr->opcode)) {
        return with_errno(EINVAL);
    }
    if (wr->opcode == IBV_WR_BIND_MW) {
        return rewrite_bind(out, mw_type);
    }
    if (wr->opcode == IBV_WR_LOCAL_INV) {
        rewrite_invalidation(out, PVRDMA_EXT_SEND_LOCAL_INV);
        out->wr.num_sge = 0;
        return 0;
    }
    if (wr->opcode == IBV_WR_SEND_WITH_INV) {
        rewrite_invalidation(out, PVRDMA_EXT_SEND_WITH_INV);
    }
    /* Adapters ignore the flag on other opcodes. */
    if (wr->send_flags & IBV_SEND_INLINE && is_send_or_write(wr->opcode)) {
        return rewrite_inline(qp, out);
    }
    return 0;
}

/* Returns an errno, with *bad_wr at the program's first unposted request. */
static int post_chunk(Qp *qp, Rewritten *chunk, int count,
                      struct ibv_send_wr **bad_wr)
{
    struct ibv_send_wr *refused = &chunk[0].wr;
    int error;

    for (int i = 1; i < count; i++) {
        chunk[i - 1].wr.next = &chunk[i].wr;
    }
    qp->room -= MIN(qp->room, count);
    error = qp->context->provider.post_send(qp->real, &chunk[0].wr, &refused);
    if (!error) {
        return 0;
    }
    *bad_wr = ((Rewritten *)refused)->original;
    /* Give back the unposted requests' slots, which were the last taken. */
    for (Rewritten *at = (Rewritten *)refused; at < chunk + count; at++) {
        if (at->has_slot) {
            qp->next_slot = (qp->next_slot + qp->num_slots - 1) % qp->num_slots;
        }
    }
    return error;
}

static int post_locked(Qp *qp, struct ibv_send_wr *wr,
                       enum ibv_mw_type mw_type, struct ibv_send_wr **bad_wr)
{
    Rewritten chunk[CHUNK];
    int error = 0;

    while (wr && !error) {
        int count = 0;

        while (wr && !error && count < CHUNK) {
            error = rewrite(qp, wr, mw_type, &chunk[count]);
            if (error) {
                *bad_wr = wr;
            } else {
                count++;
                wr = wr->next;
            }
        }
        /* What comes before a bad request is posted, and may fail sooner. */
        if (count) {
            error = post_chunk(qp, chunk, count, bad_wr) ?: error;
        }
    }
    return error;
}

static int post_rewritten(Qp *qp, struct ibv_send_wr *wr,
                          enum ibv_mw_type mw_type, struct ibv_send_wr **bad_wr)
{
    int error;

    pthread_mutex_lock(&qp->slots_lock);
    error = post_locked(qp, wr, mw_type, bad_wr);
    pthread_mutex_unlock(&qp->slots_lock);
    return with_errno(error);
}

/* The provider does not say how full its queue is, but our device does. */
static bool lacks_room(Qp *qp, uint32_t count)
{
    PvrdmaExtRequest request = {
        .op = PVRDMA_EXT_SEND_ROOM, .qpn = qp->real->qp_num,
    };

    if (count <= qp->room || !qp->context->extended ||
        extension_call(qp->real->pd, &request)) {
        return false;
    }
    qp->room = request.count;
    return count > qp->room;
}

/* The provider would post the requests that fit, and cannot undo a post. */
int qp_post_all_or_none(Qp *qp, struct ibv_send_wr *wr, uint32_t count)
{
    struct ibv_send_wr *refused;
    int error = ENOMEM;

    pthread_mutex_lock(&qp->slots_lock);
    if (count == 1 || !lacks_room(qp, count)) {
        error = post_locked(qp, wr, IBV_MW_TYPE_2, &refused);
    }
    pthread_mutex_unlock(&qp->slots_lock);
    return error;
}

static bool is_plain(const Qp *qp, const struct ibv_send_wr *wr)
{
    for (; wr; wr = wr->next) {
        if (wr->send_flags & ~PLAIN_FLAGS ||
            wr->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD ||
            !(qp->plain_opcodes & 1U << wr->opcode)) {
            return false;
        }
    }
    return true;
}

int qp_post_send(struct ibv_qp *visible, struct ibv_send_wr *wr,
                 struct ibv_send_wr **bad_wr)
{
    Context *context = context_of(visible->context);
    Qp *qp = object_at(context, visible->handle);

    if (!qp) {
        return context->provider.post_send(visible, wr, bad_wr);
    }
    /* A QP that has a batch must count what it posts, and so takes the lock. */
    if (!qp->batch && is_plain(qp, wr)) {
        return context->provider.post_send(qp->real, wr, bad_wr);
    }
    return post_rewritten(qp, wr, IBV_MW_TYPE_2, bad_wr);
}

int qp_post_recv(struct ibv_qp *visible, struct ibv_recv_wr *wr,
                 struct ibv_recv_wr **bad_wr)
{
    Context *context = context_of(visible->context);
    bool is_proxy = visible->events_completed == PROXY_MARK;
    struct ibv_qp *real = is_proxy ? ((Qp *)visible)->real : visible;

    return context->provider.post_recv(real, wr, bad_wr);
}

/* A window of type 1 is bound by this call, which also chooses its next key. */
int qp_bind_mw(struct ibv_qp *visible, struct ibv_mw *mw,
               struct ibv_mw_bind *bind)
{
    Qp *qp = qp_of(visible);
    struct ibv_send_wr *refused, wr = {
        .wr_id = bind->wr_id,
        .opcode = IBV_WR_BIND_MW,
        .send_flags = bind->send_flags,
        .bind_mw = { mw, ibv_inc_rkey(mw->rkey), bind->bind_info },
    };
    int error;

    if (!qp) {
        return with_errno(EOPNOTSUPP);
    }
    error = post_rewritten(qp, &wr, IBV_MW_TYPE_1, &refused);
    if (!error) {
        mw->rkey = wr.bind_mw.rkey;
    }
    return error;
}
