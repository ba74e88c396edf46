/*
 * Who wakes whom. wake.h describes the states.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sched.h>
#include "hw/core/cpu.h"
#include "hw/rdma/wake.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"

/* A guest is polling while it finds this many CQs empty in each period. */
#define POLLS_PER_PERIOD    16
#define POLL_PERIOD_NS      SCALE_MS

/* For this many periods after the main loop has brought work, expect more. */
#define MAIN_LOOP_PERIODS   3

/* This is about what it costs to put the main loop to sleep and wake it. */
#define LINGER_NS           (50 * SCALE_US)

struct RdmaWake {
    RdmaDevice *dev;
    void (*turn)(RdmaDevice *dev);
    QEMUBH *bh;
    bool in_turn;
    bool in_empty_poll;
    bool in_delivery;

    bool polling;
    uint32_t empty_polls;       /* in this period */
    QEMUTimer *period_timer;
    uint32_t main_loop_periods; /* for how many more it is expected to work */

    int64_t lingers_until_ns;   /* 0 if it does not linger */
};

RdmaWakeState rdma_wake_state(RdmaDevice *dev)
{
    if (dev->wake->polling) {
        return RDMA_WAKE_POLLING;
    }
    if (dev->wake->lingers_until_ns) {
        return RDMA_WAKE_LINGERING;
    }
    return RDMA_WAKE_ASLEEP;
}

bool rdma_wake_poll_is_coming(RdmaDevice *dev)
{
    return dev->wake->polling && !dev->wake->in_empty_poll;
}

void rdma_device_wake(RdmaDevice *dev)
{
    RdmaWake *wake = dev->wake;
    bool turn_is_coming = wake->in_turn || (wake->in_delivery && wake->polling);

    if (!turn_is_coming) {
        qemu_bh_schedule(wake->bh);
    }
}

void rdma_wake_linger(RdmaDevice *dev)
{
    if (!dev->wake->polling) {
        dev->wake->lingers_until_ns = get_clock() + LINGER_NS;
        rdma_device_wake(dev);
    }
}

void rdma_wake_delivery_begin(RdmaDevice *dev)
{
    dev->wake->in_delivery = true;
    dev->wake->main_loop_periods = MAIN_LOOP_PERIODS;
}

void rdma_wake_delivery_end(RdmaDevice *dev)
{
    dev->wake->in_delivery = false;
}

void rdma_wake_enter_turn(RdmaDevice *dev)
{
    dev->wake->in_turn = true;
}

void rdma_wake_leave_turn(RdmaDevice *dev)
{
    dev->wake->in_turn = false;
    dev->wake->in_empty_poll = false;
}

/* Lingering ends before the work, in which the local link tells its peers. */
void rdma_wake_before_work(RdmaDevice *dev)
{
    RdmaWake *wake = dev->wake;

    if (wake->lingers_until_ns && get_clock() > wake->lingers_until_ns) {
        wake->lingers_until_ns = 0;
    }
}

void rdma_wake_after_work(RdmaDevice *dev, bool work_is_left)
{
    RdmaWake *wake = dev->wake;

    if ((work_is_left || wake->lingers_until_ns) && !wake->polling) {
        qemu_bh_schedule(wake->bh);
    }
}

static void rdma_wake_begin_period(RdmaWake *wake)
{
    wake->polling = true;
    wake->empty_polls = 0;
    if (wake->main_loop_periods) {
        wake->main_loop_periods--;
    }
    timer_mod(wake->period_timer,
              qemu_clock_get_ns(QEMU_CLOCK_REALTIME) + POLL_PERIOD_NS);
}

static void rdma_wake_end_period(void *opaque)
{
    RdmaWake *wake = opaque;

    if (!wake->polling) {
        return;
    }
    if (wake->empty_polls >= POLLS_PER_PERIOD) {
        rdma_wake_begin_period(wake);
        return;
    }
    /* Work may have been left for a poll that will not come now. */
    wake->polling = false;
    wake->empty_polls = 0;
    rdma_device_wake(wake->dev);
}

/*
 * Frames arrive through the main loop, which a polling vCPU would keep from the
 * BQL and from its core for a whole time slice. This runs once the vCPU has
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
    RdmaWake *wake = dev->wake;

    wake->in_empty_poll = true;
    wake->empty_polls++;
    if (!wake->polling && wake->empty_polls >= POLLS_PER_PERIOD) {
        rdma_wake_begin_period(wake);
    }
    if (!wake->polling || !current_cpu) {
        return;
    }
    /*
     * Yield at every poll while the main loop is busy, and else now and then.
     */
    if (wake->main_loop_periods || wake->empty_polls % POLLS_PER_PERIOD == 0) {
        async_run_on_cpu(current_cpu, rdma_vcpu_yield, RUN_ON_CPU_NULL);
    }
}

/* A guest that arms a CQ is about to sleep. */
void rdma_wake_note_arm(RdmaDevice *dev)
{
    dev->wake->polling = false;
    dev->wake->empty_polls = 0;
}

static void rdma_wake_bh(void *opaque)
{
    RdmaWake *wake = opaque;

    wake->main_loop_periods = MAIN_LOOP_PERIODS;
    wake->turn(wake->dev);
}

void rdma_wake_init(RdmaDevice *dev, void (*turn)(RdmaDevice *dev))
{
    RdmaWake *wake = g_new(RdmaWake, 1);

    *wake = (RdmaWake) {
        .dev = dev,
        .turn = turn,
        .bh = qemu_bh_new_guarded(rdma_wake_bh, wake,
                                  &dev->qdev->mem_reentrancy_guard),
        .period_timer = timer_new_ns(QEMU_CLOCK_REALTIME, rdma_wake_end_period,
                                     wake),
    };
    dev->wake = wake;
}

void rdma_wake_finalize(RdmaDevice *dev)
{
    g_autofree RdmaWake *wake = g_steal_pointer(&dev->wake);

    timer_free(wake->period_timer);
    qemu_bh_delete(wake->bh);
}
