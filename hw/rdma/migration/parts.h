/*
 * Migration: saving the resource manager, and loading an untrusted stream
 *
 * A frontend and a backend add their own state through hw/rdma/stream.h.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_MIGRATION_PARTS_H
#define HW_RDMA_MIGRATION_PARTS_H

#include "hw/rdma/stream.h"
#include "../core/internal.h"

#define MIN_PAGE_SHIFT 12

/* parts.c */
void *rdma_load_reference(RdmaStream *f, const RdmaTable *table, Error **errp);
void rdma_region_save(RdmaStream *f, RdmaRegion *region);
bool rdma_region_load(RdmaStream *f, RdmaRegion *region, uint32_t max_pages,
                      Error **errp);
void rdma_queue_save(RdmaStream *f, RdmaDevice *dev, RdmaQueue *queue);
bool rdma_queue_load(RdmaStream *f, RdmaDevice *dev, RdmaRingKind kind,
                     uint32_t max_depth, RdmaQueue *queue, Error **errp);

/* relations.c */
void rdma_relations_save(RdmaStream *f, RdmaDevice *dev);
bool rdma_relations_load(RdmaStream *f, RdmaDevice *dev, Error **errp);

/* qp.c */
void rdma_qp_save(RdmaStream *f, void *object);
bool rdma_qp_load(RdmaStream *f, RdmaDevice *dev, Error **errp);

#endif
