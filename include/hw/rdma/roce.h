/*
 * The built-in RoCEv2 backend
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_H
#define HW_RDMA_ROCE_H

#include "hw/rdma/rdma.h"

typedef struct RoceConfig {
    uint32_t patience_ms;
} RoceConfig;

/* QPNs are taken from first_qpn upwards. The config must outlive it. */
RdmaBackend *roce_backend_new(RdmaDevice *dev, const RoceConfig *config,
                              uint32_t first_qpn, Error **errp);

#endif
