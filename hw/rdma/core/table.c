/*
 * Handles: small numbers that name one kind of object
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "internal.h"

void rdma_table_init(RdmaTable *table, const char *kind, uint32_t size)
{
    *table = (RdmaTable) {
        .kind = kind,
        .objects = g_new0(void *, size),
        .used = bitmap_new(MAX(size, 1)),
        .size = size,
    };
}

void rdma_table_finalize(RdmaTable *table)
{
    g_free(table->objects);
    g_free(table->used);
}

/*
 * A handle is reused as late as possible, since the guest may still have a
 * completion or an event that names its last object.
 */
bool rdma_table_find_free(RdmaTable *table, uint32_t lowest, uint32_t *handle,
                          Error **errp)
{
    *handle = find_next_zero_bit(table->used, table->size,
                                 MAX(table->cursor, lowest));
    if (*handle >= table->size) {
        *handle = find_next_zero_bit(table->used, table->size, lowest);
    }
    if (*handle >= table->size) {
        error_setg(errp, "the limit of %u %ss is reached", table->size,
                   table->kind);
        return false;
    }
    table->cursor = *handle + 1;
    return true;
}

bool rdma_table_find_free_for(RdmaDevice *dev, uint32_t owner, RdmaTable *table,
                              uint32_t lowest, uint32_t *handle, Error **errp)
{
    return rdma_table_find_free(table, lowest, handle, errp) &&
           rdma_reserve_allows(dev, owner, table->count + 1, table->size,
                               table->kind, errp);
}

void rdma_table_insert(RdmaTable *table, uint32_t handle, void *object)
{
    assert(!table->objects[handle]);
    trace_rdma_create(table->kind, handle);
    table->objects[handle] = object;
    table->count++;
    set_bit(handle, table->used);
}

void rdma_table_remove(RdmaTable *table, uint32_t handle)
{
    assert(table->objects[handle]);
    trace_rdma_destroy(table->kind, handle);
    table->objects[handle] = NULL;
    table->count--;
    clear_bit(handle, table->used);
}

void *rdma_table_find(const RdmaTable *table, uint32_t handle)
{
    return handle < table->size ? table->objects[handle] : NULL;
}

void *rdma_table_get(const RdmaTable *table, uint32_t handle, Error **errp)
{
    void *object = rdma_table_find(table, handle);

    if (!object) {
        error_setg(errp, "there is no %s %u", table->kind, handle);
    }
    return object;
}

void *rdma_table_next(const RdmaTable *table, uint32_t *handle)
{
    *handle = find_next_bit(table->used, table->size, *handle);
    return *handle < table->size ? table->objects[*handle] : NULL;
}
