/*
 * Fast registration, by type 2 memory windows
 *
 * A process cannot make fast MRs, but it can choose the low byte of a window's
 * key, as the guest does for a fast MR. The MR under the window grants no
 * remote rights, and is no larger than the window, since rxe checks only the
 * MR's bounds.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

/* A fast registration pins its pages in a doorbell, so its size is limited. */
#define MAX_WINDOW_BYTES (8 * MiB)

struct HcaWindow {
    RdmaMr *mr;
    struct ibv_mw *ibmw;    /* NULL once the host's window is lost */
    HcaRegion *region;    /* while the window is bound */
    QLIST_ENTRY(HcaWindow) bound;
};

HcaWindow *hca_window_new(RdmaMr *mr, Error **errp)
{
    Hca *h = hca_of(mr->pd->dev);
    struct ibv_mw *ibmw = ibv_alloc_mw(h->kernel_pd, IBV_MW_TYPE_2);
    HcaWindow *window;

    if (!ibmw) {
        hca_refused(h, errno, "create a memory window", errp);
        return NULL;
    }
    window = g_new(HcaWindow, 1);
    *window = (HcaWindow) { .mr = mr, .ibmw = ibmw };
    mr->key = ibmw->rkey;
    return window;
}

static HcaRegion *hca_window_take_region(HcaWindow *window)
{
    QLIST_SAFE_REMOVE(window, bound);
    return g_steal_pointer(&window->region);
}

static void hca_window_destroy(HcaWindow *window)
{
    if (window->ibmw) {
        ibv_dealloc_mw(g_steal_pointer(&window->ibmw));
    }
    hca_region_free(hca_window_take_region(window));
    hca_count_call(hca_of(window->mr->pd->dev));
}

void hca_window_free(HcaWindow *window)
{
    hca_window_destroy(window);
    g_free(window);
}

HcaRegion *hca_window_region(HcaWindow *window)
{
    return window->region;
}

/*
 * Without a working QP, only destroying a window unbinds it. The MR can be used
 * again if the host gives the next window the same key.
 */
static void hca_window_replace(HcaWindow *window)
{
    RdmaMr *mr = window->mr;

    hca_window_destroy(window);
    rdma_mr_revoke(mr);
    window->ibmw = ibv_alloc_mw(hca_of(mr->pd->dev)->kernel_pd,
                                IBV_MW_TYPE_2);
    if (window->ibmw && rdma_mr_by_key(mr->pd->dev, window->ibmw->rkey) != mr) {
        hca_window_destroy(window);
    }
}

void hca_windows_unbind(HcaQp *q)
{
    while (!QLIST_EMPTY(&q->windows)) {
        hca_window_replace(QLIST_FIRST(&q->windows));
        rdma_share_lock(q->qp->dev, RDMA_HOST_CALL_STEPS);
    }
}

static HcaWindow *hca_window_by_key(HcaQp *q, uint32_t key)
{
    RdmaMr *mr = rdma_mr_by_key(q->qp->dev, key);

    return mr && mr->type == RDMA_MR_FAST ? mr->opaque : NULL;
}

static bool hca_window_bind(HcaQp *q, HcaWindow *window, RdmaWr *wr,
                            struct ibv_send_wr *ibwr)
{
    RdmaMr *mr = window->mr;
    Error *err = NULL;

    if (mr->region.length > MAX_WINDOW_BYTES) {
        error_setg(&err, "it is above the limit of %" PRId64 " MiB",
                   MAX_WINDOW_BYTES / MiB);
    } else if (window->ibmw) {
        window->region = hca_region_new(
            q->hca, q->hca->kernel_pd, &mr->region,
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND, &err);
    } else {
        error_setg(&err, "the MR was valid when its QP ended");
    }
    if (err) {
        error_prepend(&err, "key 0x%x: ", wr->key);
        rdma_wr_report(q->qp, wr, err);
        rdma_mr_revoke(mr);
        wr->status = RDMA_MW_BIND_ERR;
        return false;
    }
    QLIST_INSERT_HEAD(&q->windows, window, bound);
    ibwr->opcode = IBV_WR_BIND_MW;
    ibwr->bind_mw.mw = window->ibmw;
    ibwr->bind_mw.rkey = wr->key;
    ibwr->bind_mw.bind_info = (struct ibv_mw_bind_info) {
        .mr = window->region->mr,
        .addr = mr->region.iova,
        .length = mr->region.length,
        .mw_access_flags = mr->region.access & RDMA_ACCESS_REMOTE,
    };
    return true;
}

/* Apply a local operation. True if the adapter must execute a request too. */
bool hca_window_request(HcaQp *q, RdmaWr *wr, struct ibv_send_wr *ibwr)
{
    HcaWindow *window = hca_window_by_key(q, wr->key);

    wr->status = rdma_wr_apply_local(q->qp, wr);
    if (wr->status != RDMA_SUCCESS) {
        return false;
    }
    if (wr->opcode == RDMA_OP_FAST_REG) {
        return window->mr->region.length &&
               hca_window_bind(q, window, wr, ibwr);
    }
    /*
     * Earlier requests may still be using the host's MR, so the MR lasts until
     * this LOCAL_INV completes.
     */
    hca_wr(wr)->invalidated = hca_window_take_region(window);
    ibwr->opcode = IBV_WR_LOCAL_INV;
    ibwr->invalidate_rkey = wr->key;
    /*
     * The host is never asked to invalidate a free window, at which rxe 6.1
     * would dereference NULL.
     */
    return hca_wr(wr)->invalidated;
}

/*
 * Record the new key, by which the provider names the window at the next bind.
 */
void hca_window_posted(const struct ibv_send_wr *ibwr)
{
    if (ibwr->opcode == IBV_WR_BIND_MW) {
        ibwr->bind_mw.mw->rkey = ibwr->bind_mw.rkey;
    }
}

/* After a failure there is no knowing whether the window is bound. */
void hca_window_done(HcaQp *q, RdmaWr *wr, RdmaStatus status)
{
    HcaWindow *window = hca_window_by_key(q, wr->key);

    if (window && status != RDMA_SUCCESS) {
        hca_window_replace(window);
    }
    g_clear_pointer(&hca_wr(wr)->invalidated, hca_region_free);
}

void hca_window_invalidated(HcaQp *q, uint32_t key)
{
    HcaWindow *window = hca_window_by_key(q, key);

    if (window && rdma_mr_invalidate(window->mr->pd, key)) {
        hca_region_free(hca_window_take_region(window));
    }
}
