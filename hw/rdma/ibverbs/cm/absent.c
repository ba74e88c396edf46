/*
 * In place of rdma_cm through the host, in a build without librdmacm
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../adapter.h"

bool hca_cm_listen(Hca *h, const char *ports, Error **errp)
{
    error_setg(errp, "this QEMU was built without librdmacm, which cm-allow "
               "and cm-listen need");
    return false;
}

bool hca_cm_new(Hca *h, Error **errp)
{
    if (h->config->cm_allow || h->config->cm_listen) {
        return hca_cm_listen(h, "", errp);
    }
    return true;
}

void hca_cm_free(Hca *h)
{
}

void hca_cm_reset(Hca *h)
{
}

void hca_cm_gids_changed(Hca *h)
{
}

bool hca_cm_path(Hca *h, const RdmaQp *qp, const RdmaQpAttr *attr,
                 struct ibv_qp_attr *ibattr)
{
    return false;
}
