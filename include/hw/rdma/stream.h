/*
 * Reading and writing the parts of a migration stream
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_STREAM_H
#define HW_RDMA_STREAM_H

#include "hw/rdma/compat.h"

/* A failure to write stays in the file, where migration finds it. */
void rdma_stream_put(QEMUFile *f, const VMStateDescription *vmsd, void *fields);
bool rdma_stream_get(QEMUFile *f, const VMStateDescription *vmsd, void *fields,
                     Error **errp);

void rdma_stream_put_number(QEMUFile *f, uint32_t number);
bool rdma_stream_get_number(QEMUFile *f, const char *what, uint32_t max,
                            uint32_t *number, Error **errp);

/* The caller has checked the count, and frees *pages whatever the outcome. */
void rdma_stream_put_pages(QEMUFile *f, const uint64_t *pages, uint32_t count);
bool rdma_stream_get_pages(QEMUFile *f, uint64_t **pages, uint32_t count,
                           Error **errp);

extern const VMStateDescription rdma_vmstate_sge;

#define RDMA_VMSTATE(name_, ...)                                            \
    {                                                                       \
        .name = "rdma/" name_,                                              \
        .version_id = 1,                                                    \
        .minimum_version_id = 1,                                            \
        .fields = (const VMStateField[]) {                                  \
            __VA_ARGS__, VMSTATE_END_OF_LIST()                              \
        },                                                                  \
    }

#endif
