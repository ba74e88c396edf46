/*
 * libpvrdma-guest.so, which adds the verbs that the stock driver lacks
 *
 * The library is preloaded above libibverbs. It takes the place of some
 * exported calls, and of some function pointers in the context of a PVRDMA
 * device. For other devices, and for objects that it has not made, it passes
 * each call on.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef GUEST_LIBRARY_H
#define GUEST_LIBRARY_H

#include <endian.h>
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <infiniband/verbs.h>
#include "../hw/rdma/vmw/extension-abi.h"

/* verbs.h hides the functions of these names behind macros. */
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* The extension's requests are written as they lie in memory. */
_Static_assert(BYTE_ORDER == LITTLE_ENDIAN, "the guest must be little-endian");

#define EXPORT __attribute__((visibility("default")))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#define MAX_INLINE  1024
#define MAX_SGE     16

/*
 * libibverbs' own function of that name. Each use of REAL() has a static
 * variable, which keeps the address.
 */
#define REAL(name)                                      \
    ({                                                  \
        static void *slot;                              \
        (typeof(&name))real_function(#name, &slot);     \
    })

/*
 * A table has our Qp, Cq and IndirectMr objects by the kernel's handles, which
 * are small, and unique across all kinds of object in a context.
 */
#define TABLE_BLOCK 4096
#define TABLE_BLOCKS 4096

typedef struct Slot {
    void *object;
    const void *real;   /* the provider's object, which has that handle */
} Slot;

typedef struct Context {
    struct ibv_context *verbs;  /* NULL once the device has been closed */
    struct Context *next;
    struct ibv_context_ops provider;
    int (*provider_query_device_ex)(struct ibv_context *,
                                    const struct ibv_query_device_ex_input *,
                                    struct ibv_device_attr_ex *, size_t);
    struct ibv_device_attr stock;   /* the limits without this library */
    bool extended;                  /* the device has answered our hello */
    PvrdmaExtRequest hello;
    /* for the windows and changes to the table */
    pthread_mutex_t lock;
    LIST_HEAD(, Window) windows;
    Slot *table[TABLE_BLOCKS];
} Context;

/*
 * A proxy is our stand-in for the provider's QP or CQ. A proxy has PROXY_MARK
 * in its unused event counter. The table cannot identify a proxy, since an
 * object leaves the table while its destruction still waits for
 * acknowledgements.
 */
#define PROXY_MARK 0x70726f78

typedef struct Batch Batch;

typedef struct Qp {
    /*
     * The program is given `proxy` in place of the provider's QP where the two
     * must differ. `visible` is the QP that the program was given.
     */
    struct ibv_qp_ex proxy;
    struct ibv_qp *visible;
    struct ibv_qp *real;
    Context *context;
    enum ibv_qp_type type;
    struct ibv_qp_cap cap;
    uint32_t plain_opcodes;     /* a bit per opcode of the provider */

    /* Copies of inline data, in a circular array of slots */
    pthread_mutex_t slots_lock;
    struct ibv_mr *slots;
    uint32_t num_slots;
    uint32_t next_slot;
    /* With a batch: the send queue has at least this many free slots. */
    uint32_t room;

    Batch *batch;               /* for ibv_wr_*(), if the program asked */

    pthread_mutex_t groups_lock;
    /* the multicast groups that the QP is attached to */
    union ibv_gid *groups;
    size_t num_groups;
} Qp;

/* A CQ of ibv_create_cq_ex(). Other CQs need no state of ours. */
typedef struct Cq {
    struct ibv_cq_ex proxy;
    struct ibv_cq *real;
    pthread_mutex_t lock;       /* held from start_poll to end_poll */
    struct ibv_wc wc;           /* the completion that the program is reading */
} Cq;

static inline void *fail_with(int error)
{
    errno = error;
    return NULL;
}

/* Most calls that return an errno set it too, and programs rely on either. */
static inline int with_errno(int error)
{
    if (error) {
        errno = error;
    }
    return error;
}

/* real.c */
void *real_function(const char *name, void **slot);

/* context.c */
extern Context *contexts;

Context *context_add(struct ibv_context *verbs);
void context_remove(Context *context);
bool object_add(Context *context, uint32_t handle, const void *real,
                void *object);
void object_remove(Context *context, uint32_t handle);
void *object_of_event(Context *context, uint32_t handle, const void *real);

/*
 * Returns NULL for a device that is not ours. context_of() and object_at() are
 * inline, since each post and poll uses them, and a call is slow under TCG.
 */
static inline Context *context_of(struct ibv_context *verbs)
{
    Context *context = __atomic_load_n(&contexts, __ATOMIC_ACQUIRE);

    while (context &&
           __atomic_load_n(&context->verbs, __ATOMIC_RELAXED) != verbs) {
        context = context->next;
    }
    return context;
}

static inline void *object_at(Context *context, uint32_t handle)
{
    Slot *block;

    if (!context || handle >= TABLE_BLOCK * TABLE_BLOCKS) {
        return NULL;
    }
    block = __atomic_load_n(&context->table[handle / TABLE_BLOCK],
                            __ATOMIC_ACQUIRE);
    return block ? block[handle % TABLE_BLOCK].object : NULL;
}

static inline Qp *qp_of(struct ibv_qp *qp)
{
    return object_at(context_of(qp->context), qp->handle);
}

/* extension.c */
void *pages_alloc(size_t size);
void pages_free(void *pages, size_t size);
int extension_call_with_keys(struct ibv_pd *pd, PvrdmaExtRequest *request,
                             const uint32_t *keys, size_t num_keys);
int extension_call(struct ibv_pd *pd, PvrdmaExtRequest *request);

/* mw.c */
struct ibv_mw *mw_alloc(struct ibv_pd *pd, enum ibv_mw_type type);
int mw_dealloc(struct ibv_mw *mw);
bool pd_has_windows(struct ibv_pd *pd);

/* cq.c */
struct ibv_cq *cq_real(struct ibv_cq *cq);
struct ibv_cq *cq_visible(struct ibv_cq *cq);
struct ibv_cq_ex *cq_create_ex(struct ibv_context *verbs,
                               struct ibv_cq_init_attr_ex *attr);
int cq_poll(struct ibv_cq *cq, int count, struct ibv_wc *wc);
int cq_req_notify(struct ibv_cq *cq, int solicited_only);

/* post.c */
bool qp_has_opcode(const Qp *qp, enum ibv_wr_opcode opcode);
uint32_t qp_plain_opcodes(const Qp *qp);
bool is_send_or_write(enum ibv_wr_opcode opcode);
int inline_slots_alloc(Qp *qp);
void inline_slots_free(Qp *qp);
int qp_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr,
                 struct ibv_send_wr **bad_wr);
int qp_post_all_or_none(Qp *qp, struct ibv_send_wr *wr, uint32_t count);
int qp_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr,
                 struct ibv_recv_wr **bad_wr);
int qp_bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind);

/* batch.c */
int batch_new(Qp *qp, uint64_t send_ops);
void batch_free(Batch *batch);

/* qp.c */
struct ibv_qp *qp_real(struct ibv_qp *qp);
struct ibv_qp *qp_create_ex(struct ibv_context *verbs,
                            struct ibv_qp_init_attr_ex *attr);

#endif
