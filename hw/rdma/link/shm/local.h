/*
 * The local link: bursts between QEMUs on one host, through shared memory
 *
 * Devices find each other in local-dir, and each direction has a ring. With
 * local-direct, a record may lend guest RAM in place of holding a payload.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_SHM_H
#define HW_RDMA_ROCE_SHM_H

#include "../link.h"
#include "abi.h"

#define ROCE_SHM_MAX_PEERS 256

/* One direction between two devices: a socket, and a ring in shared memory */
typedef struct RoceChannel {
    int socket;
    RoceShmIndices *indices;    /* NULL until there is a ring */
    uint8_t *ring;              /* mapped twice over, so that no record wraps */
    uint32_t own_index;         /* the index that we publish */
} RoceChannel;

/* Returns where the record at that index lies. */
static inline void *roce_channel_at(const RoceChannel *channel, uint32_t index)
{
    return channel->ring + index % ROCE_SHM_RING;
}

typedef struct RoceChannelSignal {
    uint8_t byte;
    int fd;                     /* -1 unless a file came with the byte */
} RoceChannelSignal;

typedef struct RoceBorrower RoceBorrower;
typedef struct RoceFiles RoceFiles;
typedef struct RoceInbound RoceInbound;
typedef struct RoceLender RoceLender;
typedef struct RoceOutbound RoceOutbound;

typedef struct RoceShm {
    RoceLink link;
    RoceLinks *links;
    const char *dir_path;
    bool is_direct;             /* local-direct=on */
    int dir;
    int lock;                   /* the file by which we hold our MAC in `dir` */
    int listener;               /* -1 while we are not published */
    QEMUTimer *resume_timer;    /* after we have run out of descriptors */
    MACAddr mac;
    QLIST_HEAD(, RoceOutbound) outbound;
    QTAILQ_HEAD(, RoceInbound) inbound;
    unsigned num_outbound;
    unsigned num_inbound;
    RAMBlockNotifier ram_notifier;
} RoceShm;

static inline RoceShm *roce_shm_of(RoceLink *link)
{
    return container_of(link, RoceShm, link);
}

/* dir.c */
int roce_shm_dir_open(const char *path, Error **errp);
bool roce_shm_listen(RoceShm *shm, Error **errp);
void roce_shm_stop_listening(RoceShm *shm);
int roce_shm_connect(RoceShm *shm, MACAddr mac);

/* channel.c */
bool roce_channel_offer(RoceChannel *channel);
const char *roce_channel_accept(RoceChannel *channel);
void roce_channel_signal(RoceChannel *channel);
bool roce_channel_take_signal(RoceChannel *channel, RoceChannelSignal *signal);
bool roce_channel_send_file(RoceChannel *channel, const void *bytes,
                            size_t size, int fd);
void roce_channel_hang_up(RoceChannel *channel);
void roce_channel_close(RoceChannel *channel);
/* Returns 0 for a file that is not safe to map, or lacks one of the seals. */
uint64_t roce_file_safe_size(int fd, int more_seals);

/* files.c. The caller frees the files with g_free(). */
RoceFiles *roce_files_new(RdmaDevice *dev, RoceChannel *channel);
bool roce_files_are_usable(RoceFiles *files);
bool roce_files_have(RoceFiles *files, const void *hva);
bool roce_files_locate(RoceFiles *files, const struct iovec *memory,
                       RoceLoanRange *range);
/* Returns why payloads are copied twice, or NULL if they need not be. */
char *roce_files_obstacle(RoceFiles *files);

/* lend.c */
RoceLender *roce_lender_new(RdmaDevice *dev, RoceChannel *channel,
                            RoceFiles *files);
void roce_lender_free(RoceLender *lender);
/* Call this before each record, or an old loan would one day look unread. */
void roce_lender_settle(RoceLender *lender);
/*
 * Write the next record as a loan, if the ring has room for one and the burst
 * can be lent. After false, the caller copies the payload, and any loans that
 * must be read before that copy have been recalled.
 */
bool roce_lender_lend(RoceLender *lender, const RoceBurst *burst,
                      bool has_room);

/* copy.c */
typedef struct RoceBorrowed {
    RdmaCopier copier;
    const uint32_t *is_recalled;
    const uint8_t *copy;        /* where the payload is after a recall */
} RoceBorrowed;

void roce_borrowed_store(const RdmaCopier *copier, uint8_t *to,
                         const uint8_t *from, size_t len, size_t offset);

/* borrow.c */
RoceBorrower *roce_borrower_new(RoceChannel *channel);
void roce_borrower_free(RoceBorrower *borrower);
void roce_borrower_map(RoceBorrower *borrower, uint8_t number, int fd);
/* Point the burst at the ranges that are named. False if malformed. */
bool roce_borrower_read_terms(RoceBorrower *borrower,
                              const RoceLoanTerms *terms, RoceBurst *burst);

/* send.c */
RoceTxQueue *roce_outbound_route(RoceShm *shm, const RdmaGid *dgid,
                                 MACAddr dmac);
bool roce_outbound_explain(RoceLink *link, const RoceEnds *ends,
                           RdmaPathInfo *path);
void roce_outbound_forget_ram(RoceShm *shm, const void *hva);
void roce_outbound_check_room(RoceShm *shm);
void roce_outbound_publish_all(RoceLink *link);
void roce_outbound_describe(RoceLink *link, RdmaLinkInfoList **list);
void roce_outbound_close_all(RoceShm *shm);

/* receive.c */
void roce_inbound_add(RoceShm *shm, int socket);
void roce_inbound_show_gids_to_all(RoceLink *link);
bool roce_inbound_run_all(RoceShm *shm);
void roce_inbound_close_all(RoceShm *shm);

#endif
