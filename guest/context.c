/*
 * Our state for each open device, and for its objects
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

/*
 * This list is read without a lock, at every post and poll. So an entry is
 * never removed, but is reused for a later context.
 */
Context *contexts;

static Context *context_claim_unused(struct ibv_context *verbs)
{
    for (Context *context = __atomic_load_n(&contexts, __ATOMIC_ACQUIRE);
         context; context = context->next) {
        struct ibv_context *none = NULL;

        if (__atomic_compare_exchange_n(&context->verbs, &none, verbs, false,
                                        __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
            return context;
        }
    }
    return NULL;
}

/* No global lock is taken, so none can be left held in the child of a fork. */
Context *context_add(struct ibv_context *verbs)
{
    Context *context = context_claim_unused(verbs);

    if (context) {
        return context;
    }
    context = calloc(1, sizeof(*context));
    if (!context) {
        return NULL;
    }
    context->verbs = verbs;
    pthread_mutex_init(&context->lock, NULL);
    context->next = __atomic_load_n(&contexts, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(&contexts, &context->next, context,
                                        false, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED)) {
        continue;
    }
    return context;
}

void context_remove(Context *context)
{
    for (int i = 0; i < TABLE_BLOCKS; i++) {
        free(context->table[i]);
        context->table[i] = NULL;
    }
    LIST_INIT(&context->windows);
    /* In the child of a fork, a thread that is gone may have held the lock. */
    pthread_mutex_init(&context->lock, NULL);
    __atomic_store_n(&context->verbs, NULL, __ATOMIC_RELEASE);
}

bool object_add(Context *context, uint32_t handle, const void *real,
                void *object)
{
    Slot *block;

    if (handle >= TABLE_BLOCK * TABLE_BLOCKS) {
        return false;
    }
    pthread_mutex_lock(&context->lock);
    block = context->table[handle / TABLE_BLOCK];
    if (!block) {
        block = calloc(TABLE_BLOCK, sizeof(*block));
        __atomic_store_n(&context->table[handle / TABLE_BLOCK], block,
                         __ATOMIC_RELEASE);
    }
    if (block) {
        block[handle % TABLE_BLOCK] = (Slot) { object, real };
    }
    pthread_mutex_unlock(&context->lock);
    return block;
}

/*
 * Call this before the kernel's object goes, since another thread may then be
 * given its handle at once.
 */
void object_remove(Context *context, uint32_t handle)
{
    object_add(context, handle, NULL, NULL);
}

/*
 * An event's object may be in the middle of its destruction, and another object
 * may have the handle already. Returns NULL in that case.
 */
void *object_of_event(Context *context, uint32_t handle, const void *real)
{
    void *object;

    if (!context) {
        return NULL;
    }
    pthread_mutex_lock(&context->lock);
    object = object_at(context, handle);
    if (object &&
        context->table[handle / TABLE_BLOCK][handle % TABLE_BLOCK].real !=
            real) {
        object = NULL;
    }
    pthread_mutex_unlock(&context->lock);
    return object;
}
