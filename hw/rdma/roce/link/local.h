/*
 * The local link: what its files share
 *
 * The files are listed from the bottom up, and local.c is above them all.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_LOCAL_H
#define HW_RDMA_ROCE_LOCAL_H

#include "link.h"
#include "local-abi.h"

#define ROCE_LOCAL_MAX_PEERS 256

/* One direction between two devices: a socket, and a ring in shared memory */
typedef struct RoceChannel {
    int socket;
    RoceLocalIndices *indices;  /* NULL until there is a ring */
    uint8_t *ring;              /* mapped twice over, so that no record wraps */
    uint32_t own_index;         /* the index that we publish */
} RoceChannel;

typedef struct RoceInbound RoceInbound;
typedef struct RoceOutbound RoceOutbound;

typedef struct RoceLocal {
    RoceLink link;
    RoceLinks *links;
    int dir;
    int lock;                   /* the file by which we hold our MAC there */
    int listener;               /* -1 while we are not published */
    MACAddr mac;
    QLIST_HEAD(, RoceOutbound) outbound;
    QTAILQ_HEAD(, RoceInbound) inbound;
    unsigned num_outbound;
    unsigned num_inbound;
} RoceLocal;

/* local-dir.c */
int roce_local_dir_open(const char *path, Error **errp);
bool roce_local_listen(RoceLocal *local, Error **errp);
void roce_local_stop_listening(RoceLocal *local);
int roce_local_connect(RoceLocal *local, MACAddr mac);

/* local-channel.c */
bool roce_channel_offer(RoceChannel *channel);
const char *roce_channel_accept(RoceChannel *channel);
void roce_channel_signal(RoceChannel *channel);
bool roce_channel_take_signals(RoceChannel *channel);
void roce_channel_hang_up(RoceChannel *channel);
void roce_channel_close(RoceChannel *channel);

/* local-send.c */
RoceTxQueue *roce_outbound_route(RoceLocal *local, const RdmaGid *dgid,
                                 MACAddr dmac);
bool roce_outbound_is_connected(RoceLocal *local, const RdmaGid *dgid,
                                MACAddr dmac);
void roce_outbound_check_room(RoceLocal *local);
void roce_outbound_publish_all(RoceLocal *local);
void roce_outbound_describe(RoceLocal *local, RdmaLinkInfoList **list);
void roce_outbound_close_all(RoceLocal *local);

/* local-receive.c */
void roce_inbound_add(RoceLocal *local, int socket);
void roce_inbound_show_gids_to_all(RoceLocal *local);
bool roce_inbound_run_all(RoceLocal *local);
void roce_inbound_close_all(RoceLocal *local);

#endif
