/*
 * The local link: channels to peers
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "qemu/main-loop.h"
#include "local.h"

/* How soon to look again for a peer that was not there */
#define RETRY_NS (100 * SCALE_MS)

/* A link has room while it can take the largest burst, and then some ACKs. */
#define ROOM (ROCE_MAX_BURST + 16 * KiB)

struct RoceOutbound {
    RoceLink link;
    RoceChannel channel;
    MACAddr mac;
    uint32_t head;      /* as last seen */
    int64_t retry_ns;
    QLIST_ENTRY(RoceOutbound) next;
};

/* A head that makes no sense leaves no room, and so stalls this link alone. */
static bool roce_outbound_find_room(RoceOutbound *out, uint32_t bytes)
{
    RoceChannel *channel = &out->channel;

    if (channel->own - out->head > ROCE_LOCAL_RING - bytes) {
        /* Pairs with the receiver's release, after it has read a record. */
        out->head = qatomic_load_acquire(&channel->indices->head);
    }
    return channel->own - out->head <= ROCE_LOCAL_RING - bytes;
}

static void roce_outbound_update_full(RoceOutbound *out)
{
    bool full = !roce_outbound_find_room(out, ROOM);

    if (full && !roce_dev(out->link.roce)->guest_spins) {
        qatomic_set(&out->channel.indices->wants_room, true);
        smp_mb();   /* pairs with roce_inbound_offer_room() */
        full = !roce_outbound_find_room(out, ROOM);
    }
    if (full != out->link.full) {
        roce_link_set_full(&out->link, full);
    }
}

static void roce_outbound_wake_peer(RoceChannel *channel, RoceKind kind)
{
    bool unseen = kind != ROCE_SEND && kind != ROCE_DATAGRAM &&
                  !roce_is_response(kind);
    uint32_t receiver;

    smp_mb();   /* pairs with roce_inbound_rest() */
    receiver = qatomic_read(&channel->indices->receiver);
    if (receiver == ROCE_LOCAL_ASLEEP ||
        (receiver == ROCE_LOCAL_POLLING && unseen)) {
        qatomic_set(&channel->indices->receiver, ROCE_LOCAL_AWAKE);
        roce_channel_signal(channel);
    }
}

static void roce_outbound_send(RoceLink *link, const RoceBurst *burst,
                               uint32_t mtu)
{
    RoceOutbound *out = container_of(link, RoceOutbound, link);
    RoceChannel *channel = &out->channel;
    uint8_t *at = channel->ring + channel->own % ROCE_LOCAL_RING;
    uint32_t size = roce_local_record_size(burst->length);
    RoceLocalRecord *record = (RoceLocalRecord *)at;

    if (!roce_outbound_find_room(out, size)) {
        roce_drop(link->roce, RDMA_DROP_LINK, burst);
        return;
    }
    record->packets = burst->packets;
    record->length = burst->length;
    record->route = burst->route;
    roce_headers_write(burst, record->headers);
    iov_to_buf(burst->iov, burst->iov_count, burst->iov_offset, record + 1,
               burst->length);
    channel->own += size;
    qatomic_store_release(&channel->indices->tail, channel->own);
    roce_outbound_wake_peer(channel, burst->kind);
    roce_outbound_update_full(out);
}

static void roce_outbound_disconnect(RoceOutbound *out)
{
    trace_roce_local_peer(rdma_mac_text(out->mac).text, false);
    roce_channel_close(&out->channel);
    roce_link_set_full(&out->link, false);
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
    channel->socket = roce_local_connect(local, out->mac);
    if (channel->socket < 0 || !roce_channel_offer(channel)) {
        roce_outbound_disconnect(out);
        return;
    }
    trace_roce_local_peer(rdma_mac_text(out->mac).text, true);
    qemu_set_fd_handler(channel->socket, roce_outbound_signalled, NULL, out);
}

/* At the limit, take the place of a peer that was not there. */
static RoceOutbound *roce_outbound_for(RoceLocal *local, MACAddr mac)
{
    RoceOutbound *out, *spare = NULL;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (!memcmp(&out->mac, &mac, sizeof(mac))) {
            return out;
        }
        spare = out->channel.indices ? spare : out;
    }
    if (local->num_outbound < ROCE_LOCAL_MAX_PEERS) {
        spare = g_new0(RoceOutbound, 1);
        spare->channel.socket = -1;
        roce_link_init(&spare->link, local->roce, roce_outbound_send);
        QLIST_INSERT_HEAD(&local->outbound, spare, next);
        local->num_outbound++;
    }
    if (spare) {
        spare->mac = mac;
        spare->retry_ns = 0;
    }
    return spare;
}

RoceLink *roce_local_link(RoceLocal *local, const RdmaGid *dgid, MACAddr dmac)
{
    RoceOutbound *out = local->listener < 0 ? NULL
                                            : roce_outbound_for(local, dmac);

    if (out && !out->channel.indices && roce_now() >= out->retry_ns) {
        roce_outbound_connect(local, out);
    }
    for (int i = 0; out && out->channel.indices && i < RDMA_MAX_GIDS; i++) {
        if (IN6_ARE_ADDR_EQUAL(&out->channel.indices->gids[i], dgid)) {
            return &out->link;
        }
    }
    return NULL;
}

void roce_outbound_check_room(RoceLocal *local)
{
    RoceOutbound *out;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (out->link.full) {
            roce_outbound_update_full(out);
        }
    }
}

void roce_local_describe(RoceLocal *local, RdmaLinkInfoList **list)
{
    RoceOutbound *out;

    QLIST_FOREACH(out, &local->outbound, next) {
        if (out->channel.indices) {
            rdma_link_describe(list, "local", rdma_mac_text(out->mac).text,
                               !out->link.stalled &&
                               roce_port_is_up(local->roce));
        }
    }
}

void roce_outbound_close_all(RoceLocal *local)
{
    RoceOutbound *out;

    while ((out = QLIST_FIRST(&local->outbound))) {
        QLIST_REMOVE(out, next);
        roce_channel_close(&out->channel);
        roce_link_finalize(&out->link);
        g_free(out);
    }
    local->num_outbound = 0;
}
