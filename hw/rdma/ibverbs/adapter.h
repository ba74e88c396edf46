/*
 * The ibverbs backend: what its files share
 *
 * Each guest QP has a host QP, and a host CQ with room for all of its requests.
 * Every host request is signalled and carries its RdmaWr. Host events only mark
 * things; posting and polling happen in verbs_run(), while the VM runs.
 *
 * The files are listed from the bottom up. Each calls only those before it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_VERBS_ADAPTER_H
#define HW_RDMA_VERBS_ADAPTER_H

#include <infiniband/verbs.h>
#include "hw/rdma/adapter-node.h"
#include "hw/rdma/backend.h"
#include "hw/rdma/trace.h"
#include "hw/rdma/hca.h"
#include "qapi/error.h"

/*
 * An SGE of the DMA MR can straddle two pieces of RAM, and a datagram's receive
 * has one more for what overflows.
 */
#define VERBS_MAX_SGE   (RDMA_MAX_SGE + 2)

#define VERBS_PAGE_BYTES (4 * KiB)

/*
 * Requests or completions in one call to the host, which can be a system call
 */
#define VERBS_BATCH     32

/* How many inline requests of one QP the host can have at once */
#define VERBS_INLINE_SLOTS 32

/* How many recently busy QPs a poll doorbell looks at */
#define VERBS_HOT_QPS   8

typedef struct VerbsCm VerbsCm;
typedef struct VerbsLookup VerbsLookup;
typedef struct VerbsQp VerbsQp;
typedef struct VerbsWindow VerbsWindow;

/* A host MR over guest pages */
typedef struct VerbsRegion {
    struct ibv_mr *mr;
    uint64_t iova;
    void *alias;            /* a mapping of our own, if they are scattered */
    size_t alias_bytes;
    unsigned mappings;      /* how many the alias is made of */
    GPtrArray *ram;         /* the MemoryRegions that must not go meanwhile */
    RdmaDevice *dev;
    GArray *code_runs;      /* see verbs_region_drop_code() */
} VerbsRegion;

/* One of the host's drivers, with its provider. See provider.c. */
typedef struct VerbsProvider {
    uint32_t driver;        /* the kernel's number for it */
    const char *name;
    const char *danger;     /* why a guest must not have it, if so */
    bool lacks_send_with_inv;
} VerbsProvider;

typedef struct Verbs {
    RdmaBackend backend;
    const VerbsConfig *config;
    RdmaBackend *builtin;       /* for what the host cannot carry */
    VerbsCm *cm;                /* for rdma_cm with peers that are not us */
    Error *migration_blocker;
    bool discard_disabled;

    struct ibv_context *context;
    struct ibv_comp_channel *channel;
    RdmaNodeWatch *node_watch;
    const VerbsProvider *provider;
    uint32_t max_sge;
    uint32_t max_gids;      /* of all ports */
    RdmaPort port;
    bool dead;                  /* the adapter has failed or been removed */
    bool death_told;            /* the guest has been told of that */
    bool forbids_invalidation;  /* see verbs_probe_windows() */
    bool reset_is_final;        /* see verbs_probe_reset() */

    /* See port.c. */
    bool nic_up;
    bool down_reported;         /* the guest has seen the port down */
    bool cut_off;               /* its connections have been ended */

    struct ibv_pd *kernel_pd;   /* one for all, so that RAM is pinned once */
    VerbsRegion *no_access;        /* for receives that must fail */
    GPtrArray *all_ram;         /* of VerbsRegion, for the DMA MR */
    DeviceListener ram_listener;
    GHashTable *warned;         /* the topics of verbs_warn() so far */
    VerbsLookup *lookup;        /* the one that is under way */

    QTAILQ_HEAD(, VerbsQp) qps;     /* all that are on the host */
    QTAILQ_HEAD(, VerbsQp) ready;
    QTAILQ_HEAD(, VerbsQp) held;    /* for the NIC, or for the lookup */
    VerbsQp *hot[VERBS_HOT_QPS];
    unsigned next_hot;
} Verbs;

struct VerbsQp {
    Verbs *verbs;
    RdmaQp *qp;
    struct ibv_qp *host;
    struct ibv_cq *cq;
    RdmaWr *unposted;       /* fetched, but not yet given to the host */
    bool sends_posted;      /* the guest's ring may have more to post */
    bool must_arm;          /* its CQ has fired */
    bool started;           /* the host's QP has left RESET */
    bool ended;             /* the host's QP will never be used again */
    bool must_cut_off;
    bool by_host_cm;        /* the host's CM has chosen its path and PSNs */
    uint32_t host_sq_psn;
    GHashTable *ah_cache;    /* of ibv_ah, for datagrams */
    struct ibv_mr *overflow;    /* see receive.c */
    QLIST_HEAD(, VerbsWindow) windows;

    /* Copies of inline payloads, in a ring of slots that the host can read */
    struct ibv_mr *inline_slots;
    uint32_t next_inline_slot;
    uint32_t num_inline;

    uint32_t events;        /* from the host, a bit for each RdmaEvent */
    bool last_wqe_due;      /* the guest has yet to get that event */
    bool host_has_flushed;
    QEMUTimer *flush_timer;

    QTAILQ_ENTRY(VerbsQp) next;
    QTAILQ_ENTRY(VerbsQp) ready;
    QTAILQ_ENTRY(VerbsQp) held;
};

typedef struct VerbsSrq {
    struct ibv_srq *host;
    struct ibv_mr *overflow;    /* if its first QP took datagrams */
    /* An RC QP uses it, so its new receives have no overflow SGE. */
    bool serves_connections;
} VerbsSrq;

/* What we keep in a request */
typedef struct VerbsWr {
    VerbsRegion *invalidated;   /* freed when this LOCAL_INV completes */
} VerbsWr;

QEMU_BUILD_BUG_ON(sizeof(VerbsWr) > sizeof_field(RdmaWr, backend));

static inline VerbsWr *verbs_wr(RdmaWr *wr)
{
    return (VerbsWr *)wr->backend;
}

static inline Verbs *verbs_of(RdmaDevice *dev)
{
    return container_of(dev->backend, Verbs, backend);
}

/* How many SGEs the host's side of a queue has */
static inline uint32_t verbs_sges_for(RdmaPd *pd, const RdmaQueue *queue,
                                      bool overflow)
{
    bool may_split = pd->owner == RDMA_OWNER_KERNEL;
    uint32_t wanted = queue->max_sge + may_split + overflow;

    return MAX(MIN(wanted, verbs_of(pd->dev)->max_sge), 1);
}

/* host.c */
bool verbs_host_open(Verbs *v, Error **errp);
void verbs_host_close(Verbs *v);
RdmaPort verbs_host_port(Verbs *v);
void verbs_refused(Verbs *v, int error, const char *what, Error **errp);
void verbs_warn(Verbs *v, const char *topic, const char *format, ...)
    G_GNUC_PRINTF(3, 4);
void verbs_qp_set_state(VerbsQp *q, enum ibv_qp_state state);

/* provider.c */
bool verbs_provider_check(Verbs *v, Error **errp);
bool verbs_provider_overruns_at_bind(Verbs *v);

/* schedule.c */
void verbs_qp_mark_ready(VerbsQp *q);
void verbs_qp_mark_hot(VerbsQp *q);
void verbs_qp_hold(VerbsQp *q);
bool verbs_can_release(Verbs *v);
void verbs_release_held(Verbs *v);
void verbs_qp_unschedule(VerbsQp *q);
void verbs_poll_cq(RdmaCq *cq);

/* probe.c */
bool verbs_probe(Verbs *v, Error **errp);

/* port.c */
RdmaPort verbs_port(RdmaBackend *backend);
void verbs_port_reported_down(RdmaBackend *backend);
void verbs_follow_nic(Verbs *v);
void verbs_qp_cut_off(VerbsQp *q);

/* address.c */
/* Whether tls-creds forbids the adapter to reach a peer at that host */
bool verbs_host_needs_tls(Verbs *v, const RdmaGid *peer, const RdmaGid *host);
bool verbs_addresses_check(Verbs *v, Error **errp);
bool verbs_address(Verbs *v, const RdmaAddress *address,
                   struct ibv_ah_attr *host, Error **errp);
/* The host's address for that one of the guest, of the same IP version */
bool verbs_host_ip(Verbs *v, const RdmaGid *guest, RdmaGid *ip);

/* cm/. Call free even if new has failed. */
bool verbs_cm_new(Verbs *v, Error **errp);
void verbs_cm_free(Verbs *v);
void verbs_cm_reset(Verbs *v);
void verbs_cm_gids_changed(Verbs *v);
bool verbs_cm_listen(Verbs *v, const char *ports, Error **errp);
/*
 * If the guest is taking the QP to RTR for a connection that the host has made,
 * this puts in the host's address, path MTU and both PSNs, and returns true.
 */
bool verbs_cm_path(Verbs *v, const RdmaQp *qp, const RdmaQpAttr *attr,
                   struct ibv_qp_attr *host);

/* ah.c */
struct ibv_ah *verbs_ah_get(VerbsQp *q, RdmaWr *wr);
void verbs_ah_cache_free(VerbsQp *q);

/* region.c */
const char *verbs_ram_why_unusable(MemoryRegion *ram);
VerbsRegion *verbs_region_new(Verbs *v, struct ibv_pd *pd,
                              const RdmaRegion *region, unsigned access,
                              Error **errp);
VerbsRegion *verbs_region_of_ram(Verbs *v, MemoryRegion *ram, Error **errp);
VerbsRegion *verbs_region_without_access(Verbs *v, Error **errp);
void verbs_region_free(void *region);
void verbs_region_free_unlocked(RdmaDevice *dev, VerbsRegion *region);

/* ram.c */
bool verbs_ram_init(Verbs *v, Error **errp);
void verbs_ram_finalize(Verbs *v);
void verbs_ram_pin(Verbs *v);
void verbs_ram_unpin(RdmaBackend *backend);
VerbsRegion *verbs_ram_at(Verbs *v, dma_addr_t addr, uint64_t *len,
                          uint64_t *iova);

/* window.c */
VerbsWindow *verbs_window_new(RdmaMr *mr, Error **errp);
void verbs_window_free(VerbsWindow *window);
VerbsRegion *verbs_window_region(VerbsWindow *window);
bool verbs_window_request(VerbsQp *q, RdmaWr *wr, struct ibv_send_wr *host);
void verbs_window_posted(const struct ibv_send_wr *host);
void verbs_window_done(VerbsQp *q, RdmaWr *wr, RdmaStatus status);
void verbs_window_invalidated(VerbsQp *q, uint32_t key);
void verbs_windows_unbind(VerbsQp *q);

/* mr.c */
struct ibv_pd *verbs_pd(RdmaPd *pd, Error **errp);
void verbs_destroy_pd(RdmaPd *pd);
bool verbs_create_mr(RdmaBackend *backend, RdmaMr *mr, Error **errp);
void verbs_destroy_mr(RdmaMr *mr);
int verbs_translate(const RdmaBuffer *buffer, struct ibv_sge *sge, int max_sge);

/* receive.c */
struct ibv_mr *verbs_overflow_new(Verbs *v, struct ibv_pd *pd, Error **errp);
bool verbs_post_recv(VerbsQp *q, RdmaWr *wr);
void verbs_post_recvs(VerbsQp *q);
void verbs_srq_posted(RdmaSrq *srq);

/* complete.c */
bool verbs_complete_unposted(VerbsQp *q);
int verbs_qp_poll(VerbsQp *q);
void verbs_qp_discard_completions(VerbsQp *q);

/* post.c */
bool verbs_post_sends(VerbsQp *q);
void verbs_inline_slots_free(VerbsQp *q);

/* events.c */
void verbs_events_start(Verbs *v);
void verbs_events_stop(Verbs *v);
void verbs_qp_tell_events(VerbsQp *q);
void verbs_qp_await_flush(VerbsQp *q);
void verbs_qp_forget_events(VerbsQp *q);
void verbs_qp_abandon(VerbsQp *q);
void verbs_tell_death(Verbs *v);

/* run.c */
bool verbs_run(RdmaBackend *backend);

/* srq.c */
bool verbs_srq_attach(Verbs *v, RdmaSrq *srq, bool datagrams, Error **errp);
void verbs_destroy_srq(RdmaSrq *srq);

/* qp.c */
bool verbs_create_qp(Verbs *v, RdmaQp *qp, Error **errp);

#endif
