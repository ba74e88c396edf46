/*
 * In place of rdma_cm through the host, in a build without librdmacm
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../adapter.h"

bool verbs_cm_listen(Verbs *v, const char *ports, Error **errp)
{
    error_setg(errp, "this QEMU was built without librdmacm, which cm-allow "
               "and cm-listen need");
    return false;
}

bool verbs_cm_new(Verbs *v, Error **errp)
{
    if (v->config->cm_allow || v->config->cm_listen) {
        return verbs_cm_listen(v, "", errp);
    }
    return true;
}

void verbs_cm_free(Verbs *v)
{
}

void verbs_cm_reset(Verbs *v)
{
}

void verbs_cm_gids_changed(Verbs *v)
{
}

bool verbs_cm_path(Verbs *v, const RdmaQp *qp, const RdmaQpAttr *attr,
                   struct ibv_qp_attr *host)
{
    return false;
}
