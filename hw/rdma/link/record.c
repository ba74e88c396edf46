/*
 * Writing a burst as a record, and reading and checking a record
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "record.h"

void roce_record_write_headers(RoceRecord *record, const RoceBurst *burst)
{
    assert(burst->packets && burst->length <= ROCE_MAX_BURST);
    record->packets = burst->packets;
    record->length = burst->length;
    record->route = burst->route;
    roce_headers_write(burst, record->headers);
}

void roce_record_write(RoceRecord *record, const RoceBurst *burst)
{
    roce_record_write_headers(record, burst);
    roce_burst_copy_payload(burst, record + 1);
}

bool roce_record_read(const RoceRecord *record, const struct iovec *payload,
                      RoceBurst *burst)
{
    uint32_t padding;

    *burst = (RoceBurst) {
        .route = record->route,
        .packets = record->packets,
        .length = record->length,
        .iov = payload,
        .iov_count = 1,
    };
    if (!record->packets ||
        record->packets > roce_packets_for(record->length, RDMA_MTU_MIN)) {
        return false;
    }
    return roce_headers_read(burst, record->headers, sizeof(record->headers),
                             &padding);
}
