/*
 * Aimed faults: which packets they strike, and the NAKs that they send
 *
 * fault.c does the dropping and delaying.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

#define ANY_PLACE (-1)

static const struct {
    RoceKind kind;
    int place;      /* of the packet in its message */
} opcodes[RDMA_PACKET__MAX] = {
    [RDMA_PACKET_SEND] = { ROCE_SEND, ANY_PLACE },
    [RDMA_PACKET_SEND_FIRST] = { ROCE_SEND, ROCE_FIRST },
    [RDMA_PACKET_SEND_MIDDLE] = { ROCE_SEND, ROCE_MIDDLE },
    [RDMA_PACKET_SEND_LAST] = { ROCE_SEND, ROCE_LAST },
    [RDMA_PACKET_SEND_ONLY] = { ROCE_SEND, ROCE_ONLY },
    [RDMA_PACKET_WRITE] = { ROCE_WRITE, ANY_PLACE },
    [RDMA_PACKET_WRITE_FIRST] = { ROCE_WRITE, ROCE_FIRST },
    [RDMA_PACKET_WRITE_MIDDLE] = { ROCE_WRITE, ROCE_MIDDLE },
    [RDMA_PACKET_WRITE_LAST] = { ROCE_WRITE, ROCE_LAST },
    [RDMA_PACKET_WRITE_ONLY] = { ROCE_WRITE, ROCE_ONLY },
    [RDMA_PACKET_READ] = { ROCE_READ, ANY_PLACE },
    [RDMA_PACKET_RESPONSE] = { ROCE_READ_RESPONSE, ANY_PLACE },
    [RDMA_PACKET_RESPONSE_FIRST] = { ROCE_READ_RESPONSE, ROCE_FIRST },
    [RDMA_PACKET_RESPONSE_MIDDLE] = { ROCE_READ_RESPONSE, ROCE_MIDDLE },
    [RDMA_PACKET_RESPONSE_LAST] = { ROCE_READ_RESPONSE, ROCE_LAST },
    [RDMA_PACKET_RESPONSE_ONLY] = { ROCE_READ_RESPONSE, ROCE_ONLY },
    [RDMA_PACKET_CMP_SWAP] = { ROCE_CMP_SWAP, ANY_PLACE },
    [RDMA_PACKET_FETCH_ADD] = { ROCE_FETCH_ADD, ANY_PLACE },
    [RDMA_PACKET_ACK] = { ROCE_ACK, ANY_PLACE },
    [RDMA_PACKET_ATOMIC_ACK] = { ROCE_ATOMIC_ACK, ANY_PLACE },
    [RDMA_PACKET_DATAGRAM] = { ROCE_DATAGRAM, ANY_PLACE },
};

/* The two ends between which a packet goes */
typedef struct RoceEnds {
    uint32_t own_qpn;
    const RdmaGid *peer_gid;
    MACAddr peer_mac;
} RoceEnds;

static bool roce_aim_is_spent(const RoceAim *aim)
{
    return aim->info->count && aim->info->struck >= aim->info->count;
}

void roce_faults_changed(RoceFaultConfig *config)
{
    config->any = false;
    for (int fault = 0; fault < ROCE_FAULTS; fault++) {
        config->any |= config->rates[fault] > 0;
    }
    for (GSList *item = config->aims; item; item = item->next) {
        config->any |= !roce_aim_is_spent(item->data);
    }
}

static bool roce_has_opcode(const RoceBurst *packet, RdmaPacketOpcode opcode)
{
    int place = opcodes[opcode].place;

    return packet->kind == opcodes[opcode].kind &&
           (place == ANY_PLACE || place == (packet->flags & ROCE_ONLY));
}

static bool roce_aim_covers(const RoceAim *aim, const RoceBurst *packet,
                            const RoceEnds *ends)
{
    const RdmaFaultInfo *info = aim->info;

    if (info->has_qpn && info->qpn != ends->own_qpn) {
        return false;
    }
    if (info->has_opcode && !roce_has_opcode(packet, info->opcode)) {
        return false;
    }
    if (!info->peer) {
        return true;
    }
    if (aim->peer_is_mac) {
        return !memcmp(&aim->mac, &ends->peer_mac, sizeof(aim->mac));
    }
    return IN6_ARE_ADDR_EQUAL(&aim->gid, ends->peer_gid);
}

/*
 * Every fault counts the packet. If several are due, the oldest strikes it, and
 * the others wait for the next.
 */
static const RdmaFaultInfo *roce_aims_meet(Roce *roce, const RoceBurst *packet,
                                           const RoceEnds *ends,
                                           bool is_received, bool is_repeat)
{
    RoceFaultConfig *config = &roce->config->faults;
    RdmaFaultInfo *strikes = NULL;

    for (GSList *item = config->aims; item; item = item->next) {
        RoceAim *aim = item->data;
        RdmaFaultInfo *info = aim->info;
        bool is_for_received = info->action == RDMA_FAULT_NAK;

        if (is_for_received != is_received || roce_aim_is_spent(aim) ||
            !roce_aim_covers(aim, packet, ends)) {
            continue;
        }
        if (!is_repeat && info->seen < info->nth) {
            info->seen++;
        }
        if (!strikes && info->seen == info->nth) {
            strikes = info;
        }
    }
    if (strikes) {
        trace_roce_aimed_fault(strikes->number, roce_opcode_name(packet),
                               ends->own_qpn, packet->psn);
        strikes->struck++;
        roce_faults_changed(config);
    }
    return strikes;
}

const RdmaFaultInfo *roce_aim_at_sent(Roce *roce, const RoceBurst *packet,
                                      bool is_repeat)
{
    RoceEnds ends = { packet->src_qpn, &packet->route.dgid, packet->dmac };

    return roce_aims_meet(roce, packet, &ends, false, is_repeat);
}

const RdmaFaultInfo *roce_aim_at_request(RoceQp *q, const RoceBurst *packet,
                                         bool is_repeat)
{
    const RdmaAddress *peer = &q->qp->attr.address;
    RoceEnds ends = { q->qp->qpn, &peer->dgid, peer->dmac };

    return roce_aims_meet(q->roce, packet, &ends, true, is_repeat);
}

bool roce_opcode_is_rc_request(RdmaPacketOpcode opcode)
{
    RoceKind kind = opcodes[opcode].kind;

    return !roce_is_response(kind) && kind != ROCE_DATAGRAM;
}

/*
 * Refuse the packet as the aimed fault says. Our own guest sees what it would
 * see if the NAK had a real cause.
 */
uint8_t roce_aim_refuse(RoceQp *q, const RoceBurst *packet,
                        const RdmaFaultInfo *aim)
{
    static const struct {
        uint8_t syndrome;
        RdmaStatus recv_status;
    } naks[RDMA_NAK__MAX] = {
        [RDMA_NAK_RNR] = { ROCE_SYNDROME_RNR },
        [RDMA_NAK_SEQUENCE] = { ROCE_SYNDROME_SEQUENCE },
        [RDMA_NAK_INVALID_REQUEST] = {
            ROCE_SYNDROME_INVALID_REQUEST, RDMA_LOC_LEN_ERR
        },
        [RDMA_NAK_ACCESS] = { ROCE_SYNDROME_ACCESS, RDMA_LOC_ACCESS_ERR },
        [RDMA_NAK_OPERATION] = { ROCE_SYNDROME_OPERATION, RDMA_LOC_PROT_ERR },
        [RDMA_NAK_BAD_RESPONSE] = {
            ROCE_SYNDROME_INVALID_RD, RDMA_REM_INV_REQ_ERR
        },
    };
    uint8_t syndrome = naks[aim->nak].syndrome;
    bool takes_receive = packet->kind == ROCE_SEND || packet->flags & ROCE_IMM;
    RdmaQp *qp = q->qp;

    roce_count(q->roce, RDMA_COUNT_INJECTED_NAK, 1);
    rdma_qp_note_error(qp, "aimed fault %u refused %s with the NAK %s",
                       aim->number, roce_opcode_name(packet),
                       RdmaNak_str(aim->nak));
    if (syndrome == ROCE_SYNDROME_RNR) {
        return syndrome | qp->attr.min_rnr_timer;
    }
    if (roce_nak_is_fatal(syndrome) && takes_receive) {
        qp->current_recv = qp->current_recv ?: rdma_qp_fetch_recv(qp);
        q->resp.recv_status = naks[aim->nak].recv_status;
    }
    return syndrome;
}
