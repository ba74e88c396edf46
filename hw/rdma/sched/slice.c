/*
 * How long the device holds QEMU's lock
 *
 * The monitor, other devices and other vCPUs all wait for the BQL. So work that
 * a guest can make long is done in slices of about a millisecond. A turn leaves
 * the rest for the next turn. A command must be finished when the guest's write
 * returns, so its vCPU waits, but lets go of the lock between slices.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "../core/internal.h"

#define SLICE_NS SCALE_MS

/* A mutex is not fair, so a waiter gets it only if we stay away for a while. */
#define PAUSE_US 100

void rdma_slice_begin(RdmaDevice *dev)
{
    dev->slice = (RdmaSlice) {};
}

/* Most slices are a few steps long, and never have to read the clock. */
void rdma_slice_count(RdmaDevice *dev, uint32_t steps)
{
    RdmaSlice *slice = &dev->slice;

    slice->steps += steps;
    if (slice->steps < RDMA_HOST_CALL_STEPS) {
        return;
    }
    slice->steps = 0;
    if (slice->ends_ns) {
        slice->over = get_clock() >= slice->ends_ns;
    } else {
        slice->ends_ns = get_clock() + SLICE_NS;
    }
}

/* QEMU would take another vCPU's doorbell for re-entry, and drop it. */
static void rdma_leave_device(RdmaDevice *dev)
{
    dev->qdev->mem_reentrancy_guard.engaged_in_io = false;
    bql_unlock();
}

static void rdma_enter_device(RdmaDevice *dev)
{
    bql_lock();
    dev->qdev->mem_reentrancy_guard.engaged_in_io = true;
}

void rdma_pause(RdmaDevice *dev)
{
    rdma_leave_device(dev);
    g_usleep(PAUSE_US);
    rdma_enter_device(dev);
}

bool rdma_unlock(RdmaDevice *dev)
{
    if (!dev->may_unlock) {
        return false;
    }
    trace_rdma_unlock();
    dev->may_unlock = false;
    dev->unlocked = true;
    /* Whatever was waiting for the end of our turn gets a turn of its own. */
    rdma_wake_leave_turn(dev);
    rdma_device_wake(dev);
    rdma_leave_device(dev);
    return true;
}

/* Where the lock was kept, the call of the host counts against the slice. */
void rdma_relock(RdmaDevice *dev, bool unlocked)
{
    if (!unlocked) {
        rdma_slice_count(dev, RDMA_HOST_CALL_STEPS);
        return;
    }
    rdma_enter_device(dev);
    rdma_wake_enter_turn(dev);
    dev->unlocked = false;
    dev->may_unlock = true;
    rdma_slice_begin(dev);
}

void rdma_share_lock(RdmaDevice *dev, uint32_t steps)
{
    rdma_slice_count(dev, steps);
    if (rdma_slice_is_over(dev) && rdma_unlock(dev)) {
        g_usleep(PAUSE_US);
        rdma_relock(dev, true);
    }
}
