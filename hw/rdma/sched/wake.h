/*
 * Scheduling: when the device runs, and who holds the BQL meanwhile
 *
 * hw/rdma/sched.h has the design. This header is what turn.c needs of wake.c.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_SCHED_WAKE_H
#define HW_RDMA_SCHED_WAKE_H

#include "hw/rdma/sched.h"

/* `turn` takes a turn in the main loop. */
void rdma_wake_init(RdmaDevice *dev, void (*turn)(RdmaDevice *dev));
void rdma_wake_finalize(RdmaDevice *dev);
/* Called before and after the work of a turn. */
void rdma_wake_before_work(RdmaDevice *dev);
void rdma_wake_after_work(RdmaDevice *dev, bool work_is_left);
/* The main loop has brought work, and may well bring more. */
void rdma_wake_note_main_loop(RdmaDevice *dev);

#endif
