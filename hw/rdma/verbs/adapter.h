/*
 * The ibverbs backend: what its files share
 *
 * Each guest QP has a host QP, and a host CQ with room for all of its requests.
 * Every host request is signalled and carries its RdmaWr. Host events only mark
 * things; posting and polling happen in verbs_run(), while the VM runs.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_VERBS_ADAPTER_H
#define HW_RDMA_VERBS_ADAPTER_H

#include <infiniband/verbs.h>
#include "qemu/filemonitor.h"
#include "hw/rdma/backend.h"
#include "hw/rdma/trace.h"
#include "hw/rdma/verbs.h"
#include "qapi/error.h"

/* An SGE of the DMA MR can straddle two pieces of RAM. */
#define VERBS_MAX_SGE   (RDMA_MAX_SGE + 1)

/* How many recently busy QPs a poll doorbell looks at */
#define VERBS_HOT_QPS   8

typedef struct VerbsQp VerbsQp;
typedef struct VerbsWindow VerbsWindow;

/* A host MR over guest pages */
typedef struct VerbsRegion {
    struct ibv_mr *mr;
    uint64_t iova;
    void *alias;            /* a mapping of our own, if they are scattered */
    size_t alias_bytes;
    unsigned mappings;
    GPtrArray *ram;         /* the MemoryRegions that must not go meanwhile */
} VerbsRegion;

typedef struct Verbs {
    RdmaBackend backend;
    const VerbsConfig *config;
    RdmaBackend *builtin;
    Error *migration_blocker;
    bool discard_disabled;

    struct ibv_context *context;
    struct ibv_comp_channel *channel;
    QFileMonitor *node_monitor;
    int64_t node_watch;
    uint32_t max_sge;
    uint32_t max_gids;      /* of all ports */
    RdmaPort port;
    bool dead;
    bool death_told;

    struct ibv_pd *kernel_pd;   /* one for all, so that RAM is pinned once */
    VerbsRegion *barred;        /* for receives that must fail */
    GPtrArray *all_ram;         /* of VerbsRegion, for the DMA MR */
    GHashTable *warned;

    QTAILQ_HEAD(, VerbsQp) ready;
    VerbsQp *hot[VERBS_HOT_QPS];
    unsigned next_hot;
} Verbs;

struct VerbsQp {
    Verbs *verbs;
    RdmaQp *qp;
    struct ibv_qp *host;
    struct ibv_cq *cq;
    RdmaWr *unposted;       /* fetched, and held up */
    bool sends_posted;
    bool must_arm;          /* its CQ has fired */
    GHashTable *handles;    /* of ibv_ah, for datagrams */
    QLIST_HEAD(, VerbsWindow) windows;
    uint32_t events;        /* from the host, a bit for each RdmaEvent */
    QTAILQ_ENTRY(VerbsQp) ready;
};

static inline Verbs *verbs_of(RdmaDevice *dev)
{
    return container_of(dev->backend, Verbs, backend);
}

/* How many SGEs the host's side of a queue has */
static inline uint32_t verbs_sges_for(RdmaPd *pd, const RdmaQueue *queue)
{
    bool may_split = pd->owner == RDMA_OWNER_KERNEL;

    return MAX(MIN(queue->max_sge + may_split, verbs_of(pd->dev)->max_sge), 1);
}

/* host.c */
bool verbs_host_open(Verbs *v, Error **errp);
void verbs_host_close(Verbs *v);
RdmaPort verbs_host_port(Verbs *v);
void verbs_refused(Verbs *v, int error, const char *what, Error **errp);
void verbs_warn(Verbs *v, const char *topic, const char *format, ...)
    G_GNUC_PRINTF(3, 4);

/* address.c */
bool verbs_addresses_check(Verbs *v, Error **errp);
bool verbs_address(Verbs *v, const RdmaAddress *address,
                   struct ibv_ah_attr *host, Error **errp);
bool verbs_handle_must_wait(VerbsQp *q, const RdmaWr *wr);
struct ibv_ah *verbs_handle(VerbsQp *q, const RdmaWr *wr, Error **errp);

/* region.c */
bool verbs_ram_check(Verbs *v, Error **errp);
VerbsRegion *verbs_region_new(Verbs *v, struct ibv_pd *pd,
                              const RdmaRegion *region, unsigned access,
                              Error **errp);
VerbsRegion *verbs_region_barred(Verbs *v, Error **errp);
VerbsRegion *verbs_ram_at(Verbs *v, dma_addr_t addr, uint64_t *len,
                          uint64_t *iova, Error **errp);
void verbs_region_free(void *region);

/* mr.c */
struct ibv_pd *verbs_pd(RdmaPd *pd, Error **errp);
void verbs_destroy_pd(RdmaPd *pd);
bool verbs_create_mr(RdmaBackend *backend, RdmaMr *mr, Error **errp);
void verbs_destroy_mr(RdmaMr *mr);
void verbs_memory_reset(RdmaBackend *backend);
int verbs_translate(const RdmaBuffer *buffer, struct ibv_sge *sge, int max_sge);

/* window.c */
VerbsWindow *verbs_window_new(RdmaMr *mr, Error **errp);
void verbs_window_free(VerbsWindow *window);
VerbsRegion *verbs_window_region(VerbsWindow *window);
bool verbs_window_request(VerbsQp *q, RdmaWr *wr, struct ibv_send_wr *host);
void verbs_window_posted(const struct ibv_send_wr *host);
void verbs_window_done(VerbsQp *q, RdmaWr *wr, RdmaStatus status);
void verbs_window_invalidated(VerbsQp *q, uint32_t key);
void verbs_windows_unbind(VerbsQp *q);

/* qp.c */
bool verbs_create_qp(Verbs *v, RdmaQp *qp, Error **errp);
void verbs_destroy_srq(RdmaSrq *srq);
VerbsQp *verbs_qp_of(RdmaQp *qp);
void verbs_qp_set_state(VerbsQp *q, enum ibv_qp_state state);

/* post.c */
bool verbs_post_sends(VerbsQp *q);
void verbs_post_recvs(VerbsQp *q);
void verbs_srq_posted(RdmaSrq *srq);

/* poll.c */
void verbs_qp_ready(VerbsQp *q);
void verbs_qp_unschedule(VerbsQp *q);
void verbs_qp_discard_completions(VerbsQp *q);
void verbs_retire_own(VerbsQp *q);
void verbs_poll_cq(RdmaCq *cq);
bool verbs_run(RdmaBackend *backend);
void verbs_channel_ready(void *opaque);

/* events.c */
void verbs_qp_tell_events(VerbsQp *q);
void verbs_tell_death(Verbs *v);
void verbs_die(Verbs *v);
void verbs_event_ready(void *opaque);

#endif
