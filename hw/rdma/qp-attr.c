/*
 * Which changes of QP state are legal, and with which attributes
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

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

/* Besides these, any state leads to RESET, and any but RESET to ERR. */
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
        .datagram = { 0, UD_WHILE_SENDING },
    },
};

const char *rdma_qp_state_name(RdmaQpState state)
{
    static const char *const names[RDMA_QPS__MAX] = {
        "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR",
    };

    return state < RDMA_QPS__MAX ? names[state] : "an unknown state";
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
            return qp->type == RDMA_QP_RC ? &t->connected : &t->datagram;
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
    if (IN6_IS_ADDR_V4MAPPED(sgid) != IN6_IS_ADDR_V4MAPPED(&address->dgid)) {
        error_setg(errp, "source GID %u and the destination differ in IP "
                   "version", address->sgid_index);
        return false;
    }
    return true;
}

static bool rdma_attr_in_range(const char *name, uint32_t value, uint32_t min,
                               uint32_t max, Error **errp)
{
    if (value < min || value > max) {
        error_setg(errp, "%s is %u, outside %u to %u", name, value, min, max);
        return false;
    }
    return true;
}

bool rdma_qp_attr_merge(const RdmaQp *qp, const RdmaQpAttr *wanted,
                        uint32_t mask, RdmaQpAttr *merged, Error **errp)
{
    const RdmaLimits *limits = &qp->dev->limits;

#define TAKE(bit, field) \
    (merged->field = mask & A(bit) ? wanted->field : qp->attr.field)
#define TAKE_WITHIN(bit, field, min, max)                           \
    (TAKE(bit, field), !(mask & A(bit)) ||                          \
     rdma_attr_in_range(#field, wanted->field, min, max, errp))

    TAKE(STATE, state);
    TAKE(ADDRESS, address);
    TAKE(QKEY, qkey);
    TAKE(SQD_NOTIFY, sqd_notify);
    TAKE(ACCESS, access);
    TAKE(RQ_PSN, rq_psn);
    TAKE(SQ_PSN, sq_psn);
    /* Programs commonly pass a random 32-bit PSN. */
    merged->rq_psn &= RDMA_24_BITS;
    merged->sq_psn &= RDMA_24_BITS;
    merged->access &= RDMA_ACCESS_ALL;

    return rdma_transition_check(qp, merged->state, mask, errp) &&
        TAKE_WITHIN(PORT, port, RDMA_PORT, RDMA_PORT) &&
        TAKE_WITHIN(PKEY_INDEX, pkey_index, 0, 0) &&
        TAKE_WITHIN(MTU, mtu_bytes, RDMA_MTU_MIN, RDMA_MTU_MAX) &&
        TAKE_WITHIN(DEST_QPN, dest_qpn, 0, RDMA_24_BITS) &&
        TAKE_WITHIN(TIMEOUT, timeout, 0, 31) &&
        TAKE_WITHIN(RETRY_CNT, retry_cnt, 0, 7) &&
        TAKE_WITHIN(RNR_RETRY, rnr_retry, 0, 7) &&
        TAKE_WITHIN(MIN_RNR_TIMER, min_rnr_timer, 0, 31) &&
        TAKE_WITHIN(MAX_RD_ATOMIC, max_rd_atomic, 0,
                    limits->max_qp_init_rd_atom) &&
        TAKE_WITHIN(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0,
                    limits->max_qp_rd_atom) &&
        (!(mask & A(ADDRESS)) ||
         rdma_address_check(qp->dev, &wanted->address, errp));
}

/* Only what could lead the device astray. A GID may since have been unbound. */
bool rdma_qp_attr_check_loaded(const RdmaQp *qp, Error **errp)
{
    const RdmaQpAttr *attr = &qp->attr;
    const RdmaLimits *limits = &qp->dev->limits;
    bool connected = qp->type == RDMA_QP_RC && rdma_qp_can_receive(qp);

#define AT_MOST(field, max) \
    rdma_attr_in_range(#field, attr->field, 0, max, errp)

    if ((connected || attr->mtu_bytes) && !rdma_mtu_is_valid(attr->mtu_bytes)) {
        error_setg(errp, "there is no MTU of %u", attr->mtu_bytes);
        return false;
    }
    return AT_MOST(state, RDMA_QPS_ERR) &&
           AT_MOST(address.sgid_index, RDMA_MAX_GIDS - 1) &&
           AT_MOST(dest_qpn, RDMA_24_BITS) && AT_MOST(timeout, 31) &&
           AT_MOST(retry_cnt, 7) && AT_MOST(rnr_retry, 7) &&
           AT_MOST(min_rnr_timer, 31) &&
           AT_MOST(max_rd_atomic, limits->max_qp_init_rd_atom) &&
           AT_MOST(max_dest_rd_atomic, limits->max_qp_rd_atom);
}
