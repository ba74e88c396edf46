/*
 * Protection domains
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

int pd_create(Pd *pd, Context *context)
{
    struct ib_uverbs_alloc_pd in = {};
    struct ib_uverbs_alloc_pd_resp out = {};
    struct pvrdma_alloc_pd_resp driver_out = {};
    int error = KERNEL(context->verbs, ALLOC_PD, BYTES(in), BYTES(out),
                       .driver_out = BYTES(driver_out));

    *pd = (Pd) {
        .verbs = { context->verbs, out.pd_handle | OUR_HANDLE },
        .plain = { context->verbs, out.pd_handle },
        .context = context,
        .id = driver_out.pdn,
    };
    return error;
}

int pd_destroy(Pd *pd)
{
    struct ib_uverbs_dealloc_pd in = { pd->plain.handle };

    if (__atomic_load_n(&pd->num_ahs, __ATOMIC_ACQUIRE) ||
        __atomic_load_n(&pd->num_windows, __ATOMIC_ACQUIRE)) {
        return with_errno(EBUSY);
    }
    return KERNEL(pd->verbs.context, DEALLOC_PD, BYTES(in));
}

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *verbs)
{
    Context *context = context_of(verbs);
    int error;
    Pd *pd;

    if (!context) {
        return REAL(ibv_alloc_pd)(verbs);
    }
    pd = malloc(sizeof(*pd));
    error = pd ? pd_create(pd, context) : ENOMEM;
    if (error) {
        free(pd);
        return fail_with(error);
    }
    return &pd->verbs;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *pd)
{
    int error;

    if (!IS_OURS(pd)) {
        return REAL(ibv_dealloc_pd)(pd);
    }
    error = pd_destroy((Pd *)pd);
    if (!error) {
        free(pd);
    }
    return with_errno(error);
}
