/*
 * The resource manager, as a guest interface (a frontend) sees it
 *
 * Everything runs under the BQL. A refused call changes nothing.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_RDMA_H
#define HW_RDMA_RDMA_H

#include "hw/rdma/compat.h"
#include "hw/rdma/stream.h"
#include "hw/rdma/types.h"
#include "qapi/qapi-types-rdma.h"
#include "system/dma.h"
#include "system/runstate.h"

typedef struct RdmaBackend RdmaBackend;
typedef struct RdmaDevice RdmaDevice;
typedef struct RdmaQpOps RdmaQpOps;

/* A queue in guest memory. The frontend defines it. */
typedef struct RdmaRing RdmaRing;

/* Objects belong to the guest's kernel, or to a process with another number. */
#define RDMA_OWNER_KERNEL   0
#define RDMA_MAX_OWNERS     512

typedef struct RdmaOwner {
    uint32_t pds;
    uint32_t cqs;
} RdmaOwner;

typedef struct RdmaPd {
    RdmaDevice *dev;
    uint32_t handle;
    uint32_t owner;
    uint32_t users;
    void *backend;
} RdmaPd;

typedef enum RdmaMrType {
    RDMA_MR_USER,
    RDMA_MR_DMA,        /* all of guest memory, by DMA address */
    RDMA_MR_FAST,       /* given its region by a work request */
} RdmaMrType;

typedef struct RdmaMr {
    RdmaPd *pd;
    uint32_t handle;
    uint32_t key;       /* both lkey and rkey */
    uint32_t max_pages;
    RdmaMrType type;
    bool valid;
    RdmaRegion region;
    QSLIST_ENTRY(RdmaMr) same_bucket;
    void *backend;
} RdmaMr;

typedef QSLIST_HEAD(, RdmaMr) RdmaKeyBucket;

typedef enum RdmaArm {
    RDMA_ARM_NONE,
    RDMA_ARM_SOLICITED,
    RDMA_ARM_ANY,
} RdmaArm;

typedef struct RdmaCq {
    RdmaDevice *dev;
    RdmaRing *ring;
    uint32_t handle;
    uint32_t owner;
    uint32_t users;
    uint32_t depth;
    RdmaArm arm;
    bool overrun;
} RdmaCq;

/* A request keeps its slot in the ring until it completes. */
typedef struct RdmaQueue {
    RdmaRing *ring;
    uint32_t depth;
    uint32_t max_sge;
    uint32_t num_fetched;
    QTAILQ_HEAD(, RdmaWr) fetched;
    bool broken;

    /* For a send queue. See inline.c. */
    bool sends;
    uint32_t num_read;      /* how many have ever been fetched; it wraps */
    uint32_t num_examined;  /* of those that are unread */
    uint32_t num_inline;
    QTAILQ_HEAD(, RdmaWr) early;
} RdmaQueue;

typedef struct RdmaSrq {
    RdmaPd *pd;
    uint32_t handle;
    uint32_t users;
    uint32_t limit;
    RdmaQueue rq;
    void *backend;
} RdmaSrq;

typedef struct RdmaQp {
    RdmaPd *pd;
    RdmaCq *send_cq;
    RdmaCq *recv_cq;
    RdmaSrq *srq;
    RdmaQpType type;
    bool signal_all;
    RdmaQueue sq;
    RdmaQueue rq;       /* without a ring if there is an SRQ */

    RdmaDevice *dev;
    uint32_t handle;
    uint32_t qpn;
    RdmaQpAttr attr;
    RdmaWr *current_recv;    /* the receive that a message is arriving in */
    bool draining;
    QTAILQ_ENTRY(RdmaQp) flushing;
    char last_error[96];
    const RdmaQpOps *ops;
    void *backend;
} RdmaQp;

/* The Ethernet function whose addresses and netdev the device shares. */
typedef struct RoceNic {
    NetClientState *nc;
    MACAddr mac;
    MACAddr configured_mac;     /* whatever the guest has made of it since */
    uint32_t mtu;
    bool up;    /* its link is up, and the guest has started it */
} RoceNic;

typedef enum RdmaRingKind {
    RDMA_RING_SEND,
    RDMA_RING_RECV,
    RDMA_RING_CQ,
} RdmaRingKind;

typedef struct RdmaFrontendOps {
    /* How many requests are posted and unread, or -1 if the ring is corrupt. */
    int (*unread)(RdmaRing *ring);
    /*
     * Copy the first unread request, or the one that is `ahead` places behind
     * it. A malformed one gets its error in wr->status.
     */
    void (*read_send)(RdmaQp *qp, uint32_t ahead, RdmaWr *wr);
    void (*read_recv)(RdmaQueue *rq, RdmaWr *wr);
    bool (*is_inline)(RdmaRing *sq, uint32_t ahead);
    /* Count that many more requests as read, or fewer if it is negative. */
    void (*advance)(RdmaRing *ring, int count);
    void (*release_slot)(RdmaRing *ring);
    void (*rewind)(RdmaRing *ring);
    void (*free_ring)(RdmaRing *ring);
    RdmaRingInfo *(*describe_ring)(RdmaRing *ring, RdmaRingKind kind);
    void (*save_ring)(RdmaStream *f, RdmaRing *ring);
    RdmaRing *(*load_ring)(RdmaStream *f, RdmaDevice *dev, RdmaRingKind kind,
                           uint32_t depth, uint32_t max_sge, Error **errp);
    /* False if the CQ has no room. */
    bool (*write_completion)(RdmaCq *cq, RdmaQp *qp, const RdmaWc *wc);
    void (*notify)(RdmaCq *cq);
    void (*event)(RdmaDevice *dev, RdmaEvent event, uint32_t handle);
    /* The last step of a turn, and the only one that may interrupt. */
    void (*end_turn)(RdmaDevice *dev);
    bool (*get_nic)(RdmaDevice *dev, RoceNic *nic);
} RdmaFrontendOps;

typedef struct RdmaTable {
    const char *kind;
    void **objects;
    unsigned long *used;
    uint32_t size;
    uint32_t count;
    uint32_t cursor;
} RdmaTable;

typedef enum RdmaCounter {
    RDMA_COUNT_TX_PACKETS,
    RDMA_COUNT_TX_BYTES,
    RDMA_COUNT_RX_PACKETS,
    RDMA_COUNT_RX_BYTES,
    RDMA_COUNT_RETRANSMISSIONS,
    RDMA_COUNT_TX_NAKS,
    RDMA_COUNT_RX_NAKS,
    RDMA_COUNT_DUPLICATES,
    RDMA_COUNT_GUEST_ERRORS,
    RDMA_DROP_MALFORMED,
    RDMA_DROP_ICRC,
    RDMA_DROP_NO_QP,
    RDMA_DROP_WRONG_PEER,
    RDMA_DROP_PKEY,
    RDMA_DROP_QKEY,
    RDMA_DROP_NO_RECEIVE,
    RDMA_DROP_TOO_LONG,
    RDMA_DROP_SEQUENCE,
    RDMA_DROP_STOPPED,
    RDMA_DROP_LINK,
    RDMA_DROP_EVENT,
    RDMA_INJECTED_DROP,
    RDMA_INJECTED_DUPLICATE,
    RDMA_INJECTED_REORDER,
    RDMA_INJECTED_CORRUPT,
    RDMA_INJECTED_DELAY,
    RDMA_COUNT__MAX,
} RdmaCounter;

extern const char *const rdma_counter_names[RDMA_COUNT__MAX];

/* How often a guest may still make the host say something, in this period */
typedef struct RdmaQuota {
    int64_t ends_ms;
    uint32_t left;
} RdmaQuota;

/* A call of the host counts as this many steps of work. */
#define RDMA_HOST_CALL_STEPS 64

/* A stretch of work under the BQL. See slice.c. */
typedef struct RdmaSlice {
    int64_t ends_ns;    /* 0 until there has been enough work to time */
    uint32_t steps;     /* since the clock was last read */
    bool over;
} RdmaSlice;

struct RdmaDevice {
    /* The frontend sets these before rdma_device_init(). */
    DeviceState *qdev;
    AddressSpace *as;           /* NULL once the device has been removed */
    const RdmaFrontendOps *frontend;
    RdmaBackend *backend;
    RdmaLimits limits;
    const char *port_name;      /* for GID events; optional */

    /* For guests that have one number for a QP's handle and its QPN */
    bool qpn_is_handle;

    RdmaTable pds, mrs, cqs, srqs, qps;
    RdmaOwner owners[RDMA_MAX_OWNERS];
    RdmaKeyBucket *key_buckets;
    uint32_t num_key_buckets;
    uint64_t registered_pages;
    uint32_t fetched_sends;
    uint64_t inline_bytes;
    RdmaGid gids[RDMA_MAX_GIDS];
    uint32_t gids_in_use;       /* none is bound from this index on */
    RdmaGid announced_gids[RDMA_MAX_GIDS];
    RdmaQuota announcements;
    QEMUTimer *announce_timer;
    uint64_t counters[RDMA_COUNT__MAX];
    RdmaQuota log_lines;

    QEMUBH *bh;
    VMChangeStateEntry *vm_state;
    bool vm_running;
    bool resetting;             /* the last driver's objects have yet to go */
    bool running;               /* whether guest memory may be written */
    bool in_turn;
    bool cq_overran;
    RdmaQp *doorbell_qp;               /* whose send doorbell began this turn */
    bool inline_unfinished;     /* see rdma_inline_take_posted() */
    QTAILQ_HEAD(, RdmaQp) flushing;

    RdmaSlice slice;
    bool may_unlock;            /* a vCPU is running a command */
    bool unlocked;              /* and has let go of the BQL in its midst */

    /* A guest that spins on a CQ gives us turns, so nobody need wake us. */
    bool guest_spins;
    bool in_delivery;
    int64_t lingers_until_ns;   /* 0 if it does not */
    uint32_t polls;
    uint32_t main_loop_credit;
    QEMUTimer *spin_timer;
};

/* device.c */
void rdma_device_init(RdmaDevice *dev);
void rdma_device_finalize(RdmaDevice *dev);
bool rdma_device_start(RdmaDevice *dev, Error **errp);
/* Cut the device off from the guest, ahead of rdma_device_finalize(). */
void rdma_device_remove(RdmaDevice *dev);
RdmaPort rdma_device_port(RdmaDevice *dev);
/* The same, for an answer to the guest */
RdmaPort rdma_device_report_port(RdmaDevice *dev);
void rdma_guest_error(RdmaDevice *dev, const char *format, ...)
    G_GNUC_PRINTF(2, 3);
/* The same for an Error, which it frees. */
void rdma_guest_report(RdmaDevice *dev, Error *err, const char *subject, ...)
    G_GNUC_PRINTF(3, 4);

/*
 * turn.c. A frontend brackets each guest access with a turn, at whose end the
 * backend does a bounded amount of work. Outside one, waking asks for a turn.
 */
void rdma_turn_begin(RdmaDevice *dev);
void rdma_turn_end(RdmaDevice *dev);
void rdma_device_wake(RdmaDevice *dev);

/* slice.c. Between two turns, a vCPU lets others have the BQL for a moment. */
void rdma_pause(RdmaDevice *dev);

/* gid.c */
bool rdma_gid_bind(RdmaDevice *dev, uint32_t index, const RdmaGid *gid,
                   Error **errp);
bool rdma_gid_unbind(RdmaDevice *dev, uint32_t index, Error **errp);

/* table.c */
void *rdma_table_get(const RdmaTable *table, uint32_t handle, Error **errp);
void *rdma_table_next(const RdmaTable *table, uint32_t *handle);

/* The body may destroy the object. */
#define RDMA_TABLE_FOREACH(object, table) \
    for (uint32_t at_ = 0; ((object) = rdma_table_next(table, &at_)); at_++)

/* dma.c: to RAM only */
bool rdma_dma_read(RdmaDevice *dev, dma_addr_t addr, void *buf, size_t len);
/* An aligned little-endian word, which the guest may be changing */
bool rdma_dma_read_index(RdmaDevice *dev, dma_addr_t addr, uint32_t *index);
bool rdma_dma_write(RdmaDevice *dev, dma_addr_t addr, const void *buf,
                    size_t len);

/*
 * teardown.c. A guest can abandon an object that it asked for, so destroying a
 * PD, CQ or SRQ destroys whatever still uses it.
 */
void rdma_pd_destroy(RdmaPd *pd);
void rdma_cq_destroy(RdmaCq *cq);
void rdma_srq_destroy(RdmaSrq *srq);
void rdma_device_release_owner(RdmaDevice *dev, uint32_t owner);
/* All DMA stops at once, but the objects may go in later turns. */
void rdma_device_reset(RdmaDevice *dev);
/* Call this before making an object for the next driver. */
void rdma_device_finish_reset(RdmaDevice *dev);

/* A create takes over the rings or pages that it is given if it succeeds. */

/* pd.c */
RdmaPd *rdma_pd_create(RdmaDevice *dev, uint32_t owner, Error **errp);

/* mr.c. A fast MR's region gives only num_pages, its capacity. */
RdmaMr *rdma_mr_create(RdmaPd *pd, RdmaMrType type, const RdmaRegion *region,
                       Error **errp);
void rdma_mr_destroy(RdmaMr *mr);
uint64_t rdma_region_pages_needed(const RdmaRegion *region);

/* cq.c */
RdmaCq *rdma_cq_create(RdmaDevice *dev, uint32_t owner, uint32_t depth,
                       RdmaRing *ring, Error **errp);
void rdma_cq_arm(RdmaCq *cq, RdmaArm arm);
void rdma_cq_poll(RdmaCq *cq);

/* queue.c */
bool rdma_queue_check(RdmaDevice *dev, const RdmaQueue *queue,
                      uint32_t max_depth, Error **errp);

/* srq.c */
RdmaSrq *rdma_srq_create(RdmaPd *pd, const RdmaQueue *rq, Error **errp);
bool rdma_srq_set_limit(RdmaSrq *srq, uint32_t limit, Error **errp);
void rdma_srq_posted(RdmaSrq *srq);

/* qp.c. The template fills the fields up to rq. */
RdmaQp *rdma_qp_create(const RdmaQp *template, Error **errp);
void rdma_qp_destroy(RdmaQp *qp);
bool rdma_qp_modify(RdmaQp *qp, const RdmaQpAttr *attr, uint32_t mask,
                    Error **errp);
RdmaQpAttr rdma_qp_query(RdmaQp *qp);
bool rdma_device_fail_qp(RdmaDevice *dev, uint32_t qpn, Error **errp);

/* work.c */
void rdma_qp_send_posted(RdmaQp *qp);
void rdma_qp_recv_posted(RdmaQp *qp);

/* describe.c. Without a page, every object is listed. */
RdmaDeviceInfo *rdma_device_describe(RdmaDevice *dev);
RdmaObjectsInfo *rdma_objects_describe(RdmaDevice *dev, const RdmaPage *page);

/* migration.c. Loading takes a device that has been reset. */
void rdma_device_save(RdmaStream *f, RdmaDevice *dev);
bool rdma_device_can_migrate(RdmaDevice *dev);
bool rdma_device_load(RdmaStream *f, RdmaDevice *dev, Error **errp);

#endif
