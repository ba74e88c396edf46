/*
 * The messages of InfiniBand's communication manager, as rdma_cm uses them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/roce.h"
#include "qemu/bswap.h"
#include "message.h"

/* The header of a MAD: its base version, class, class version and method */
#define CM_SEND             0x01070203
#define CM_GET              0x01070201
#define CM_GET_RESPONSE     0x01070281
#define AT_TRANSACTION      8
#define AT_ATTRIBUTE        16
#define HEADER_BYTES        24

#define CLASS_PORT_INFO     1
#define PROBE_TRANSACTION   0x707672646d613f3fULL

/* In a REQ, after the header */
#define AT_LOCAL_GID        56
#define AT_REMOTE_GID       72
#define AT_IP_VERSION       141
#define AT_LOCAL_IP         144
#define AT_REMOTE_IP        160

/* A field begins at a bit of a byte after the header. Bit 0 is the highest. */
typedef struct CmField {
    uint8_t byte, bit, width;
    int member;             /* its offset in CmMessage, or CONSTANT */
    uint16_t value;
} CmField;

#define CONSTANT                        (-1)
#define HAS(byte, bit, width, name) \
    { byte, bit, width, offsetof(CmMessage, name) }
#define ALWAYS(byte, bit, width, value) { byte, bit, width, CONSTANT, value }
#define LOCAL_ID                        HAS(0, 0, 32, local_id)
#define REMOTE_ID                       HAS(4, 0, 32, remote_id)

/* Linux's values: about 4 s for an answer, and 15 retries. */
#define CM_TIMEOUT          20
#define CM_RETRIES          15
#define TARGET_ACK_DELAY    15
#define PERMISSIVE_LID      0xffff

static const struct {
    uint8_t private_at, private_bytes;
    CmField fields[24];
} layouts[CM_DREP + 1] = {
    [CM_REQ] = { 176, 56, {
        LOCAL_ID,
        HAS(8, 0, 64, service),
        HAS(16, 0, 64, guid),
        HAS(32, 0, 24, qpn),
        HAS(35, 0, 8, responder_resources),
        HAS(39, 0, 8, initiator_depth),
        ALWAYS(43, 0, 5, CM_TIMEOUT),
        HAS(43, 5, 2, transport),
        HAS(43, 7, 1, flow_control),
        ALWAYS(47, 0, 5, CM_TIMEOUT),
        HAS(47, 5, 3, retry_count),
        ALWAYS(48, 0, 16, RDMA_DEFAULT_PKEY),
        HAS(50, 0, 4, mtu_code),
        HAS(50, 5, 3, rnr_retry_count),
        ALWAYS(51, 0, 4, CM_RETRIES),
        HAS(51, 4, 1, has_srq),
        ALWAYS(52, 0, 16, PERMISSIVE_LID),
        ALWAYS(54, 0, 16, PERMISSIVE_LID),
        HAS(92, 0, 8, traffic_class),
        ALWAYS(93, 0, 8, RDMA_DEFAULT_HOP_LIMIT),
        HAS(95, 0, 5, ack_timeout),
        HAS(142, 0, 16, local_port),
    } },
    [CM_MRA] = { .fields = { LOCAL_ID, REMOTE_ID } },
    [CM_REJ] = { 84, 148, {
        LOCAL_ID, REMOTE_ID,
        HAS(8, 0, 2, rejects),
        HAS(10, 0, 16, reason),
        /* The additional information for a timeout. */
        HAS(12, 0, 64, guid),
    } },
    [CM_REP] = { 36, 196, {
        LOCAL_ID, REMOTE_ID,
        HAS(12, 0, 24, qpn),
        HAS(24, 0, 8, responder_resources),
        HAS(25, 0, 8, initiator_depth),
        ALWAYS(26, 0, 5, TARGET_ACK_DELAY),
        HAS(26, 7, 1, flow_control),
        HAS(27, 0, 3, rnr_retry_count),
        HAS(27, 3, 1, has_srq),
        HAS(28, 0, 64, guid),
    } },
    [CM_RTU] = { .fields = { LOCAL_ID, REMOTE_ID } },
    [CM_DREQ] = { .fields = { LOCAL_ID, REMOTE_ID, HAS(8, 0, 24, qpn) } },
    [CM_DREP] = { .fields = { LOCAL_ID, REMOTE_ID } },
};

#define FOREACH_FIELD(field, kind) \
    for (const CmField *field = layouts[kind].fields; field->width; field++)

size_t cm_private_bytes(CmKind kind)
{
    return layouts[kind].private_bytes;
}

/* Every field lies within the 64 bits from its byte on. */
static int cm_field_shift(const CmField *field)
{
    return 64 - field->bit - field->width;
}

bool cm_message_read(CmMessage *message, const uint8_t *mad)
{
    const uint8_t *body = mad + HEADER_BYTES;
    CmKind kind = lduw_be_p(mad + AT_ATTRIBUTE);

    if (ldl_be_p(mad) != CM_SEND || kind < CM_REQ || kind > CM_DREP) {
        return false;
    }
    *message = (CmMessage) { kind, ldq_be_p(mad + AT_TRANSACTION) };
    FOREACH_FIELD(field, kind) {
        if (field->member != CONSTANT) {
            stq_he_p((uint8_t *)message + field->member,
                     extract64(ldq_be_p(body + field->byte),
                               cm_field_shift(field), field->width));
        }
    }
    if (kind == CM_REQ) {
        memcpy(&message->local_gid, body + AT_LOCAL_GID, sizeof(RdmaGid));
        memcpy(&message->remote_gid, body + AT_REMOTE_GID, sizeof(RdmaGid));
    }
    memcpy(message->private_data, body + layouts[kind].private_at,
           cm_private_bytes(kind));
    return true;
}

/* In the header of rdma_cm, an IPv4 address has only zeroes before it. */
static void cm_address_write(const RdmaGid *gid, uint8_t *path, uint8_t *ip)
{
    memcpy(path, gid, sizeof(*gid));
    memcpy(ip, gid, sizeof(*gid));
    if (IN6_IS_ADDR_V4MAPPED(gid)) {
        memset(ip, 0, sizeof(*gid) - 4);
    }
}

static void cm_header_write(uint32_t method, uint64_t transaction,
                            uint16_t attribute, uint8_t *mad)
{
    memset(mad, 0, ROCE_MAD_BYTES);
    stl_be_p(mad, method);
    stq_be_p(mad + AT_TRANSACTION, transaction);
    stw_be_p(mad + AT_ATTRIBUTE, attribute);
}

void cm_message_write(const CmMessage *message, uint8_t *mad)
{
    uint8_t *body = mad + HEADER_BYTES;
    CmKind kind = message->kind;

    cm_header_write(CM_SEND, message->transaction, kind, mad);
    FOREACH_FIELD(field, kind) {
        uint64_t value = field->value;

        if (field->member != CONSTANT) {
            value = ldq_he_p((const uint8_t *)message + field->member);
        }
        stq_be_p(body + field->byte,
                 deposit64(ldq_be_p(body + field->byte), cm_field_shift(field),
                           field->width, value));
    }
    if (kind == CM_REQ) {
        body[AT_IP_VERSION] = IN6_IS_ADDR_V4MAPPED(&message->local_gid) ? 0x40
                                                                        : 0x60;
        cm_address_write(&message->local_gid, body + AT_LOCAL_GID,
                         body + AT_LOCAL_IP);
        cm_address_write(&message->remote_gid, body + AT_REMOTE_GID,
                         body + AT_REMOTE_IP);
    }
    memcpy(body + layouts[kind].private_at, message->private_data,
           cm_private_bytes(kind));
}

void cm_probe_write(uint8_t *mad)
{
    cm_header_write(CM_GET, PROBE_TRANSACTION, CLASS_PORT_INFO, mad);
}

bool cm_is_answer_to_probe(const uint8_t *mad)
{
    return ldl_be_p(mad) == CM_GET_RESPONSE &&
           ldq_be_p(mad + AT_TRANSACTION) == PROBE_TRANSACTION;
}
