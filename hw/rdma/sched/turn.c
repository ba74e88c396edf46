/*
 * Turns: the work that is done after each access by the guest
 *
 * wake.h says when a turn is taken in the main loop instead.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../core/internal.h"

void rdma_turn_begin(RdmaDevice *dev)
{
    rdma_wake_enter_turn(dev);
    rdma_slice_begin(dev);
}

/* Each kind of work has a slice of its own. Returns whether any is left. */
static bool rdma_turn_work(RdmaDevice *dev)
{
    bool more;

    rdma_slice_begin(dev);
    more = dev->backend->ops->run(dev->backend);
    if (dev->cq_overran) {
        rdma_slice_begin(dev);
        rdma_cq_fail_users_of_overrun(dev);
        more = true;
    }
    if (!QTAILQ_EMPTY(&dev->flushing)) {
        rdma_slice_begin(dev);
        rdma_device_continue_flushing(dev);
        more = true;
    }
    /* A poll fetches an adapter's completions, and those beyond a ring. */
    if (dev->backend->ops->poll_cq ||
        rdma_budget_used(dev, RDMA_BUDGET_CQ_ENTRIES) ||
        rdma_budget_used(dev, RDMA_BUDGET_CQ_WITHHELD)) {
        rdma_wake_keep_looking(dev);
    }
    return more;
}

void rdma_turn_end(RdmaDevice *dev)
{
    rdma_wake_before_work(dev);
    if (dev->running) {
        rdma_wake_after_work(dev, rdma_turn_work(dev));
    }
    /* The backend has usually fetched every request by now. */
    dev->inline_unfinished = false;
    if (dev->doorbell_qp) {
        rdma_slice_begin(dev);
        rdma_inline_take_posted(g_steal_pointer(&dev->doorbell_qp));
    }
    rdma_wake_leave_turn(dev);
    if (dev->running) {
        dev->frontend->end_turn(dev);
    } else if (dev->resetting && !dev->unlocked) {
        rdma_device_continue_reset(dev);
    }
    /*
     * Packets that arrive before the next turn need a slice that is not over.
     */
    rdma_slice_begin(dev);
}

static void rdma_turn_in_main_loop(RdmaDevice *dev)
{
    rdma_turn_begin(dev);
    rdma_turn_end(dev);
}

static void rdma_vm_state_changed(void *opaque, bool running, RunState state)
{
    RdmaDevice *dev = opaque;

    dev->vm_running = running;
    rdma_device_update_running(dev);
    if (dev->backend->ops->running_changed) {
        dev->backend->ops->running_changed(dev->backend);
    }
    if (running) {
        rdma_device_wake(dev);
    }
}

void rdma_turns_init(RdmaDevice *dev)
{
    rdma_wake_init(dev, rdma_turn_in_main_loop);
    dev->vm_state = qemu_add_vm_change_state_handler(rdma_vm_state_changed,
                                                     dev);
    dev->vm_running = runstate_is_running();
    rdma_device_update_running(dev);
}

void rdma_turns_finalize(RdmaDevice *dev)
{
    qemu_del_vm_change_state_handler(dev->vm_state);
    rdma_wake_finalize(dev);
}
