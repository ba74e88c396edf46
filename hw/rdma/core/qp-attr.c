/*
 * Which changes of QP state are legal, and with which attributes
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

/* The specification has 5 bits for a timer, and 3 for a count of retries. */
#define MAX_TIMER_CODE  31
#define MAX_RETRIES     7

typedef struct AttrRule {
    uint32_t required;
    uint32_t optional;
} AttrRule;

typedef struct Transition {
    RdmaQpState from;
    RdmaQpState to;
    AttrRule connected;
    AttrRule datagram;
} Transition;

#define A(name) RDMA_ATTR_##name

#define RC_WHILE_SENDING \
    (A(CUR_STATE) | A(ACCESS) | A(MIN_RNR_TIMER) | A(PATH_MIG_STATE))
#define RC_REQUESTER \
    (A(TIMEOUT) | A(RETRY_CNT) | A(RNR_RETRY) | A(MAX_RD_ATOMIC))
#define UD_WHILE_SENDING (A(CUR_STATE) | A(QKEY))

/* In addition, any state leads to RESET, and any state but RESET to ERR. */
static const Transition transitions[] = {
    {
        RDMA_QPS_RESET, RDMA_QPS_INIT,
        .connected = { A(PKEY_INDEX) | A(PORT) | A(ACCESS) },
        .datagram = { A(PKEY_INDEX) | A(QKEY), A(PORT) },
    }, {
        RDMA_QPS_INIT, RDMA_QPS_INIT,
        .connected = { 0, A(PKEY_INDEX) | A(PORT) | A(ACCESS) },
        .datagram = { 0, A(PKEY_INDEX) | A(PORT) | A(QKEY) },
    }, {
        RDMA_QPS_INIT, RDMA_QPS_RTR,
        .connected = { A(ADDRESS) | A(MTU) | A(DEST_QPN) | A(RQ_PSN) |
                       A(MAX_DEST_RD_ATOMIC) | A(MIN_RNR_TIMER),
                       A(PKEY_INDEX) | A(ACCESS) },
        .datagram = { 0, A(PKEY_INDEX) | A(QKEY) },
    }, {
        RDMA_QPS_RTR, RDMA_QPS_RTS,
        .connected = { A(SQ_PSN) | RC_REQUESTER, RC_WHILE_SENDING },
        .datagram = { A(SQ_PSN), UD_WHILE_SENDING },
    }, {
        RDMA_QPS_RTS, RDMA_QPS_RTS,
        .connected = { 0, RC_WHILE_SENDING },
        .datagram = { 0, UD_WHILE_SENDING },
    }, {
        RDMA_QPS_RTS, RDMA_QPS_SQD,
        .connected = { 0, A(SQD_NOTIFY) },
        .datagram = { 0, A(SQD_NOTIFY) },
    }, {
        RDMA_QPS_SQD, RDMA_QPS_SQD,
        .connected = { 0, A(PORT) | A(ADDRESS) | A(PKEY_INDEX) | RC_REQUESTER |
                          A(MAX_DEST_RD_ATOMIC) | RC_WHILE_SENDING },
        .datagram = { 0, A(PKEY_INDEX) | A(QKEY) },
    }, {
        RDMA_QPS_SQD, RDMA_QPS_RTS,
        .connected = { 0, RC_WHILE_SENDING },
        .datagram = { 0, UD_WHILE_SENDING },
    }, {
        RDMA_QPS_SQE, RDMA_QPS_RTS,
        .connected = { 0, A(CUR_STATE) | A(ACCESS) },
        .datagram = { 0, UD_WHILE_SENDING },
    },
};

const char *rdma_qp_state_name(RdmaQpState state)
{
    return state < RDMA_QPS__MAX ? RdmaQpState_str(state) : "an unknown state";
}

static const AttrRule *rdma_transition_rule(const RdmaQp *qp, RdmaQpState to)
{
    static const AttrRule no_attributes;
    RdmaQpState from = qp->attr.state;

    if (to == RDMA_QPS_RESET ||
        (to == RDMA_QPS_ERR && from != RDMA_QPS_RESET)) {
        return &no_attributes;
    }
    for (int i = 0; i < ARRAY_SIZE(transitions); i++) {
        const Transition *t = &transitions[i];

        if (t->from == from && t->to == to) {
            return rdma_qp_has_one_peer(qp) ? &t->connected : &t->datagram;
        }
    }
    return NULL;
}

static bool rdma_transition_check(const RdmaQp *qp, RdmaQpState to,
                                  uint32_t mask, Error **errp)
{
    const AttrRule *rule = rdma_transition_rule(qp, to);
    uint32_t missing, excess;

    if (!rule) {
        error_setg(errp, "%s does not lead to %s",
                   rdma_qp_state_name(qp->attr.state), rdma_qp_state_name(to));
        return false;
    }
    missing = rule->required & ~mask;
    excess = mask & ~(rule->required | rule->optional | A(STATE));
    if (missing || excess) {
        error_setg(errp, "%s to %s lacks attributes 0x%x and cannot take 0x%x",
                   rdma_qp_state_name(qp->attr.state), rdma_qp_state_name(to),
                   missing, excess);
        return false;
    }
    if (qp->draining && to == RDMA_QPS_SQD) {
        error_setg(errp, "the send queue is still draining");
        return false;
    }
    return true;
}

bool rdma_address_check(RdmaDevice *dev, const RdmaAddress *address,
                        Error **errp)
{
    const RdmaGid *sgid = rdma_gid_get(dev, address->sgid_index);

    if (!sgid) {
        error_setg(errp, "source GID %u is not bound", address->sgid_index);
        return false;
    }
    if (!gids_share_ip_version(sgid, &address->dgid)) {
        error_setg(errp, "source GID %u and the destination differ in IP "
                   "version", address->sgid_index);
        return false;
    }
    return true;
}

/* The mask's bit for each attribute, and the field in RdmaQpAttr */
typedef struct AttrField {
    uint32_t bit;
    size_t offset;
    size_t size;
} AttrField;

#define ATTR_FIELD(bit, field) \
    { A(bit), offsetof(RdmaQpAttr, field), sizeof_field(RdmaQpAttr, field) }

static const AttrField fields[] = {
    ATTR_FIELD(STATE, state),
    ATTR_FIELD(ADDRESS, address),
    ATTR_FIELD(QKEY, qkey),
    ATTR_FIELD(SQD_NOTIFY, sqd_notify),
    ATTR_FIELD(ACCESS, access),
    ATTR_FIELD(RQ_PSN, rq_psn),
    ATTR_FIELD(SQ_PSN, sq_psn),
    ATTR_FIELD(PORT, port),
    ATTR_FIELD(PKEY_INDEX, pkey_index),
    ATTR_FIELD(MTU, mtu_bytes),
    ATTR_FIELD(DEST_QPN, dest_qpn),
    ATTR_FIELD(TIMEOUT, timeout),
    ATTR_FIELD(RETRY_CNT, retry_cnt),
    ATTR_FIELD(RNR_RETRY, rnr_retry),
    ATTR_FIELD(MIN_RNR_TIMER, min_rnr_timer),
    ATTR_FIELD(MAX_RD_ATOMIC, max_rd_atomic),
    ATTR_FIELD(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
};

/* Check only the attributes that are in the mask. */
static bool rdma_attr_check_ranges(const RdmaLimits *limits,
                                   const RdmaQpAttr *attr, uint32_t mask,
                                   Error **errp)
{
    const struct {
        uint32_t bit;
        const char *name;
        uint32_t value, min, max;
    } ranges[] = {
        { A(STATE), "state", attr->state, RDMA_QPS_RESET, RDMA_QPS_ERR },
        { A(PORT), "port", attr->port, RDMA_PORT, RDMA_PORT },
        { A(PKEY_INDEX), "pkey_index", attr->pkey_index, 0, 0 },
        { A(MTU), "mtu_bytes", attr->mtu_bytes, RDMA_MTU_MIN, RDMA_MTU_MAX },
        { A(DEST_QPN), "dest_qpn", attr->dest_qpn, 0, RDMA_24_BITS },
        { A(TIMEOUT), "timeout", attr->timeout, 0, MAX_TIMER_CODE },
        { A(RETRY_CNT), "retry_cnt", attr->retry_cnt, 0, MAX_RETRIES },
        { A(RNR_RETRY), "rnr_retry", attr->rnr_retry, 0, MAX_RETRIES },
        { A(MIN_RNR_TIMER), "min_rnr_timer", attr->min_rnr_timer,
          0, MAX_TIMER_CODE },
        { A(MAX_RD_ATOMIC), "max_rd_atomic", attr->max_rd_atomic,
          0, limits->max_qp_init_rd_atom },
        { A(MAX_DEST_RD_ATOMIC), "max_dest_rd_atomic", attr->max_dest_rd_atomic,
          0, limits->max_qp_rd_atom },
        { A(ADDRESS), "sgid_index", attr->address.sgid_index,
          0, RDMA_MAX_GIDS - 1 },
    };

    for (int i = 0; i < ARRAY_SIZE(ranges); i++) {
        uint32_t value = ranges[i].value;

        if (mask & ranges[i].bit &&
            (value < ranges[i].min || value > ranges[i].max)) {
            error_setg(errp, "%s is %u, outside %u to %u", ranges[i].name,
                       value, ranges[i].min, ranges[i].max);
            return false;
        }
    }
    if (mask & A(MTU) && !is_power_of_2(attr->mtu_bytes)) {
        error_setg(errp, "there is no MTU of %u", attr->mtu_bytes);
        return false;
    }
    return true;
}

/* Work out, and check, the attributes that the QP would have after a change. */
bool rdma_qp_attr_merge(const RdmaQp *qp, const RdmaQpAttr *wanted,
                        uint32_t mask, RdmaQpAttr *merged, Error **errp)
{
    *merged = qp->attr;
    for (int i = 0; i < ARRAY_SIZE(fields); i++) {
        if (mask & fields[i].bit) {
            memcpy((void *)merged + fields[i].offset,
                   (const void *)wanted + fields[i].offset, fields[i].size);
        }
    }
    /* Programs commonly pass a random 32-bit PSN. */
    merged->rq_psn &= RDMA_24_BITS;
    merged->sq_psn &= RDMA_24_BITS;

    if (!rdma_transition_check(qp, merged->state, mask, errp) ||
        !rdma_attr_check_ranges(&qp->dev->limits, merged, mask, errp)) {
        return false;
    }
    if (mask & A(ADDRESS)) {
        return rdma_address_check(qp->dev, &merged->address, errp);
    }
    return true;
}

/* The source GID is not checked, as the guest may since have unbound it. */
bool rdma_qp_attr_check_loaded(const RdmaQp *qp, Error **errp)
{
    bool connected = rdma_qp_is_connected(qp);
    /*
     * The port and the MTU are 0 until the guest sets them. Nothing reads the
     * port, so only the MTU is checked, below.
     */
    uint32_t mask = ~(A(PORT) | A(MTU));

    if (connected || qp->attr.mtu_bytes) {
        mask |= A(MTU);
    }
    return rdma_attr_check_ranges(&qp->dev->limits, &qp->attr, mask, errp);
}
