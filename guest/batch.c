/*
 * The ibv_wr_*() calls, which build a chain of requests and post it at the end
 *
 * The calls return nothing, so the first mistake is kept, and fails the whole
 * batch.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

typedef struct Entry {
    struct ibv_send_wr wr;
    struct ibv_sge sge[MAX_SGE];
    bool has_address;
    /* inline data, which the program may reuse at once */
    char data[];
} Entry;

struct Batch {
    pthread_mutex_t lock;   /* held from the start of a batch to its end */
    Entry **entries;        /* each is made at first need, and kept */
    uint32_t count;
    int error;
};

static const struct {
    uint64_t flag;
    enum ibv_wr_opcode opcode;
} send_ops[] = {
    { IBV_QP_EX_WITH_RDMA_WRITE, IBV_WR_RDMA_WRITE },
    { IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM },
    { IBV_QP_EX_WITH_SEND, IBV_WR_SEND },
    { IBV_QP_EX_WITH_SEND_WITH_IMM, IBV_WR_SEND_WITH_IMM },
    { IBV_QP_EX_WITH_RDMA_READ, IBV_WR_RDMA_READ },
    { IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_CMP_AND_SWP },
    { IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_FETCH_AND_ADD },
    { IBV_QP_EX_WITH_LOCAL_INV, IBV_WR_LOCAL_INV },
    { IBV_QP_EX_WITH_BIND_MW, IBV_WR_BIND_MW },
    { IBV_QP_EX_WITH_SEND_WITH_INV, IBV_WR_SEND_WITH_INV },
};

static Qp *qp_of_proxy(struct ibv_qp_ex *proxy)
{
    return (Qp *)proxy;
}

static void *batch_fail(Batch *batch, int error)
{
    if (!batch->error) {
        batch->error = error;
    }
    return NULL;
}

/* Begin the next request. Returns NULL if the batch has failed. */
static struct ibv_send_wr *batch_add(struct ibv_qp_ex *proxy,
                                     enum ibv_wr_opcode opcode)
{
    Qp *qp = qp_of_proxy(proxy);
    Batch *batch = qp->batch;
    Entry *entry;

    if (batch->error || !qp_has_opcode(qp, opcode)) {
        return batch_fail(batch, EINVAL);
    }
    if (batch->count == qp->cap.max_send_wr) {
        return batch_fail(batch, ENOMEM);
    }
    entry = batch->entries[batch->count];
    if (!entry) {
        entry = malloc(sizeof(*entry) + qp->cap.max_inline_data);
        if (!entry) {
            return batch_fail(batch, ENOMEM);
        }
        batch->entries[batch->count] = entry;
    }
    entry->has_address = false;
    entry->wr = (struct ibv_send_wr) {
        .wr_id = proxy->wr_id,
        .opcode = opcode,
        /* Only ibv_wr_set_inline_data*() make a request inline. */
        .send_flags = proxy->wr_flags & ~IBV_SEND_INLINE,
        .sg_list = entry->sge,
    };
    if (batch->count) {
        batch->entries[batch->count - 1]->wr.next = &entry->wr;
    }
    batch->count++;
    return &entry->wr;
}

/* The request that is being built, or NULL if the batch has failed */
static Entry *batch_last(struct ibv_qp_ex *proxy)
{
    Batch *batch = qp_of_proxy(proxy)->batch;

    if (batch->error || !batch->count) {
        return batch_fail(batch, EINVAL);
    }
    return batch->entries[batch->count - 1];
}

static void batch_add_rdma(struct ibv_qp_ex *proxy, enum ibv_wr_opcode opcode,
                           uint32_t rkey, uint64_t addr, __be32 imm)
{
    struct ibv_send_wr *wr = batch_add(proxy, opcode);

    if (wr) {
        wr->wr.rdma.remote_addr = addr;
        wr->wr.rdma.rkey = rkey;
        wr->imm_data = imm;
    }
}

static void batch_add_atomic(struct ibv_qp_ex *proxy, enum ibv_wr_opcode opcode,
                             uint32_t rkey, uint64_t addr, uint64_t compare_add,
                             uint64_t swap)
{
    struct ibv_send_wr *wr = batch_add(proxy, opcode);

    if (wr) {
        wr->wr.atomic.remote_addr = addr;
        wr->wr.atomic.rkey = rkey;
        wr->wr.atomic.compare_add = compare_add;
        wr->wr.atomic.swap = swap;
    }
}

static void batch_add_invalidation(struct ibv_qp_ex *proxy,
                                   enum ibv_wr_opcode opcode, uint32_t rkey)
{
    struct ibv_send_wr *wr = batch_add(proxy, opcode);

    if (wr) {
        wr->invalidate_rkey = rkey;
    }
}

static void wr_send(struct ibv_qp_ex *proxy)
{
    batch_add(proxy, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *proxy, __be32 imm)
{
    struct ibv_send_wr *wr = batch_add(proxy, IBV_WR_SEND_WITH_IMM);

    if (wr) {
        wr->imm_data = imm;
    }
}

static void wr_send_inv(struct ibv_qp_ex *proxy, uint32_t rkey)
{
    batch_add_invalidation(proxy, IBV_WR_SEND_WITH_INV, rkey);
}

static void wr_local_inv(struct ibv_qp_ex *proxy, uint32_t rkey)
{
    batch_add_invalidation(proxy, IBV_WR_LOCAL_INV, rkey);
}

static void wr_rdma_read(struct ibv_qp_ex *proxy, uint32_t rkey, uint64_t addr)
{
    batch_add_rdma(proxy, IBV_WR_RDMA_READ, rkey, addr, 0);
}

static void wr_rdma_write(struct ibv_qp_ex *proxy, uint32_t rkey, uint64_t addr)
{
    batch_add_rdma(proxy, IBV_WR_RDMA_WRITE, rkey, addr, 0);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *proxy, uint32_t rkey,
                              uint64_t addr, __be32 imm)
{
    batch_add_rdma(proxy, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, addr, imm);
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *proxy, uint32_t rkey,
                              uint64_t addr, uint64_t compare, uint64_t swap)
{
    batch_add_atomic(proxy, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, addr, compare,
                     swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *proxy, uint32_t rkey,
                                uint64_t addr, uint64_t add)
{
    batch_add_atomic(proxy, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, addr, add, 0);
}

static void wr_bind_mw(struct ibv_qp_ex *proxy, struct ibv_mw *mw,
                       uint32_t rkey, const struct ibv_mw_bind_info *info)
{
    struct ibv_send_wr *wr = batch_add(proxy, IBV_WR_BIND_MW);

    if (mw->type != IBV_MW_TYPE_2 || (info->length && !info->mr)) {
        batch_fail(qp_of_proxy(proxy)->batch, EINVAL);
    } else if (wr) {
        wr->bind_mw.mw = mw;
        wr->bind_mw.rkey = rkey;
        wr->bind_mw.bind_info = *info;
    }
}

static void wr_set_ud_addr(struct ibv_qp_ex *proxy, struct ibv_ah *ah,
                           uint32_t qpn, uint32_t qkey)
{
    Qp *qp = qp_of_proxy(proxy);
    Entry *entry = batch_last(proxy);

    if (qp->type != IBV_QPT_UD) {
        batch_fail(qp->batch, EINVAL);
    } else if (entry) {
        entry->wr.wr.ud.ah = ah;
        entry->wr.wr.ud.remote_qpn = qpn;
        entry->wr.wr.ud.remote_qkey = qkey;
        entry->has_address = ah != NULL;
    }
}

static void wr_set_sge_list(struct ibv_qp_ex *proxy, size_t count,
                            const struct ibv_sge *list)
{
    Qp *qp = qp_of_proxy(proxy);
    Entry *entry = batch_last(proxy);

    if (count > qp->cap.max_send_sge || count > MAX_SGE) {
        batch_fail(qp->batch, EINVAL);
    } else if (entry) {
        for (size_t i = 0; i < count; i++) {
            entry->sge[i] = list[i];
        }
        entry->wr.num_sge = count;
        entry->wr.send_flags &= ~IBV_SEND_INLINE;
    }
}

static void wr_set_sge(struct ibv_qp_ex *proxy, uint32_t lkey, uint64_t addr,
                       uint32_t length)
{
    wr_set_sge_list(proxy, 1, &(struct ibv_sge) { addr, length, lkey });
}

static void wr_set_inline_data_list(struct ibv_qp_ex *proxy, size_t count,
                                    const struct ibv_data_buf *list)
{
    Qp *qp = qp_of_proxy(proxy);
    Entry *entry = batch_last(proxy);
    size_t length = 0;

    if (!entry || !is_send_or_write(entry->wr.opcode)) {
        batch_fail(qp->batch, EINVAL);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        if (list[i].length > qp->cap.max_inline_data - length) {
            batch_fail(qp->batch, EINVAL);
            return;
        }
        if (list[i].length) {
            memcpy(entry->data + length, list[i].addr, list[i].length);
        }
        length += list[i].length;
    }
    entry->sge[0] = (struct ibv_sge) { (uintptr_t)entry->data, length };
    entry->wr.num_sge = 1;
    entry->wr.send_flags |= IBV_SEND_INLINE;
}

static void wr_set_inline_data(struct ibv_qp_ex *proxy, void *addr,
                               size_t length)
{
    wr_set_inline_data_list(proxy, 1, &(struct ibv_data_buf) { addr, length });
}

static void wr_start(struct ibv_qp_ex *proxy)
{
    Batch *batch = qp_of_proxy(proxy)->batch;

    pthread_mutex_lock(&batch->lock);
    batch->count = 0;
    batch->error = 0;
}

static void wr_abort(struct ibv_qp_ex *proxy)
{
    pthread_mutex_unlock(&qp_of_proxy(proxy)->batch->lock);
}

static int wr_complete(struct ibv_qp_ex *proxy)
{
    Qp *qp = qp_of_proxy(proxy);
    Batch *batch = qp->batch;
    int error;

    for (uint32_t i = 0; i < batch->count; i++) {
        if (qp->type == IBV_QPT_UD && !batch->entries[i]->has_address) {
            batch_fail(batch, EINVAL);
        }
    }
    error = batch->error;
    if (!error && batch->count) {
        error = qp_post_all_or_none(qp, &batch->entries[0]->wr, batch->count);
    }
    pthread_mutex_unlock(&batch->lock);
    return with_errno(error);
}

/* Returns EOPNOTSUPP unless the QP has every operation that is asked for. */
int batch_new(Qp *qp, uint64_t wanted)
{
    struct ibv_qp_ex *proxy = &qp->proxy;
    Batch *batch;

    for (size_t i = 0; i < ARRAY_SIZE(send_ops); i++) {
        if (qp_has_opcode(qp, send_ops[i].opcode)) {
            wanted &= ~send_ops[i].flag;
        }
    }
    if (wanted) {
        return with_errno(EOPNOTSUPP);
    }
    batch = calloc(1, sizeof(*batch));
    if (!batch) {
        return with_errno(ENOMEM);
    }
    qp->batch = batch;
    pthread_mutex_init(&batch->lock, NULL);
    /* The last pointer stays NULL, and ends the array. */
    batch->entries = calloc(qp->cap.max_send_wr + 1, sizeof(Entry *));
    if (!batch->entries) {
        return with_errno(ENOMEM);
    }
    proxy->wr_start = wr_start;
    proxy->wr_complete = wr_complete;
    proxy->wr_abort = wr_abort;
    proxy->wr_send = wr_send;
    proxy->wr_send_imm = wr_send_imm;
    proxy->wr_send_inv = wr_send_inv;
    proxy->wr_local_inv = wr_local_inv;
    proxy->wr_rdma_read = wr_rdma_read;
    proxy->wr_rdma_write = wr_rdma_write;
    proxy->wr_rdma_write_imm = wr_rdma_write_imm;
    proxy->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
    proxy->wr_atomic_fetch_add = wr_atomic_fetch_add;
    proxy->wr_bind_mw = wr_bind_mw;
    proxy->wr_set_ud_addr = wr_set_ud_addr;
    proxy->wr_set_sge = wr_set_sge;
    proxy->wr_set_sge_list = wr_set_sge_list;
    proxy->wr_set_inline_data = wr_set_inline_data;
    proxy->wr_set_inline_data_list = wr_set_inline_data_list;
    return 0;
}

void batch_free(Batch *batch)
{
    if (!batch) {
        return;
    }
    for (Entry **entry = batch->entries; entry && *entry; entry++) {
        free(*entry);
    }
    free(batch->entries);
    free(batch);
}
