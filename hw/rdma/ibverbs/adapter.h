/*
 * The ibverbs backend, which runs the guest's QPs on an adapter of the host
 *
 * Each guest QP has a host QP, and a host CQ with room for all of its requests.
 * Every host request is signalled and carries its RdmaWr. Host events only set
 * flags; posting and polling happen in hca_run(), while the VM runs.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_HCA_ADAPTER_H
#define HW_RDMA_HCA_ADAPTER_H

#include <infiniband/verbs.h>
#include "hw/rdma/adapter-node.h"
#include "hw/rdma/backend.h"
#include "hw/rdma/trace.h"
#include "hw/rdma/hca.h"
#include "qapi/error.h"

/*
 * An SGE of the DMA MR can straddle two pieces of RAM, and a datagram's receive
 * has one more SGE for the overflow.
 */
#define HCA_MAX_SGE   (RDMA_MAX_SGE + 2)

#define HCA_PAGE_BYTES (4 * KiB)

/* Requests or completions per libibverbs call, which can be a system call */
#define HCA_BATCH     32

/* How many inline requests of one QP the host can have at once */
#define HCA_INLINE_SLOTS 32

/* How many recently busy QPs a poll doorbell looks at */
#define HCA_HOT_QPS   8

typedef struct HcaCm HcaCm;
typedef struct HcaLookup HcaLookup;
typedef struct HcaQp HcaQp;
typedef struct HcaWindow HcaWindow;

/* A host MR over guest pages */
typedef struct HcaRegion {
    struct ibv_mr *mr;
    uint64_t iova;
    void *alias;            /* our own mapping, if the pages are scattered */
    size_t alias_bytes;
    unsigned mappings;      /* how many mappings make up the alias */
    GPtrArray *ram;         /* the MemoryRegions that must not go meanwhile */
    RdmaDevice *dev;
    GArray *code_runs;      /* see hca_region_drop_code() */
} HcaRegion;

/* One of the host's drivers, with its provider. See provider.c. */
typedef struct HcaProvider {
    uint32_t driver;        /* the kernel's RDMA_DRIVER_* number */
    const char *name;
    const char *danger;     /* why the driver is unsafe, or NULL */
    bool lacks_send_with_inv;
} HcaProvider;

typedef struct Hca {
    RdmaBackend backend;
    const HcaConfig *config;
    RdmaBackend *builtin;       /* for what the host cannot carry */
    HcaCm *cm;                /* for rdma_cm with bare-metal peers */
    Error *migration_blocker;
    bool discard_disabled;

    struct ibv_context *context;
    struct ibv_comp_channel *channel;
    AdapterNodeWatch *node_watch;
    const HcaProvider *provider;
    uint32_t max_sge;
    uint32_t max_gids;      /* of all ports */
    RdmaPort port;
    bool dead;                  /* the adapter has failed or been removed */
    bool fatal_reported;        /* the guest has had DEVICE_FATAL */
    bool forbids_invalidation;  /* see hca_probe_windows() */
    bool reset_is_final;        /* see hca_probe_reset() */

    /* See port.c. */
    bool nic_up;
    bool down_reported;         /* the guest has seen the port down */
    bool cut_off;               /* the guest's connections have been ended */

    struct ibv_pd *kernel_pd;   /* for all kernel PDs, so RAM is pinned once */
    HcaRegion *no_access;        /* for receives that must fail */
    GPtrArray *all_ram;         /* of HcaRegion, for the DMA MR */
    DeviceListener ram_listener;
    GHashTable *warned;         /* the topics of hca_warn() so far */
    HcaLookup *lookup;        /* the MAC lookup that is under way */

    QTAILQ_HEAD(, HcaQp) qps;     /* all QPs that are on the adapter */
    QTAILQ_HEAD(, HcaQp) ready;
    QTAILQ_HEAD(, HcaQp) held;    /* waiting for the NIC or the lookup */
    HcaQp *hot[HCA_HOT_QPS];
    unsigned next_hot;
} Hca;

struct HcaQp {
    Hca *hca;
    RdmaQp *qp;
    struct ibv_qp *ibqp;
    struct ibv_cq *cq;
    RdmaWr *unposted;       /* fetched, but not yet given to the host */
    bool sends_posted;      /* the guest's ring may have more to post */
    bool must_arm;          /* the host CQ has raised an event */
    bool started;           /* the host's QP has left RESET */
    bool ended;             /* the host's QP will never be used again */
    bool must_cut_off;
    bool by_host_cm;        /* the host's CM has chosen its path and PSNs */
    uint32_t host_sq_psn;
    GHashTable *ah_cache;    /* of ibv_ah, for datagrams */
    struct ibv_mr *overflow;    /* see receive.c */
    QLIST_HEAD(, HcaWindow) windows;

    /* Copies of inline payloads, in a ring of slots that the host can read */
    struct ibv_mr *inline_slots;
    uint32_t next_inline_slot;
    uint32_t num_inline;

    uint32_t events;        /* from the host, a bit for each RdmaEvent */
    bool last_wqe_due;      /* the guest is owed LAST_WQE_REACHED */
    bool host_has_flushed;
    QEMUTimer *flush_timer;

    QTAILQ_ENTRY(HcaQp) next;
    QTAILQ_ENTRY(HcaQp) ready;
    QTAILQ_ENTRY(HcaQp) held;
};

typedef struct HcaSrq {
    struct ibv_srq *ibsrq;
    struct ibv_mr *overflow;    /* if its first QP took datagrams */
    /* An RC QP uses the SRQ, so new receives have no overflow SGE. */
    bool serves_connections;
} HcaSrq;

/* The backend's state in RdmaWr.opaque */
typedef struct HcaWr {
    HcaRegion *invalidated;   /* freed when this LOCAL_INV completes */
} HcaWr;

QEMU_BUILD_BUG_ON(sizeof(HcaWr) > sizeof_field(RdmaWr, opaque));

static inline HcaWr *hca_wr(RdmaWr *wr)
{
    return (HcaWr *)wr->opaque;
}

static inline Hca *hca_of(RdmaDevice *dev)
{
    return container_of(dev->backend, Hca, backend);
}

static inline bool hca_guest_has_qp(Hca *h, uint32_t qpn)
{
    return rdma_qp_by_qpn(h->backend.dev, qpn);
}

static inline bool hca_guest_has_gid(Hca *h, const RdmaGid *gid)
{
    return rdma_gid_is_bound(h->backend.dev, gid);
}

/* A call of the host has been made with the BQL held. */
static inline void hca_count_call(Hca *h)
{
    rdma_slice_count(h->backend.dev, RDMA_HOST_CALL_STEPS);
}

/* How many SGEs the host's side of a queue has */
static inline uint32_t hca_sges_for(RdmaPd *pd, const RdmaQueue *queue,
                                    bool overflow)
{
    bool may_split = pd->owner == RDMA_OWNER_KERNEL;
    uint32_t wanted = queue->max_sge + may_split + overflow;

    return MAX(MIN(wanted, hca_of(pd->dev)->max_sge), 1);
}

/* open.c */
bool hca_host_open(Hca *h, Error **errp);
void hca_host_close(Hca *h);
RdmaPort hca_host_port(Hca *h);
void hca_refused(Hca *h, int error, const char *what, Error **errp);
void hca_warn(Hca *h, const char *topic, const char *format, ...)
    G_GNUC_PRINTF(3, 4);
void hca_qp_set_state(HcaQp *q, enum ibv_qp_state state);

/* provider.c */
bool hca_provider_check(Hca *h, Error **errp);
bool hca_provider_overruns_at_bind(Hca *h);

/* run.c */
bool hca_run(RdmaBackend *backend);
void hca_qp_mark_ready(HcaQp *q);
void hca_qp_hold(HcaQp *q);
void hca_release_held(Hca *h);
void hca_qp_unschedule(HcaQp *q);
void hca_poll_cq(RdmaCq *cq);

/* probe.c */
bool hca_probe(Hca *h, Error **errp);

/* port.c */
RdmaPort hca_port(RdmaBackend *backend);
void hca_port_reported_down(RdmaBackend *backend);
void hca_follow_nic(Hca *h);
void hca_qp_cut_off(HcaQp *q);

/* address.c */
/* Whether tls-creds forbids the adapter to reach a peer at that host */
bool hca_host_needs_tls(Hca *h, const RdmaGid *peer, const RdmaGid *host);
bool hca_addresses_check(Hca *h, Error **errp);
bool hca_address(Hca *h, const RdmaAddress *address,
                 struct ibv_ah_attr *attr, Error **errp);
/* The host's address that stands for a guest address, in the same IP version */
bool hca_host_ip(Hca *h, const RdmaGid *guest, RdmaGid *ip);

/*
 * rdma_cm through the host. cm/ sets this from its type_init(), so it is NULL
 * in a build without librdmacm. The calls after `open` need Hca.cm.
 */
typedef struct HcaCmOps {
    bool (*open)(Hca *h, Error **errp);
    void (*close)(Hca *h);
    void (*reset)(Hca *h);
    void (*gids_changed)(Hca *h);
    bool (*listen)(Hca *h, const char *ports, Error **errp);
    /*
     * If the guest is taking the QP to RTR for a connection that the host has
     * made, fill in the host's address, path MTU and PSNs, and return true.
     */
    bool (*path)(Hca *h, const RdmaQp *qp, const RdmaQpAttr *attr,
                 struct ibv_qp_attr *ibattr);
} HcaCmOps;

extern const HcaCmOps *hca_cm;

/* ah.c */
struct ibv_ah *hca_ah_get(HcaQp *q, RdmaWr *wr);
void hca_ah_cache_free(HcaQp *q);

/* region.c */
const char *hca_ram_why_unusable(MemoryRegion *ram);
HcaRegion *hca_region_new(Hca *h, struct ibv_pd *pd,
                          const RdmaRegion *region, unsigned access,
                          Error **errp);
HcaRegion *hca_region_of_ram(Hca *h, MemoryRegion *ram, Error **errp);
HcaRegion *hca_region_without_access(Hca *h, Error **errp);
void hca_region_free(void *region);
void hca_region_free_unlocked(RdmaDevice *dev, HcaRegion *region);

/* ram.c */
bool hca_ram_init(Hca *h, Error **errp);
void hca_ram_finalize(Hca *h);
void hca_ram_pin(Hca *h);
void hca_ram_unpin(RdmaBackend *backend);
HcaRegion *hca_ram_at(Hca *h, dma_addr_t addr, uint64_t *len,
                      uint64_t *iova);

/* window.c */
HcaWindow *hca_window_new(RdmaMr *mr, Error **errp);
void hca_window_free(HcaWindow *window);
HcaRegion *hca_window_region(HcaWindow *window);
bool hca_window_request(HcaQp *q, RdmaWr *wr, struct ibv_send_wr *ibwr);
void hca_window_posted(const struct ibv_send_wr *ibwr);
void hca_window_done(HcaQp *q, RdmaWr *wr, RdmaStatus status);
void hca_window_invalidated(HcaQp *q, uint32_t key);
void hca_windows_unbind(HcaQp *q);

/* mr.c */
struct ibv_pd *hca_pd(RdmaPd *pd, Error **errp);
void hca_destroy_pd(RdmaPd *pd);
bool hca_create_mr(RdmaBackend *backend, RdmaMr *mr, Error **errp);
void hca_destroy_mr(RdmaMr *mr);
int hca_translate(const RdmaBuffer *buffer, struct ibv_sge *sge, int max_sge);

/* receive.c */
struct ibv_mr *hca_overflow_new(Hca *h, struct ibv_pd *pd, Error **errp);
bool hca_post_recv(HcaQp *q, RdmaWr *wr);
void hca_post_recvs(HcaQp *q);
void hca_srq_posted(RdmaSrq *srq);

/* complete.c */
bool hca_complete_unposted(HcaQp *q);
int hca_qp_poll(HcaQp *q);
void hca_qp_discard_completions(HcaQp *q);

/* post.c */
bool hca_post_sends(HcaQp *q);
void hca_inline_slots_free(HcaQp *q);

/* events.c */
void hca_events_start(Hca *h);
void hca_events_stop(Hca *h);
void hca_qp_tell_events(HcaQp *q);
void hca_qp_await_flush(HcaQp *q);
void hca_qp_forget_events(HcaQp *q);
void hca_qp_abandon(HcaQp *q);
void hca_report_fatal(Hca *h);

/* srq.c */
bool hca_srq_attach(Hca *h, RdmaSrq *srq, bool datagrams, Error **errp);
void hca_destroy_srq(RdmaSrq *srq);

/* qp.c */
bool hca_create_qp(Hca *h, RdmaQp *qp, Error **errp);

#endif
