/*
 * MRs that the stock driver cannot make: above 1 GiB, or at another address
 *
 * The driver registers the memory in pieces, which grant no remote rights. The
 * device makes one indirect MR of the pieces, whose key the program gets.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

#define PIECE_SHIFT 30
#define PIECE_BYTES (1ULL << PIECE_SHIFT)
#define PAGE_BYTES  4096

#define REMOTE_WRITING (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define NOT_FOR_PIECES (REMOTE_WRITING | IBV_ACCESS_REMOTE_READ | \
                        IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED)

typedef struct IndirectMr {
    struct ibv_mr mr;       /* has the handle of the first piece */
    size_t num_pieces;
    struct ibv_mr *pieces[];
} IndirectMr;

static void indirect_free(IndirectMr *indirect)
{
    for (size_t i = 0; i < indirect->num_pieces; i++) {
        REAL(ibv_dereg_mr)(indirect->pieces[i]);
    }
    free(indirect);
}

/* Each piece ends at a multiple of a GiB, or where the range does. */
static int indirect_register_pieces(IndirectMr *indirect, unsigned access)
{
    struct ibv_mr *mr = &indirect->mr;
    uintptr_t at = (uintptr_t)mr->addr, end = at + mr->length;

    while (at < end) {
        size_t length = MIN(end - at, PIECE_BYTES - at % PIECE_BYTES);
        struct ibv_mr *piece = REAL(ibv_reg_mr_iova2)(
            mr->pd, (void *)at, length, at, access & ~NOT_FOR_PIECES);

        if (!piece) {
            return errno;
        }
        indirect->pieces[indirect->num_pieces++] = piece;
        at += length;
    }
    return 0;
}

static int indirect_join(IndirectMr *indirect, uint64_t iova, unsigned access)
{
    struct ibv_mr *mr = &indirect->mr;
    uint32_t *keys = calloc(indirect->num_pieces, sizeof(*keys));
    PvrdmaExtRequest request = {
        .op = PVRDMA_EXT_CREATE_INDIRECT_MR,
        .iova = iova,
        .base = (uintptr_t)mr->addr,
        .length = mr->length,
        .access = access,
        .piece_shift = PIECE_SHIFT,
        .count = indirect->num_pieces,
    };
    int error;

    if (!keys) {
        return with_errno(ENOMEM);
    }
    for (size_t i = 0; i < indirect->num_pieces; i++) {
        keys[i] = indirect->pieces[i]->lkey;
    }
    error = extension_call_with_keys(mr->pd, &request, keys,
                                     indirect->num_pieces);
    free(keys);
    mr->lkey = request.key;
    mr->rkey = request.key;
    mr->handle = indirect->pieces[0]->handle;
    return error;
}

static void indirect_destroy_key(struct ibv_pd *pd, uint32_t key)
{
    extension_call(pd, &(PvrdmaExtRequest) {
        .op = PVRDMA_EXT_DESTROY_KEY, .key = key,
    });
}

static struct ibv_mr *indirect_new(Context *context, struct ibv_pd *pd,
                                   void *addr, size_t length, uint64_t iova,
                                   unsigned access)
{
    size_t most_pieces = length / PIECE_BYTES + 2;
    /* A word that is aligned for the peer must be aligned in memory too. */
    bool shifts_words = (iova - (uintptr_t)addr) % sizeof(uint64_t);
    IndirectMr *indirect;
    int error;

    if (length > context->hello.max_mr_size ||
        (uintptr_t)addr + length < (uintptr_t)addr ||
        (access & IBV_ACCESS_REMOTE_ATOMIC && shifts_words) ||
        (access & REMOTE_WRITING && !(access & IBV_ACCESS_LOCAL_WRITE))) {
        return fail_with(EINVAL);
    }
    indirect = calloc(1, sizeof(*indirect) + most_pieces * sizeof(void *));
    if (!indirect) {
        return NULL;
    }
    indirect->mr = (struct ibv_mr) { pd->context, pd, addr, length };
    error = indirect_register_pieces(indirect, access);
    if (!error) {
        error = indirect_join(indirect, iova, access);
    }
    if (!error && !object_add(context, indirect->mr.handle, NULL, indirect)) {
        indirect_destroy_key(pd, indirect->mr.lkey);
        error = ENOMEM;
    }
    if (error) {
        indirect_free(indirect);
        return fail_with(error);
    }
    return &indirect->mr;
}

static struct ibv_mr *mr_register(struct ibv_pd *pd, void *addr, size_t length,
                                  uint64_t iova, unsigned access)
{
    Context *context = context_of(pd->context);
    /* The driver's limit is in pages, and the first page may be partial. */
    bool is_large = length > PIECE_BYTES - (uintptr_t)addr % PAGE_BYTES;
    bool is_moved;

    if (context && access & IBV_ACCESS_ZERO_BASED) {
        iova = 0;
    }
    is_moved = iova != (uintptr_t)addr;
    if (!context || !length || (!is_large && !is_moved)) {
        return REAL(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
    }
    if (context->extended) {
        return indirect_new(context, pd, addr, length, iova, access);
    }
    /* The driver would accept an iova other than addr, and then ignore it. */
    return fail_with(is_moved ? EOPNOTSUPP : EINVAL);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length,
                                 int access)
{
    return mr_register(pd, addr, length, (uintptr_t)addr, access);
}

EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr,
                                      size_t length, uint64_t iova, int access)
{
    return mr_register(pd, addr, length, iova, access);
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr,
                                       size_t length, uint64_t iova,
                                       unsigned access)
{
    return mr_register(pd, addr, length, iova, access);
}

static bool mr_has_windows(struct ibv_mr *mr)
{
    PvrdmaExtRequest request = {
        .op = PVRDMA_EXT_CHECK_UNBOUND, .key = mr->lkey,
    };

    return pd_has_windows(mr->pd) && extension_call(mr->pd, &request) == EBUSY;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
    Context *context = context_of(mr->context);
    IndirectMr *indirect = object_at(context, mr->handle);
    struct ibv_pd *pd = mr->pd;
    uint32_t key = mr->lkey;

    if (context && mr_has_windows(mr)) {
        return with_errno(EBUSY);
    }
    if (!indirect) {
        return REAL(ibv_dereg_mr)(mr);
    }
    /*
     * The request must pin a page. So the pieces go first, in case they have
     * used up RLIMIT_MEMLOCK.
     */
    object_remove(context, mr->handle);
    indirect_free(indirect);
    indirect_destroy_key(pd, key);
    return 0;
}

/* The provider has no such call, and libibverbs must not be shown our MR. */
EXPORT int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd,
                        void *addr, size_t length, int access)
{
    if (object_at(context_of(mr->context), mr->handle)) {
        errno = EOPNOTSUPP;
        return IBV_REREG_MR_ERR_INPUT;
    }
    return REAL(ibv_rereg_mr)(mr, flags, pd, addr, length, access);
}
