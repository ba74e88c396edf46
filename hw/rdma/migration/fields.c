/*
 * Reading and writing the fields that one of our own descriptions names
 *
 * Fields are encoded as QEMU encodes them. But QEMU moves one byte at a time,
 * while the guest is stopped, and loads nested descriptions at their newest
 * version, whatever the stream's.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/stream.h"
#include "qemu/bswap.h"
#include "qemu/units.h"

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
