/*
 * Faults on demand: a bad wire, for the packets that the device sends
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "qemu/xxhash.h"
#include "../transport.h"

#define MAX_HELD            1024

/* How long a reordered packet waits for another to pass it */
#define REORDER_NS          SCALE_MS

typedef struct RoceHeld {
    int64_t due_ns;
    RoceBurst packet;
    struct iovec iov;
    uint8_t payload[];
} RoceHeld;

struct RoceFaults {
    Roce *roce;
    RoceHeld *reordered;
    GQueue delayed;
    QEMUTimer *timer;
};

/*
 * This depends only on the seed and the packet's number, so that runs can be
 * repeated.
 */
static uint32_t roce_fault_dice(const RoceFaultConfig *config, unsigned which)
{
    return qemu_xxhash4(config->packets,
                        deposit64(config->seed, 32, 32, which));
}

/* Decide whether the packet meets that fault, and count it if it does. */
static bool roce_fault_roll(Roce *roce, RoceFault fault,
                            const RoceBurst *packet)
{
    const RoceFaultConfig *config = &roce->config->faults;

    if (roce_fault_dice(config, fault) >= config->rates[fault] * 0x1p32) {
        return false;
    }
    trace_roce_fault(roce_fault_names[fault], packet->dest_qpn, packet->psn);
    roce_count(roce, RDMA_COUNT_INJECTED_DROP + fault, 1);
    return true;
}

static void roce_fault_deliver(Roce *roce, const RoceBurst *packet)
{
    RoceEnds ends = roce_ends_of_burst(packet);
    RoceTxQueue *queue = roce_links_queue_to(&roce->links, &ends);

    /* The port may have gone down while the packet was held. */
    if (!roce_port_is_up(&roce->links.port)) {
        roce_drop(roce_dev(roce), RDMA_COUNT_DROP_LINK, packet);
        return;
    }
    /* On a link without an ICRC, lose the packet that one would have caught. */
    if (!packet->corruption || queue->has_icrc) {
        queue->send(queue, packet, RDMA_MTU_MAX);
    }
}

static RoceHeld *roce_fault_hold(RoceFaults *faults, const RoceBurst *packet,
                                 int64_t ns)
{
    RoceHeld *held = g_malloc(sizeof(*held) + packet->length);

    /* Earlier READ responses must not be read later than this copy is. */
    if (packet->kind == ROCE_READ_RESPONSE) {
        rdma_mem_release(roce_dev(faults->roce), packet->holder);
    }
    held->due_ns = roce_now() + ns;
    held->iov = (struct iovec) { held->payload, packet->length };
    roce_burst_copy_payload(packet, held->payload);
    held->packet = *packet;
    held->packet.iov = &held->iov;
    held->packet.holder = NULL;
    held->packet.iov_count = 1;
    held->packet.iov_offset = 0;
    timer_mod_anticipate(faults->timer, held->due_ns);
    return held;
}

static void roce_fault_let_go(Roce *roce, RoceHeld *held)
{
    if (held) {
        roce_fault_deliver(roce, &held->packet);
        g_free(held);
    }
}

static int roce_held_compare(const void *a, const void *b, void *unused)
{
    /* Of two that are due together, the one that was held first stays first. */
    return ((const RoceHeld *)a)->due_ns <= ((const RoceHeld *)b)->due_ns ? -1
                                                                          : 1;
}

static void roce_fault_delay(RoceFaults *faults, const RoceBurst *packet,
                             uint32_t delay_us)
{
    RoceHeld *held = roce_fault_hold(faults, packet,
                                     (int64_t)delay_us * SCALE_US);

    g_queue_insert_sorted(&faults->delayed, held, roce_held_compare, NULL);
}

/* Returns whether an aimed fault has taken the packet. */
static bool roce_fault_aimed(RoceFaults *faults, const RoceBurst *packet,
                             bool is_repeat)
{
    const RdmaFaultInfo *aim = roce_aim_at_sent(faults->roce, packet,
                                                is_repeat);

    if (!aim) {
        return false;
    }
    /* With no room to hold it, the packet is lost, as in a switch's queue. */
    if (aim->action == RDMA_FAULT_DELAY && faults->delayed.length < MAX_HELD) {
        roce_count(faults->roce, RDMA_COUNT_INJECTED_DELAY, 1);
        roce_fault_delay(faults, packet, aim->delay_us);
    } else {
        roce_count(faults->roce, RDMA_COUNT_INJECTED_DROP, 1);
    }
    return true;
}

static void roce_fault_by_chance(RoceFaults *faults, RoceBurst *packet)
{
    Roce *roce = faults->roce;
    RoceFaultConfig *config = &roce->config->faults;

    config->packets++;
    if (roce_fault_roll(roce, ROCE_FAULT_DROP, packet)) {
        return;
    }
    /* A switch marks only the packets whose sender says that it will react. */
    if (packet->route.traffic_class & ROCE_ECN_BITS &&
        roce_fault_roll(roce, ROCE_FAULT_ECN, packet)) {
        packet->route.traffic_class |= ROCE_ECN_CONGESTED;
    }
    if (roce_fault_roll(roce, ROCE_FAULT_DUPLICATE, packet)) {
        roce_fault_deliver(roce, packet);
    }
    if (roce_fault_roll(roce, ROCE_FAULT_CORRUPT, packet)) {
        packet->corruption = roce_fault_dice(config, ROCE_FAULTS) ?: 1;
    }
    if (faults->delayed.length < MAX_HELD &&
        roce_fault_roll(roce, ROCE_FAULT_DELAY, packet)) {
        roce_fault_delay(faults, packet, config->delay_us);
    } else if (!faults->reordered &&
               roce_fault_roll(roce, ROCE_FAULT_REORDER, packet)) {
        faults->reordered = roce_fault_hold(faults, packet, REORDER_NS);
    } else {
        roce_fault_deliver(roce, packet);
        roce_fault_let_go(roce, g_steal_pointer(&faults->reordered));
    }
}

void roce_faults_send(RoceFaults *faults, const RoceBurst *burst, uint32_t mtu)
{
    for (uint32_t i = 0; i < burst->packets; i++) {
        RoceBurst packet = roce_burst_part(burst, i, 1, mtu);

        if (!roce_fault_aimed(faults, &packet, i < burst->repeats)) {
            roce_fault_by_chance(faults, &packet);
        }
    }
}

static bool roce_fault_is_due(const RoceHeld *held)
{
    return held && held->due_ns <= roce_now();
}

static void roce_fault_set_timer(RoceFaults *faults, const RoceHeld *held)
{
    if (held) {
        timer_mod_anticipate(faults->timer, held->due_ns);
    }
}

/* Send the held packets whose time has come. */
void roce_faults_release(RoceFaults *faults)
{
    if (!faults->reordered && !faults->delayed.length) {
        return;
    }
    if (roce_fault_is_due(faults->reordered)) {
        roce_fault_let_go(faults->roce, g_steal_pointer(&faults->reordered));
    }
    while (roce_fault_is_due(g_queue_peek_head(&faults->delayed))) {
        roce_fault_let_go(faults->roce, g_queue_pop_head(&faults->delayed));
    }
    roce_fault_set_timer(faults, faults->reordered);
    roce_fault_set_timer(faults, g_queue_peek_head(&faults->delayed));
}

static void roce_faults_timer(void *opaque)
{
    rdma_device_wake(opaque);
}

RoceFaults *roce_faults_new(Roce *roce)
{
    RoceFaults *faults = g_new0(RoceFaults, 1);

    faults->roce = roce;
    faults->timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, roce_faults_timer,
                                 roce_dev(roce));
    return faults;
}

void roce_faults_free(RoceFaults *faults)
{
    g_queue_clear_full(&faults->delayed, g_free);
    g_free(faults->reordered);
    timer_free(faults->timer);
    g_free(faults);
}
