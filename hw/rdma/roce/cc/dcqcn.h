/*
 * What the rest of congestion control needs of DCQCN
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_CC_DCQCN_H
#define HW_RDMA_ROCE_CC_DCQCN_H

#include "cc.h"

/* Rates are in bytes for each microsecond, which is MB/s. */
#define ROCE_LINE_RATE 3125.0

/* The QP's rate has been at most `ceiling`. Returns whether it has been cut. */
bool roce_dcqcn_cut(RoceDcqcn *dcqcn, double ceiling);
/* These two are for a QP that is paced. Room is counted in packets. */
void roce_dcqcn_sent(RoceDcqcn *dcqcn, const RoceBurst *burst);
uint32_t roce_dcqcn_room(RoceDcqcn *dcqcn, uint32_t mtu);

#endif
