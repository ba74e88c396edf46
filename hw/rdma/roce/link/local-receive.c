/*
 * The local link: channels from peers, which are trusted no more than the wire
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "local.h"

struct RoceInbound {
    RoceLocal *local;
    RoceChannel channel;
    QTAILQ_ENTRY(RoceInbound) next;
};

static void roce_inbound_free(RoceInbound *in)
{
    QTAILQ_REMOVE(&in->local->inbound, in, next);
    in->local->num_inbound--;
    roce_channel_close(&in->channel);
    g_free(in);
}

static void roce_inbound_refuse(RoceInbound *in, const char *why)
{
    trace_roce_local_refuse(why);
    roce_count(in->local->roce, RDMA_DROP_MALFORMED, 1);
    roce_inbound_free(in);
}

static void roce_inbound_show_gids(RoceInbound *in)
{
    RoceLocalIndices *indices = in->channel.indices;

    if (indices) {
        memcpy(indices->gids, roce_dev(in->local->roce)->gids,
               sizeof(indices->gids));
    }
}

void roce_local_show_gids(RoceLocal *local)
{
    RoceInbound *in;

    QTAILQ_FOREACH(in, &local->inbound, next) {
        roce_inbound_show_gids(in);
    }
}

static void roce_inbound_signalled(void *opaque)
{
    RoceInbound *in = opaque;

    if (!in->channel.indices) {
        const char *reason = roce_channel_accept(&in->channel);

        if (reason) {
            roce_inbound_refuse(in, reason);
            return;
        }
        roce_inbound_show_gids(in);
    } else if (!roce_channel_take_signals(&in->channel)) {
        /* Its last records still count. */
        roce_channel_hang_up(&in->channel);
    }
    rdma_device_wake(roce_dev(in->local->roce));
}

void roce_inbound_add(RoceLocal *local, int socket)
{
    RoceInbound *in;

    if (local->num_inbound == ROCE_LOCAL_MAX_PEERS) {
        trace_roce_local_refuse("too many peers");
        close(socket);
        return;
    }
    in = g_new(RoceInbound, 1);
    *in = (RoceInbound) { .local = local, .channel.socket = socket };
    QTAILQ_INSERT_TAIL(&local->inbound, in, next);
    local->num_inbound++;
    qemu_set_fd_handler(socket, roce_inbound_signalled, NULL, in);
}

void roce_inbound_close_all(RoceLocal *local)
{
    while (local->num_inbound) {
        roce_inbound_free(QTAILQ_FIRST(&local->inbound));
    }
}

/* Pairs with the sender's release, after it has written a record. */
static uint32_t roce_inbound_unread(RoceChannel *channel)
{
    return qatomic_load_acquire(&channel->indices->tail) - channel->own;
}

/* False if the record is rubbish. */
static bool roce_inbound_take(RoceInbound *in, uint32_t unread)
{
    Roce *roce = in->local->roce;
    RoceChannel *channel = &in->channel;
    uint8_t *at = channel->ring + channel->own % ROCE_LOCAL_RING;
    /* volatile, so that it is read once: the peer can change it. */
    RoceLocalRecord record = *(volatile RoceLocalRecord *)at;
    struct iovec payload = { at + sizeof(record), record.length };
    RoceBurst burst = {
        .route = record.route,
        .packets = record.packets,
        .length = record.length,
        .iov = &payload,
        .iov_count = 1,
    };
    uint32_t padding;

    if (unread > ROCE_LOCAL_RING || record.length > ROCE_MAX_BURST ||
        roce_local_record_size(record.length) > unread || !record.packets ||
        record.packets > roce_packets_for(record.length, RDMA_MTU_MIN) ||
        !roce_headers_read(&burst, record.headers, sizeof(record.headers),
                           &padding)) {
        return false;
    }
    roce_spend(roce, burst.length);
    if (!rdma_gid_is_bound(roce_dev(roce), &burst.route.dgid)) {
        roce_drop(roce, RDMA_DROP_LINK, &burst);
    } else {
        roce_receive(roce, &burst);
    }
    channel->own += roce_local_record_size(record.length);
    qatomic_store_release(&channel->indices->head, channel->own);
    return true;
}

/* Half a ring at a time, so that the sender is seldom woken. */
static void roce_inbound_offer_room(RoceChannel *channel)
{
    smp_mb();   /* pairs with roce_outbound_update_full() */
    if (qatomic_read(&channel->indices->wants_room) &&
        roce_inbound_unread(channel) <= ROCE_LOCAL_RING / 2) {
        qatomic_set(&channel->indices->wants_room, false);
        roce_channel_signal(channel);
    }
}

/* Tell the sender when to wake us. False if there is more to read after all. */
static bool roce_inbound_rest(RoceInbound *in)
{
    RoceChannel *channel = &in->channel;
    RdmaDevice *dev = roce_dev(in->local->roce);
    uint32_t state = dev->guest_spins ? ROCE_LOCAL_POLLING :
                     dev->lingers_until_ns ? ROCE_LOCAL_AWAKE
                                           : ROCE_LOCAL_ASLEEP;

    if (qatomic_read(&channel->indices->receiver) != state) {
        qatomic_set(&channel->indices->receiver, state);
        smp_mb();   /* pairs with roce_outbound_wake_peer() */
    }
    return !roce_inbound_unread(channel);
}

/* Whether it has more. */
static bool roce_inbound_run(RoceInbound *in)
{
    RoceChannel *channel = &in->channel;
    uint32_t start = channel->own;
    uint32_t unread;

    while ((unread = roce_inbound_unread(channel)) &&
           roce_has_budget(in->local->roce)) {
        if (!roce_inbound_take(in, unread)) {
            roce_inbound_refuse(in, "rubbish in the ring");
            return false;
        }
    }
    if (channel->own != start) {
        roce_inbound_offer_room(channel);
    }
    if (!unread && channel->socket < 0) {
        roce_inbound_free(in);
        return false;
    }
    return unread || !roce_inbound_rest(in);
}

bool roce_local_run(RoceLocal *local)
{
    RoceInbound *in, *next;
    bool more = false;

    QTAILQ_FOREACH_SAFE(in, &local->inbound, next, next) {
        more |= in->channel.indices && roce_inbound_run(in);
    }
    /* The first may have had the whole budget, so let another lead. */
    if (more && local->num_inbound > 1) {
        in = QTAILQ_FIRST(&local->inbound);
        QTAILQ_REMOVE(&local->inbound, in, next);
        QTAILQ_INSERT_TAIL(&local->inbound, in, next);
    }
    roce_outbound_check_room(local);
    return more;
}
