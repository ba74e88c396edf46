/*
 * In place of the ibverbs backend, in a build without libibverbs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/hca.h"
#include "qapi/error.h"

RdmaBackend *hca_backend_new(RdmaDevice *dev, const HcaConfig *config,
                             RoceConfig *roce_config, Error **errp)
{
    error_setg(errp, "this QEMU was built without libibverbs: leave ibdev out "
               "to use the built-in transport");
    return NULL;
}

bool hca_backend_listen(RdmaBackend *backend, const char *ports, Error **errp)
{
    g_assert_not_reached();
}
