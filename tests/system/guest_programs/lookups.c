/*
 * Checks what dlsym() and dlvsym() find while the guest library is preloaded
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include "common.h"
#include <dlfcn.h>

static bool is_in(const char *library, void *function)
{
    Dl_info info;

    return !dlerror() && dladdr(function, &info) &&
           strstr(info.dli_fname, library);
}

int main(void)
{
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    void *cm = dlopen("librdmacm.so.1", RTLD_NOW);
    void *libc = dlopen("libc.so.6", RTLD_NOW);
    const char *ours = "libpvrdma-guest";

    MUST(is_in(ours, dlsym(verbs, "ibv_create_qp")));
    MUST(is_in(ours, dlsym(cm, "ibv_create_qp")));
    MUST(is_in(ours, dlvsym(verbs, "ibv_create_qp", "IBVERBS_1.1")));
    MUST(is_in(ours, dlvsym(verbs, "ibv_reg_mr_iova2", "IBVERBS_1.8")));

    MUST(is_in("libibverbs", dlvsym(verbs, "ibv_create_qp", "IBVERBS_1.0")));
    MUST(is_in("libibverbs", dlsym(verbs, "ibv_get_device_list")));
    MUST(!dlsym(libc, "ibv_create_qp") && dlerror());
    MUST(!dlvsym(verbs, "ibv_create_qp", "IBVERBS_9") && dlerror());

    /* What comes next after this program is the guest library itself. */
    MUST(is_in(ours, dlsym(RTLD_NEXT, "ibv_create_qp")));
    MUST(is_in(ours, dlvsym(RTLD_NEXT, "ibv_create_qp", "IBVERBS_1.1")));
    puts("checked");
    return 0;
}
