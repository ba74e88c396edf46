/*
 * A QP's state, and the events that tell the guest of it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

void rdma_qp_set_state(RdmaQp *qp, RdmaQpState state)
{
    trace_rdma_qp_state(qp->qpn, rdma_qp_state_name(qp->attr.state),
                        rdma_qp_state_name(state));
    if (state != RDMA_QPS_SQD) {
        qp->draining = false;
    } else if (qp->attr.state == RDMA_QPS_RTS) {
        qp->draining = true;
    }
    qp->attr.state = state;
}

void rdma_qp_check_drained(RdmaQp *qp)
{
    if (qp->draining && !qp->sq.num_fetched) {
        qp->draining = false;
        if (qp->attr.sqd_notify) {
            rdma_device_event(qp->dev, RDMA_EVENT_SQ_DRAINED, qp->handle);
        }
    }
}

void rdma_qp_last_wqe_reached(RdmaQp *qp)
{
    rdma_device_event(qp->dev, RDMA_EVENT_QP_LAST_WQE_REACHED, qp->handle);
}

void rdma_qp_note_error(RdmaQp *qp, const char *format, ...)
{
    char line[sizeof(qp->last_error) + sizeof("QP 0xffffffff: ")];
    va_list args;

    va_start(args, format);
    vsnprintf(qp->last_error, sizeof(qp->last_error), format, args);
    va_end(args);
    trace_rdma_qp_error(qp->qpn, qp->last_error);
    snprintf(line, sizeof(line), "QP 0x%x: %s", qp->qpn, qp->last_error);
    rdma_history_add(&qp->dev->qp_errors, line);
}
