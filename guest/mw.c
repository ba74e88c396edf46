/*
 * Memory windows, which the guest's kernel knows nothing of. post.c binds them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

typedef struct Window {
    struct ibv_mw mw;
    LIST_ENTRY(Window) link;
} Window;

struct ibv_mw *mw_alloc(struct ibv_pd *pd, enum ibv_mw_type type)
{
    Context *context = context_of(pd->context);
    PvrdmaExtRequest request = { .op = PVRDMA_EXT_CREATE_WINDOW,
                                 .count = type };
    Window *window = malloc(sizeof(*window));
    int error;

    if (!window) {
        return NULL;
    }
    error = extension_call(pd, &request);
    if (error) {
        free(window);
        return fail_with(error);
    }
    window->mw = (struct ibv_mw) {
        .context = pd->context,
        .pd = pd,
        .rkey = request.key,
        /* The program may change rkey, so handle keeps the first key. */
        .handle = request.key,
        .type = type,
    };
    pthread_mutex_lock(&context->lock);
    LIST_INSERT_HEAD(&context->windows, window, link);
    pthread_mutex_unlock(&context->lock);
    return &window->mw;
}

int mw_dealloc(struct ibv_mw *mw)
{
    Context *context = context_of(mw->context);
    Window *window = (Window *)mw;
    int error = extension_call(mw->pd, &(PvrdmaExtRequest) {
        .op = PVRDMA_EXT_DESTROY_KEY, .key = mw->handle,
    });

    if (error) {
        return with_errno(error);
    }
    pthread_mutex_lock(&context->lock);
    LIST_REMOVE(window, link);
    pthread_mutex_unlock(&context->lock);
    free(window);
    return 0;
}

bool pd_has_windows(struct ibv_pd *pd)
{
    Context *context = context_of(pd->context);
    Window *window;

    pthread_mutex_lock(&context->lock);
    LIST_FOREACH(window, &context->windows, link) {
        if (window->mw.pd == pd) {
            break;
        }
    }
    pthread_mutex_unlock(&context->lock);
    return window != NULL;
}

/* The kernel does not know of windows, and would free a PD that has some. */
EXPORT int ibv_dealloc_pd(struct ibv_pd *pd)
{
    if (context_of(pd->context) && pd_has_windows(pd)) {
        return with_errno(EBUSY);
    }
    return REAL(ibv_dealloc_pd)(pd);
}
