/*
 * Memory windows, which are the device's alone. post.c binds them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

struct ibv_mw *mw_alloc(struct ibv_pd *pd, enum ibv_mw_type type)
{
    PvrdmaExtRequest request = { .op = PVRDMA_EXT_CREATE_WINDOW,
                                 .count = type };
    struct ibv_mw *mw = malloc(sizeof(*mw));
    int error;

    if (!mw) {
        return NULL;
    }
    error = extension_call(pd, &request);
    if (error) {
        free(mw);
        return fail_with(error);
    }
    __atomic_store_n(&context_of(pd->context)->has_windows, true,
                     __ATOMIC_RELAXED);
    *mw = (struct ibv_mw) {
        .context = pd->context,
        .pd = pd,
        .rkey = request.key,
        /* The program may change the rkey, so this keeps the first. */
        .handle = request.key,
        .type = type,
    };
    return mw;
}

int mw_dealloc(struct ibv_mw *mw)
{
    int error = extension_call(mw->pd, &(PvrdmaExtRequest) {
        .op = PVRDMA_EXT_DESTROY_KEY, .key = mw->handle,
    });

    if (!error) {
        free(mw);
    }
    return with_errno(error);
}
