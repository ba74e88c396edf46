/*
 * The ibverbs backend, which forwards to an adapter (HCA) of the host
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_HCA_H
#define HW_RDMA_HCA_H

#include "hw/rdma/gid-map.h"
#include "hw/rdma/roce.h"
#include "qapi/qapi-types-common.h"

typedef struct HcaConfig {
    char *ibdev;
    uint8_t ibport;
    int32_t gid_index;      /* below 0: the backend chooses */
    bool native;            /* the host port has the guest's GIDs */
    OnOffAuto windows;      /* which fast registration needs */
    bool risk_host_memory;  /* accept an unsafe provider too */
    GidMap map;         /* may change at any time */
    char *cm_allow;
    char *cm_listen;
} HcaConfig;

/*
 * Lowers the device's limits to the host's. Datagrams that the host cannot
 * carry take the built-in transport. Both configs must outlive the backend.
 */
RdmaBackend *hca_backend_new(RdmaDevice *dev, const HcaConfig *config,
                             RoceConfig *roce_config, Error **errp);

/* Apply a new value of cm-listen. On an error, nothing changes. */
bool hca_backend_listen(RdmaBackend *backend, const char *ports,
                        Error **errp);

#endif
