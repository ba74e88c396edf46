/*
 * Reading and writing the parts of a migration stream
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/stream.h"
#include "migration/qemu-file.h"
#include "qapi/error.h"
#include "qemu/bswap.h"

static bool rdma_stream_check(QEMUFile *f, bool failed, Error **errp)
{
    if (failed || qemu_file_get_error(f)) {
        error_setg(errp, "the stream is cut short or damaged");
        return false;
    }
    return true;
}

void rdma_stream_put(QEMUFile *f, const VMStateDescription *vmsd, void *fields)
{
    Error *err = NULL;

    if (rdma_vmstate_save(f, vmsd, fields, &err)) {
        qemu_file_set_error_obj(f, -EINVAL, err);
    }
}

bool rdma_stream_get(QEMUFile *f, const VMStateDescription *vmsd, void *fields,
                     Error **errp)
{
    Error *err = NULL;
    bool failed = rdma_vmstate_load(f, vmsd, fields, &err);

    error_free(err);
    return rdma_stream_check(f, failed, errp);
}

void rdma_stream_put_number(QEMUFile *f, uint32_t number)
{
    qemu_put_be32(f, number);
}

bool rdma_stream_get_number(QEMUFile *f, const char *what, uint32_t max,
                            uint32_t *number, Error **errp)
{
    *number = qemu_get_be32(f);
    if (*number > max) {
        error_setg(errp, "%s is %u, above %u", what, *number, max);
        return false;
    }
    return rdma_stream_check(f, false, errp);
}

/* In bulk, since a GiB has 262144 pages and the guest is stopped meanwhile. */
void rdma_stream_put_pages(QEMUFile *f, const uint64_t *pages, uint32_t count)
{
    uint64_t chunk[512];

    for (uint32_t at = 0; at < count; at += ARRAY_SIZE(chunk)) {
        uint32_t length = MIN(count - at, ARRAY_SIZE(chunk));

        for (uint32_t i = 0; i < length; i++) {
            chunk[i] = cpu_to_be64(pages[at + i]);
        }
        qemu_put_buffer(f, (uint8_t *)chunk, length * sizeof(*chunk));
    }
}

bool rdma_stream_get_pages(QEMUFile *f, uint64_t **pages, uint32_t count,
                           Error **errp)
{
    size_t size = count * sizeof(**pages);

    *pages = g_malloc(size);
    if (!rdma_stream_check(f, qemu_get_buffer(f, (uint8_t *)*pages, size) !=
                              size, errp)) {
        return false;
    }
    for (uint32_t i = 0; i < count; i++) {
        be64_to_cpus(&(*pages)[i]);
    }
    return true;
}
