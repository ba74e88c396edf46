/*
 * Turns: when the backend gets to work, and who has to wake it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sched.h>
#include "hw/core/cpu.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "internal.h"

/* A guest spins while it finds this many CQs empty in a period, arming none. */
#define SPIN_POLLS      16
#define SPIN_PERIOD_NS  SCALE_MS

/* For this long after the main loop has brought work, expect it again. */
#define MAIN_LOOP_PERIODS 3

/* About what it costs to put the main loop to sleep and wake it */
#define LINGER_NS       (50 * SCALE_US)

void rdma_turn_begin(RdmaDevice *dev)
{
    dev->in_turn = true;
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
    return more;
}

void rdma_turn_end(RdmaDevice *dev)
{
    if (dev->lingers_until_ns && get_clock() > dev->lingers_until_ns) {
        dev->lingers_until_ns = 0;
    }
    if (dev->running) {
        bool more = rdma_turn_work(dev);

        if ((more || dev->lingers_until_ns) && !dev->guest_spins) {
            qemu_bh_schedule(dev->bh);
        }
    }
    /* The backend has usually fetched every request by now. */
    dev->inline_unfinished = false;
    if (dev->doorbell_qp) {
        rdma_slice_begin(dev);
        rdma_inline_take_posted(g_steal_pointer(&dev->doorbell_qp));
    }
    dev->in_turn = false;
    if (dev->running) {
        dev->frontend->end_turn(dev);
    } else if (dev->resetting && !dev->unlocked) {
        rdma_device_continue_reset(dev);
    }
    /* Packets that arrive before the next turn must not find it used up. */
    rdma_slice_begin(dev);
}

void rdma_device_wake(RdmaDevice *dev)
{
    if (!dev->in_turn && !(dev->in_delivery && dev->guest_spins)) {
        qemu_bh_schedule(dev->bh);
    }
}

void rdma_wake_delivery_begin(RdmaDevice *dev)
{
    dev->in_delivery = true;
    dev->main_loop_credit = MAIN_LOOP_PERIODS;
}

void rdma_wake_delivery_end(RdmaDevice *dev)
{
    dev->in_delivery = false;
}

void rdma_wake_linger(RdmaDevice *dev)
{
    if (!dev->guest_spins) {
        dev->lingers_until_ns = get_clock() + LINGER_NS;
        rdma_device_wake(dev);
    }
}

static void rdma_turn_bh(void *opaque)
{
    RdmaDevice *dev = opaque;

    dev->main_loop_credit = MAIN_LOOP_PERIODS;
    rdma_turn_begin(dev);
    rdma_turn_end(dev);
}

static void rdma_spin_period_begin(RdmaDevice *dev)
{
    dev->guest_spins = true;
    dev->main_loop_credit -= !!dev->main_loop_credit;
    dev->polls = 0;
    timer_mod(dev->spin_timer,
              qemu_clock_get_ns(QEMU_CLOCK_REALTIME) + SPIN_PERIOD_NS);
}

static void rdma_spin_period_end(void *opaque)
{
    RdmaDevice *dev = opaque;

    if (dev->guest_spins && dev->polls >= SPIN_POLLS) {
        rdma_spin_period_begin(dev);
    } else if (dev->guest_spins) {
        dev->guest_spins = false;
        dev->polls = 0;
        rdma_device_wake(dev);
    }
}

/*
 * Frames arrive through the main loop, which a spinning vCPU would keep from
 * the BQL and from its core for a whole time slice. This runs once the vCPU has
 * left the doorbell, where the lock may be dropped.
 */
static void rdma_vcpu_yield(CPUState *cpu, run_on_cpu_data data)
{
    bql_unlock();
    sched_yield();
    bql_lock();
}

void rdma_wake_note_empty_poll(RdmaDevice *dev)
{
    if (++dev->polls >= SPIN_POLLS && !dev->guest_spins) {
        rdma_spin_period_begin(dev);
    }
    if (dev->guest_spins && current_cpu &&
        (dev->main_loop_credit || dev->polls % SPIN_POLLS == 0)) {
        async_run_on_cpu(current_cpu, rdma_vcpu_yield, RUN_ON_CPU_NULL);
    }
}

void rdma_wake_note_arm(RdmaDevice *dev)
{
    dev->guest_spins = false;
    dev->polls = 0;
}

void rdma_device_update_running(RdmaDevice *dev)
{
    dev->running = dev->vm_running && !dev->resetting && dev->as;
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
    dev->bh = qemu_bh_new_guarded(rdma_turn_bh, dev,
                                  &dev->qdev->mem_reentrancy_guard);
    dev->spin_timer = timer_new_ns(QEMU_CLOCK_REALTIME, rdma_spin_period_end,
                                   dev);
    dev->vm_state = qemu_add_vm_change_state_handler(rdma_vm_state_changed,
                                                     dev);
    dev->vm_running = runstate_is_running();
    rdma_device_update_running(dev);
}

void rdma_turns_finalize(RdmaDevice *dev)
{
    qemu_del_vm_change_state_handler(dev->vm_state);
    timer_free(dev->spin_timer);
    qemu_bh_delete(dev->bh);
}
