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

/* Returns where the record at that index lies. */
static inline void *roce_channel_at(const RoceChannel *channel, uint32_t index)
{
    return channel->ring + index % ROCE_LOCAL_RING;
}

typedef struct RoceSignal {
    uint8_t byte;
    int fd;                     /* -1 unless a file has come with it */
} RoceSignal;

typedef struct RoceBorrower RoceBorrower;
typedef struct RoceInbound RoceInbound;
typedef struct RoceLender RoceLender;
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
    RAMBlockNotifier ram_notifier;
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
bool roce_channel_take_signal(RoceChannel *channel, RoceSignal *signal);
bool roce_channel_send_file(RoceChannel *channel, const void *bytes,
                            size_t size, int fd);
void roce_channel_hang_up(RoceChannel *channel);
void roce_channel_close(RoceChannel *channel);
/* Returns 0 for a file that is not safe to map. */
uint64_t roce_file_safe_size(int fd);

/* local-lend.c */
RoceLender *roce_lender_new(RdmaDevice *dev, RoceChannel *channel);
void roce_lender_free(RoceLender *lender);
/* Call this before each record, so that none overwrites a loan in force. */
void roce_lender_settle(RoceLender *lender);
/* Write the channel's next record as a loan, if that can be done. */
bool roce_lender_lend(RoceLender *lender, const RoceBurst *burst,
                      bool has_room);
void roce_lender_recall(RoceLender *lender, const void *user);
bool roce_lender_knows_ram(RoceLender *lender, const void *host);
/* Returns why payloads are copied twice, or NULL if they need not be. */
char *roce_lender_obstacle(RoceLender *lender);

/* local-borrow.c */
RoceBorrower *roce_borrower_new(RoceChannel *channel);
void roce_borrower_free(RoceBorrower *borrower);
void roce_borrower_map(RoceBorrower *borrower, uint8_t number, int fd);
/* Point the burst at the ranges that are named. False if they are rubbish. */
bool roce_borrower_read_terms(RoceBorrower *borrower,
                              const RoceLoanTerms *terms, RoceBurst *burst);

/* local-send.c */
RoceTxQueue *roce_outbound_route(RoceLocal *local, const RdmaGid *dgid,
                                 MACAddr dmac);
bool roce_outbound_explain(RoceLocal *local, const RoceEnds *ends,
                           RdmaPathInfo *path);
void roce_outbound_recall_all(RoceLocal *local, const void *user);
void roce_outbound_forget_ram(RoceLocal *local, const void *host);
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
