/*
 * The local link: channels to peers
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "local.h"

/* How soon to look again for a peer that was not there */
#define RETRY_NS (100 * SCALE_MS)

/*
 * A link has room while it can take the largest burst, and some ACKs besides.
 */
#define ROOM (ROCE_MAX_BURST + 16 * KiB)

/* The peer is shown our records when they add up to this, or the turn ends. */
#define BATCH_BYTES (8 * KiB)

struct RoceOutbound {
    RoceTxQueue queue;
    RoceChannel channel;
    MACAddr mac;
    uint32_t head;      /* the receiver's index, as last seen */
    uint32_t tail;      /* our own index, as last published */
    bool all_end_in_completion; /* the records after `tail` do */
    int64_t retry_ns;   /* when to try again to connect */
    QLIST_ENTRY(RoceOutbound) next;
};

/* A head that makes no sense leaves no room, and so stalls this link alone. */
static bool roce_outbound_find_room(RoceOutbound *out, uint32_t bytes)
{
    RoceChannel *channel = &out->channel;

    if (channel->own_index - out->head > ROCE_LOCAL_RING - bytes) {
        /* Pairs with the receiver's release, after it has read a record. */
        out->head = qatomic_load_acquire(&channel->indices->head);
    }
    return channel->own_index - out->head <= ROCE_LOCAL_RING - bytes;
}

static void roce_outbound_update_full(RoceOutbound *out)
{
    bool full = !roce_outbound_find_room(out, ROOM);

    /* While our guest polls, each of its turns looks for room anyway. */
    if (full) {
        rdma_wake_keep_looking(out->queue.links->dev);
    }
    if (full && rdma_wake_state(out->queue.links->dev) != RDMA_WAKE_POLLING) {
        qatomic_set(&out->channel.indices->wants_room, true);
        smp_mb();   /* pairs with roce_inbound_offer_room() */
        full = !roce_outbound_find_room(out, ROOM);
    }
    if (full != out->queue.full) {
        roce_tx_queue_set_full(&out->queue, full);
    }
}

static void roce_outbound_publish(RoceOutbound *out)
{
    RoceChannel *channel = &out->channel;
    uint32_t state;

    out->tail = channel->own_index;
    qatomic_store_release(&channel->indices->tail, out->tail);
    smp_mb();   /* pairs with roce_inbound_publish_state() */
    state = qatomic_read(&channel->indices->receiver);
    if (rdma_wake_needs_signal(state, out->all_end_in_completion)) {
        /*
         * Mark the peer as needing no more signals, until it writes its real
         * state again.
         */
        qatomic_set(&channel->indices->receiver, RDMA_WAKE_LINGERING);
        roce_channel_signal(channel);
    }
    out->all_end_in_completion = true;
}

static void roce_outbound_send(RoceTxQueue *queue, const RoceBurst *burst,
                               uint32_t mtu)
{
    RoceOutbound *out = container_of(queue, RoceOutbound, queue);
    RoceChannel *channel = &out->channel;
    uint8_t *at = channel->ring + channel->own_index % ROCE_LOCAL_RING;
    uint32_t size = roce_record_size(burst->length);
    bool peer_can_read =
        !burst->unreliable || qatomic_read(&channel->indices->knows_uc);

    if (!peer_can_read || !roce_outbound_find_room(out, size)) {
        roce_drop(queue->links->dev, RDMA_COUNT_DROP_LINK, burst);
        return;
    }
    roce_record_write((RoceRecord *)at, burst);
    channel->own_index += size;
    out->all_end_in_completion &= roce_ends_in_completion(burst->kind);
    if (channel->own_index - out->tail >= BATCH_BYTES) {
        roce_outbound_publish(out);
    }
    roce_outbound_update_full(out);
}

static void roce_outbound_disconnect(RoceOutbound *out)
{
    trace_roce_local_peer(rdma_mac_text(out->mac).text, false);
    roce_channel_close(&out->channel);
    roce_tx_queue_set_full(&out->queue, false);
    out->retry_ns = roce_now() + RETRY_NS;
}

static void roce_outbound_signalled(void *opaque)
{
    RoceOutbound *out = opaque;

    if (roce_channel_take_signals(&out->channel)) {
        roce_outbound_update_full(out);
    } else {
        roce_outbound_disconnect(out);
    }
}

static void roce_outbound_connect(RoceLocal *local, RoceOutbound *out)
{
    RoceChannel *channel = &out->channel;

    out->head = 0;
    out->tail = 0;
    out->all_end_in_completion = true;
    channel->socket = roce_local_connect(local, out->mac);
    if (channel->socket < 0 || !roce_channel_offer(channel)) {
        roce_outbound_disconnect(out);
        return;
    }
    trace_roce_local_peer(rdma_mac_text(out->mac).text, true);
    qemu_set_fd_handler(channel->socket, roce_outbound_signalled, NULL, out);
}

/*
 * Find or make the entry for a MAC. At the limit of peers, it takes the place
 * of one that is not connected.
 */
static RoceOutbound *roce_outbound_for(RoceLocal *local, MACAddr mac)
{
    RoceOutbound *out, *spare = NULL;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (!memcmp(&out->mac, &mac, sizeof(mac))) {
            return out;
        }
        if (!out->channel.indices) {
            spare = out;
        }
    }
    if (local->num_outbound < ROCE_LOCAL_MAX_PEERS) {
        spare = g_new0(RoceOutbound, 1);
        spare->channel.socket = -1;
        roce_tx_queue_init(&spare->queue, local->links, roce_outbound_send);
        QLIST_INSERT_HEAD(&local->outbound, spare, next);
        local->num_outbound++;
    }
    if (spare) {
        spare->mac = mac;
        spare->retry_ns = 0;
    }
    return spare;
}

static bool roce_outbound_reaches(RoceOutbound *out, const RdmaGid *dgid)
{
    if (!out->channel.indices) {
        return false;
    }
    for (int i = 0; i < RDMA_MAX_GIDS; i++) {
        if (IN6_ARE_ADDR_EQUAL(&out->channel.indices->gids[i], dgid)) {
            smp_rmb();  /* pairs with the receiver's, after it sets knows_uc */
            return true;
        }
    }
    return false;
}

RoceTxQueue *roce_outbound_route(RoceLocal *local, const RdmaGid *dgid,
                                 MACAddr dmac)
{
    RoceOutbound *out = roce_outbound_for(local, dmac);

    if (!out) {
        return NULL;
    }
    if (!out->channel.indices && roce_now() >= out->retry_ns) {
        roce_outbound_connect(local, out);
    }
    return roce_outbound_reaches(out, dgid) ? &out->queue : NULL;
}

/* Unlike roce_outbound_route(), this does not try to connect. */
bool roce_outbound_is_connected(RoceLocal *local, const RdmaGid *dgid,
                                MACAddr dmac)
{
    RoceOutbound *out;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (!memcmp(&out->mac, &dmac, sizeof(dmac))) {
            return roce_outbound_reaches(out, dgid);
        }
    }
    return false;
}

void roce_outbound_check_room(RoceLocal *local)
{
    RoceOutbound *out;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (out->queue.full) {
            roce_outbound_update_full(out);
        }
    }
}

void roce_outbound_publish_all(RoceLocal *local)
{
    RoceOutbound *out;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (out->channel.indices && out->tail != out->channel.own_index) {
            roce_outbound_publish(out);
        }
    }
}

void roce_outbound_describe(RoceLocal *local, RdmaLinkInfoList **list)
{
    RoceOutbound *out;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (out->channel.indices) {
            rdma_link_describe(list, RDMA_LINK_LOCAL,
                               rdma_mac_text(out->mac).text,
                               !out->queue.stalled &&
                               roce_port_is_up(&local->links->port));
        }
    }
}

void roce_outbound_close_all(RoceLocal *local)
{
    RoceOutbound *out;

    while ((out = QLIST_FIRST(&local->outbound))) {
        QLIST_REMOVE(out, next);
        roce_channel_close(&out->channel);
        roce_tx_queue_finalize(&out->queue);
        g_free(out);
    }
    local->num_outbound = 0;
}
