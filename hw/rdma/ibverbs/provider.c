/*
 * Which of the host's drivers a guest may use, and what each cannot do
 *
 * The guest chooses the iova of each host MR, and the addresses in its SGEs.
 * That is safe only if the kernel's driver takes an MR's page size from the
 * iova, and if the provider never uses an SGE's address as a pointer. Neither
 * can be tried without harm. The table rests on the source of rdma-core 44, 56
 * and 65, and of Linux 6.1 and 7.2.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <dlfcn.h>
#include <sys/ioctl.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include "adapter.h"

/* The kernel's number for ionic, which older headers lack */
#define DRIVER_IONIC 21

static const HcaProvider providers[] = {
    { RDMA_DRIVER_RXE, "rxe" },
    /* hca_backend_new() stops mlx5 from copying small messages to an SGE. */
    { RDMA_DRIVER_MLX5, "mlx5" },
    { RDMA_DRIVER_IRDMA, "irdma" },
    { RDMA_DRIVER_QEDR, "qedr" },
    { DRIVER_IONIC, "ionic" },
    /* From rdma-core 47 on, bnxt_re accepts a SEND_WITH_INV and garbles it. */
    { RDMA_DRIVER_BNXT_RE, "bnxt_re", .lacks_send_with_inv = true },
    { RDMA_DRIVER_OCRDMA, "ocrdma", .lacks_send_with_inv = true },
    {
        RDMA_DRIVER_MLX4, "mlx4",
        .danger = "takes an MR's page size from the host's address",
    }, {
        RDMA_DRIVER_HNS, "hns",
        .danger = "takes the guest's addresses for pointers",
    }, {
        RDMA_DRIVER_VMW_PVRDMA, "vmw_pvrdma",
        .danger = "ignores an MR's iova",
    },
};

static const HcaProvider unknown = {
    RDMA_DRIVER_UNKNOWN, "its driver",
    .danger = "has not been checked for use by a guest",
};

/*
 * udev renames devices, and a vendor has several drivers. But the kernel checks
 * the driver's number in a call before it looks for the method, so we call a
 * method that does not exist.
 */
static bool hca_driver_is(Hca *h, uint32_t driver)
{
    struct ib_uverbs_ioctl_hdr call = {
        .length = sizeof(call),
        .object_id = UINT16_MAX,
        .method_id = UINT16_MAX,
        .driver_id = driver,
    };

    return ioctl(h->context->cmd_fd, RDMA_VERBS_IOCTL, &call) &&
           errno == EPROTONOSUPPORT;
}

static const HcaProvider *hca_provider_find(Hca *h)
{
    /* A kernel that says yes to every number has told us nothing. */
    if (hca_driver_is(h, UINT32_MAX)) {
        return &unknown;
    }
    for (int i = 0; i < ARRAY_SIZE(providers); i++) {
        if (hca_driver_is(h, providers[i].driver)) {
            return &providers[i];
        }
    }
    return &unknown;
}

bool hca_provider_check(Hca *h, Error **errp)
{
    const HcaProvider *provider = hca_provider_find(h);

    h->provider = provider;
    trace_verbs_provider(provider->name);
    if (provider->danger && !h->config->risk_host_memory) {
        error_setg(errp, "with '%s' a guest might read or write the host's "
                   "memory, since %s %s: leave ibdev out to use the built-in "
                   "transport, or accept that with risk-host-memory=on",
                   h->config->ibdev, provider->name, provider->danger);
        return false;
    }
    return true;
}

/*
 * Before rdma-core 42, mlx5's provider writes past the end of a send queue if a
 * bind wraps round the queue. That release also added the symbol that we look
 * for.
 */
bool hca_provider_overruns_at_bind(Hca *h)
{
    void *library;
    bool is_mended;

    if (h->provider->driver != RDMA_DRIVER_MLX5) {
        return false;
    }
    library = dlopen("libmlx5.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) {
        return true;
    }
    is_mended = dlsym(library, "mlx5dv_create_steering_anchor");
    dlclose(library);
    return !is_mended;
}
