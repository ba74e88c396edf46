/*
 * The host link's protocol, as in docs/reference/host-link-protocol.rst
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_NET_ABI_H
#define HW_RDMA_ROCE_NET_ABI_H

#include "qemu/bswap.h"
#include "../record.h"

#define ROCE_NET_BANNER    "pvrdmaHL"
#define ROCE_NET_VERSION   2

/* In order of preference */
typedef enum RoceCarrierKind {
    ROCE_CARRIER_RDMA,
    ROCE_CARRIER_TCP,
    ROCE_CARRIERS,
} RoceCarrierKind;

/* Every version begins its advertisements and greetings with this. */
typedef struct QEMU_PACKED RoceBanner {
    uint8_t text[8];
    uint8_t version;
} RoceBanner;

typedef struct RoceSecret {
    uint8_t bytes[16];
} RoceSecret;

/*
 * An advertisement is a datagram for QP0. RoCE has no such QP, so other devices
 * drop it in silence.
 */
#define ROCE_ADVERT_QKEY 0x7076484c

/*
 * A host adapter can take every RoCE frame for itself. An advertisement gets
 * past it with this non-IP EtherType, IEEE 802's for local experiments.
 */
#define ROCE_NON_IP_TYPE 0x88b5

#define ROCE_ADVERT_TLS 1

/* The payload of a datagram on the guests' Ethernet */
typedef struct QEMU_PACKED RoceAdvert {
    RoceBanner banner;
    uint8_t flags;
    uint8_t reserved[2];
    RoceSecret token;       /* the sender's, for this pair of GIDs */
    RoceSecret echo;        /* in a reply: the token that it answers */
    struct QEMU_PACKED {
        uint8_t ip[16];
        uint16_t port;      /* little-endian; 0 without such a carrier */
    } carriers[ROCE_CARRIERS];
} RoceAdvert;

/* Each end of a connection sends this first. A guest chooses no byte. */
typedef struct QEMU_PACKED RoceGreeting {
    RoceBanner banner;
    uint8_t reserved[7];
    RoceSecret session;     /* the same on all of one dialer's connections */
    RoceSecret proof;       /* that the sender knows the acceptor's token */
} RoceGreeting;

/* Each proof is an HMAC of one of these. */
#define ROCE_PROOF_OF_DIALER    "dialer"
#define ROCE_PROOF_OF_ACCEPTOR  "acceptor"

/* A record with no packets is a signal, whose first header byte says which. */
typedef enum RoceSignal {
    ROCE_SIGNAL_RECEIPT,
    ROCE_SIGNAL_PROBE,
} RoceSignal;

/* Between hosts a record is little-endian. This converts both ways. */
static inline void roce_record_swap(RoceRecord *record)
{
    le32_to_cpus(&record->packets);
    le32_to_cpus(&record->length);
    le32_to_cpus(&record->route.flow_label);
    le16_to_cpus(&record->route.udp_port);
}

/*
 * On the RDMA carrier, each message holds whole records and takes a credit. An
 * empty message takes no credit, and returns ROCE_RDMA_CREDITS_RETURNED.
 */
#define ROCE_RDMA_MESSAGE_BYTES     (68 * KiB)
#define ROCE_RDMA_CREDITS           16
#define ROCE_RDMA_CREDITS_RETURNED  4

#endif
