/*
 * In place of the RDMA carrier, in a build without librdmacm
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "carrier.h"

static bool roce_no_rdma_listen(RoceCarrier *carrier, Error **errp)
{
    error_setg(errp, "this QEMU was built without librdmacm: use tcp: alone");
    return false;
}

const RoceCarrierOps roce_rdma_ops = { .listen = roce_no_rdma_listen };
