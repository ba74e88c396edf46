/*
 * Reading and writing the parts of a migration stream
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/stream.h"
#include "migration/qemu-file.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "qemu/bswap.h"

static bool rdma_stream_check(RdmaStream *f, bool loaded, Error **errp)
{
    if (!loaded || qemu_file_get_error(f->file)) {
        error_setg(errp, "the stream is cut short or damaged");
        return false;
    }
    return true;
}

void rdma_stream_put_foreign(RdmaStream *f, const VMStateDescription *vmsd,
                             void *fields)
{
    Error *err = NULL;

    if (rdma_vmstate_save(f->file, vmsd, fields, &err)) {
        qemu_file_set_error_obj(f->file, -EINVAL, err);
    }
}

static bool rdma_stream_has(RdmaStream *f, const VMStateField *field,
                            void *fields)
{
    if (field->field_exists) {
        return field->field_exists(fields, f->version);
    }
    return field->version_id <= f->version;
}

/*
 * QEMU's own loader will not do. After each description it looks ahead for the
 * name of a subsection, and our descriptions are often followed by the guest's
 * data, which can spell such a name.
 */
static bool rdma_stream_get_fields(RdmaStream *f,
                                   const VMStateDescription *vmsd, void *fields)
{
    for (const VMStateField *field = vmsd->fields; field->name; field++) {
        int count = field->flags & VMS_ARRAY ? field->num : 1;

        assert(!(field->flags &
                 ~(VMS_SINGLE | VMS_ARRAY | VMS_BUFFER | VMS_STRUCT)));
        if (!rdma_stream_has(f, field, fields)) {
            continue;
        }
        for (int i = 0; i < count; i++) {
            void *value = fields + field->offset + i * field->size;
            bool loaded;

            if (field->flags & VMS_STRUCT) {
                loaded = rdma_stream_get_fields(f, field->vmsd, value);
            } else {
                loaded = rdma_vmstate_load_value(f->file, value, field);
            }
            if (!loaded || qemu_file_get_error(f->file)) {
                return false;
            }
        }
    }
    return !vmsd->post_load || !vmsd->post_load(fields, f->version);
}

bool rdma_stream_get_foreign(RdmaStream *f, const VMStateDescription *vmsd,
                             void *fields, Error **errp)
{
    return rdma_stream_check(f, rdma_stream_get_fields(f, vmsd, fields), errp);
}

void rdma_stream_put_number(RdmaStream *f, uint32_t number)
{
    cpu_to_be32s(&number);
    rdma_stream_put_bytes(f, &number, sizeof(number));
}

bool rdma_stream_get_number(RdmaStream *f, const char *what, uint32_t max,
                            uint32_t *number, Error **errp)
{
    *number = qemu_get_be32(f->file);
    if (*number > max) {
        error_setg(errp, "%s is %u, above %u", what, *number, max);
        return false;
    }
    return rdma_stream_check(f, true, errp);
}

void rdma_stream_put_bytes(RdmaStream *f, const void *bytes, size_t size)
{
    qemu_put_buffer(f->file, bytes, size);
}

bool rdma_stream_get_bytes(RdmaStream *f, void *bytes, size_t size,
                           Error **errp)
{
    size_t got = qemu_get_buffer(f->file, bytes, size);

    return rdma_stream_check(f, got == size, errp);
}

/* Written in bulk: a GiB has 262144 pages, and the guest is stopped. */
void rdma_stream_put_pages(RdmaStream *f, const uint64_t *pages,
                           uint32_t count)
{
    uint64_t chunk[512] QEMU_UNINITIALIZED;

    for (uint32_t at = 0; at < count; at += ARRAY_SIZE(chunk)) {
        uint32_t length = MIN(count - at, ARRAY_SIZE(chunk));

        for (uint32_t i = 0; i < length; i++) {
            chunk[i] = cpu_to_be64(pages[at + i]);
        }
        rdma_stream_put_bytes(f, chunk, length * sizeof(*chunk));
    }
}

bool rdma_stream_get_pages(RdmaStream *f, uint64_t **pages, uint32_t count,
                           Error **errp)
{
    size_t size = count * sizeof(**pages);

    *pages = g_malloc(size);
    if (!rdma_stream_get_bytes(f, *pages, size, errp)) {
        return false;
    }
    for (uint32_t i = 0; i < count; i++) {
        be64_to_cpus(&(*pages)[i]);
    }
    return true;
}

/*
 * The fields of our own descriptions are encoded as QEMU encodes them. But QEMU
 * moves one byte at a time, while the guest is stopped, and loads nested
 * descriptions at their newest version, whatever the stream's.
 */
typedef enum RdmaPass { MEASURE, ENCODE, DECODE } RdmaPass;

#define MAX_DESCRIBED_BYTES (4 * KiB)

static void rdma_encode_value(const VMStateField *field, const void *value,
                              uint8_t *bytes)
{
    if (field->flags & VMS_BUFFER) {
        memcpy(bytes, value, field->size);
    } else {
        stn_be_p(bytes, field->size, ldn_he_p(value, field->size));
    }
}

static void rdma_decode_value(const VMStateField *field, void *value,
                              const uint8_t *bytes)
{
    if (field->flags & VMS_BUFFER) {
        memcpy(value, bytes, field->size);
    } else if (field->info == &vmstate_info_bool) {
        *(bool *)value = *bytes;
    } else {
        stn_he_p(value, field->size, ldn_be_p(bytes, field->size));
    }
}

/*
 * The fields begin at offset `size` of `bytes`, in a stream of that version.
 * Returns the offset after the fields.
 */
static size_t rdma_walk_fields(const VMStateDescription *vmsd, int version,
                               RdmaPass pass, void *fields, uint8_t *bytes,
                               size_t size)
{
    for (const VMStateField *field = vmsd->fields; field->name; field++) {
        int count = field->flags & VMS_ARRAY ? field->num : 1;

        assert(!field->field_exists && !(field->flags &
               ~(VMS_SINGLE | VMS_ARRAY | VMS_BUFFER | VMS_STRUCT)));
        if (field->version_id > version) {
            continue;
        }
        for (int i = 0; i < count; i++) {
            void *value = fields + field->offset + i * field->size;

            if (field->flags & VMS_STRUCT) {
                size = rdma_walk_fields(field->vmsd, version, pass, value,
                                        bytes, size);
                continue;
            }
            assert(size + field->size <= MAX_DESCRIBED_BYTES);
            if (pass == ENCODE) {
                rdma_encode_value(field, value, bytes + size);
            } else if (pass == DECODE) {
                rdma_decode_value(field, value, bytes + size);
            }
            size += field->size;
        }
    }
    return size;
}

void rdma_stream_put(RdmaStream *f, const VMStateDescription *vmsd,
                     void *fields)
{
    uint8_t bytes[MAX_DESCRIBED_BYTES] QEMU_UNINITIALIZED;
    size_t size = rdma_walk_fields(vmsd, RDMA_STREAM_VERSION, ENCODE, fields,
                                   bytes, 0);

    rdma_stream_put_bytes(f, bytes, size);
}

bool rdma_stream_get(RdmaStream *f, const VMStateDescription *vmsd,
                     void *fields, Error **errp)
{
    uint8_t bytes[MAX_DESCRIBED_BYTES] QEMU_UNINITIALIZED;
    size_t size = rdma_walk_fields(vmsd, f->version, MEASURE, fields, bytes, 0);

    if (!rdma_stream_get_bytes(f, bytes, size, errp)) {
        return false;
    }
    rdma_walk_fields(vmsd, f->version, DECODE, fields, bytes, 0);
    return true;
}
