/*
 * Memory windows, which the guest's kernel knows nothing of. A send request
 * binds them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

struct ibv_mw *mw_alloc(struct ibv_pd *verbs_pd, enum ibv_mw_type type)
{
    PvrdmaExtRequest request = { .op = PVRDMA_EXT_CREATE_WINDOW,
                                 .count = type };
    Pd *pd = (Pd *)verbs_pd;
    struct ibv_mw *mw;
    int error;

    if (!HAS_OUR_HANDLE(verbs_pd)) {
        return fail_with(EOPNOTSUPP);
    }
    request.pd = pd->id;
    mw = malloc(sizeof(*mw));
    error = mw ? extension_call(pd->context, &request) : ENOMEM;
    if (error) {
        free(mw);
        return fail_with(error);
    }
    *mw = (struct ibv_mw) {
        .context = verbs_pd->context,
        .pd = verbs_pd,
        .rkey = request.key,
        /* The program may change rkey, so handle keeps the first key. */
        .handle = request.key,
        .type = type,
    };
    __atomic_fetch_add(&pd->num_windows, 1, __ATOMIC_RELAXED);
    return mw;
}

int mw_dealloc(struct ibv_mw *mw)
{
    Pd *pd = (Pd *)mw->pd;
    int error = extension_call(pd->context, &(PvrdmaExtRequest) {
        .op = PVRDMA_EXT_DESTROY_KEY, .pd = pd->id, .key = mw->handle,
    });

    if (!error) {
        __atomic_fetch_sub(&pd->num_windows, 1, __ATOMIC_RELEASE);
        free(mw);
    }
    return with_errno(error);
}
