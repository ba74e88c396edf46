/*
 * What the files of the resource manager share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_INTERNAL_H
#define HW_RDMA_INTERNAL_H

#include "hw/rdma/backend.h"
#include "hw/rdma/trace.h"
#include "qapi/error.h"

/* table.c */
void rdma_table_init(RdmaTable *table, const char *kind, uint32_t size);
void rdma_table_finalize(RdmaTable *table);
bool rdma_table_find_free(RdmaTable *table, uint32_t lowest, uint32_t *handle,
                          Error **errp);
void rdma_table_insert(RdmaTable *table, uint32_t handle, void *object);
void rdma_table_remove(RdmaTable *table, uint32_t handle);

/* cq.c */
void rdma_cq_post(RdmaCq *cq, RdmaQp *qp, const RdmaWc *wc);
void rdma_cq_fail_users_of_overrun(RdmaDevice *dev);

/* queue.c */
void rdma_queue_init(RdmaQueue *queue);
void rdma_queue_finalize(RdmaDevice *dev, RdmaQueue *queue);
void rdma_queue_reset(RdmaDevice *dev, RdmaQueue *queue);
RdmaWr *rdma_queue_fetch_send(RdmaQp *qp);
RdmaWr *rdma_queue_fetch_recv(RdmaDevice *dev, RdmaQueue *rq);
void rdma_queue_retire(RdmaDevice *dev, RdmaQueue *queue, RdmaWr *wr);

/* srq.c */
void rdma_srq_retire(RdmaSrq *srq, RdmaWr *wr);

/* qp.c */
void rdma_qp_set_state(RdmaQp *qp, RdmaQpState state);
void rdma_qp_enter_error(RdmaQp *qp);
void rdma_qp_check_drained(RdmaQp *qp);

/* qp-attr.c */
const char *rdma_qp_state_name(RdmaQpState state);
bool rdma_qp_attr_merge(const RdmaQp *qp, const RdmaQpAttr *wanted,
                        uint32_t mask, RdmaQpAttr *merged, Error **errp);
bool rdma_address_check(RdmaDevice *dev, const RdmaAddress *address,
                        Error **errp);

/* work.c */
void rdma_qp_flush(RdmaQp *qp);

#endif
