/*
 * Asking the device for what the stock driver cannot. See extension-abi.h.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"
#include <sys/mman.h>

/* The device uses these pages, so a fork must not make them copy-on-write. */
void *pages_alloc(size_t size)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (pages == MAP_FAILED) {
        return NULL;
    }
    madvise(pages, size, MADV_DONTFORK);
    return pages;
}

void pages_free(void *pages, size_t size)
{
    munmap(pages, size);
}

/* Returns 0 or an errno, and leaves the device's answer in the request. */
int extension_call_with_keys(struct ibv_pd *pd, PvrdmaExtRequest *request,
                             const uint32_t *keys, size_t num_keys)
{
    size_t size = PVRDMA_EXT_PAGE + num_keys * sizeof(*keys);
    void *pages = pages_alloc(size);
    struct ibv_mr *mr;
    int error;

    if (!pages) {
        return with_errno(ENOMEM);
    }
    request->magic = PVRDMA_EXT_MAGIC;
    memcpy(pages, request, sizeof(*request));
    if (num_keys) {
        memcpy(pages + PVRDMA_EXT_PAGE, keys, num_keys * sizeof(*keys));
    }
    mr = REAL(ibv_reg_mr_iova2)(pd, pages, size, (uintptr_t)pages,
                                IBV_ACCESS_LOCAL_WRITE |
                                PVRDMA_EXT_ACCESS_REQUEST);
    /* A device that registers the page in silence lacks the extension. */
    error = mr ? EOPNOTSUPP : errno;

    /* The device answers even if it then has no room for the MR itself. */
    memcpy(request, pages, sizeof(*request));
    if (mr) {
        REAL(ibv_dereg_mr)(mr);
    }
    pages_free(pages, size);
    return request->answered ? (int)request->error : error;
}

int extension_call(struct ibv_pd *pd, PvrdmaExtRequest *request)
{
    return extension_call_with_keys(pd, request, NULL, 0);
}
