/*
 * The messages of InfiniBand's communication manager, as rdma_cm uses them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_HCA_CM_MESSAGE_H
#define HW_RDMA_HCA_CM_MESSAGE_H

#include "hw/rdma/types.h"

/* The attribute IDs of the MADs */
typedef enum CmKind {
    CM_REQ = 0x10,      /* a request to connect */
    CM_MRA,             /* a message's receiver needs more time */
    CM_REJ,
    CM_REP,             /* the acceptance of a request */
    CM_RTU,             /* ready to use: the answer to a REP */
    CM_DREQ,            /* a request to disconnect */
    CM_DREP,
} CmKind;

/* What a REJ refuses, and why */
enum { CM_REJECTS_REQ, CM_REJECTS_REP, CM_REJECTS_OTHER };
enum {
    CM_REASON_NO_QP = 1,
    CM_REASON_NO_RESOURCES = 3,
    CM_REASON_TIMEOUT = 4,
    CM_REASON_UNSUPPORTED = 5,
    CM_REASON_INVALID_SERVICE = 8,
    CM_REASON_INVALID_TRANSPORT = 9,
    CM_REASON_INVALID_GID = 12,
};

#define CM_TRANSPORT_RC 0

/* The service ID of a port of RDMA_PS_TCP is this plus the port. */
#define CM_TCP_SERVICE  0x1060000

#define CM_MAX_PRIVATE_DATA 196

/* Each kind has only some of these fields. "Local" means the sender. */
typedef struct CmMessage {
    CmKind kind;
    uint64_t transaction;
    uint64_t local_id;
    uint64_t remote_id;
    uint64_t guid;
    uint64_t service;
    uint64_t transport;
    uint64_t qpn;           /* the sender's, but in a DREQ the receiver's */
    uint64_t responder_resources;
    uint64_t initiator_depth;
    uint64_t flow_control;
    uint64_t retry_count;
    uint64_t rnr_retry_count;
    uint64_t has_srq;
    uint64_t mtu_code;
    uint64_t traffic_class;
    uint64_t ack_timeout;
    uint64_t rejects;
    uint64_t reason;

    /* A REQ has the GIDs in its path, and again in the header of rdma_cm. */
    RdmaGid local_gid;
    RdmaGid remote_gid;
    uint64_t local_port;

    uint8_t private_data[CM_MAX_PRIVATE_DATA];
} CmMessage;

/* How many bytes of private data a program gets with that kind */
size_t cm_private_bytes(CmKind kind);

/* A MAD has 256 bytes. Reading returns false unless the MAD is a CmKind. */
bool cm_message_read(CmMessage *message, const uint8_t *mad);
void cm_message_write(const CmMessage *message, uint8_t *mad);

/* A probe is a query that every QP1 answers, if only with an error. */
void cm_probe_write(uint8_t *mad);
bool cm_is_answer_to_probe(const uint8_t *mad);

#endif
