/*
 * Records: bursts as the local link and the host link carry them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_RECORD_H
#define HW_RDMA_ROCE_RECORD_H

#include "../roce/wire/packet.h"

/* Each record begins a cache line. */
#define ROCE_RECORD_ALIGN 64

/* One burst. Its payload follows it. */
typedef struct RoceRecord {
    uint32_t packets;
    uint32_t length;
    RoceRoute route;
    uint8_t headers[ROCE_MAX_HEADERS];
    uint32_t crc;           /* only on TCP without TLS */
} QEMU_ALIGNED(ROCE_RECORD_ALIGN) RoceRecord;

static inline uint32_t roce_record_size(uint32_t length)
{
    return sizeof(RoceRecord) + ROUND_UP(length, ROCE_RECORD_ALIGN);
}

void roce_record_write_headers(RoceRecord *record, const RoceBurst *burst);
/* Write the record, and the burst's payload after it. */
void roce_record_write(RoceRecord *record, const RoceBurst *burst);
/*
 * The record is the caller's own copy, and the payload has its length. Returns
 * false if the record is malformed.
 */
bool roce_record_read(const RoceRecord *record, const struct iovec *payload,
                      RoceBurst *burst);

#endif
