/*
 * Finding libibverbs' own functions
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"
#include <dlfcn.h>
#include <stdio.h>

/*
 * glibc 2.34 gave the dl*() functions a new version when it moved them out of
 * libdl. With the old version, this library loads on older systems too. The
 * build names that version, which differs between architectures.
 */
#ifdef OLD_LIBDL_VERSION
__asm__(".symver dlsym, dlsym@" OLD_LIBDL_VERSION);
__asm__(".symver dlvsym, dlvsym@" OLD_LIBDL_VERSION);
__asm__(".symver dlopen, dlopen@" OLD_LIBDL_VERSION);
__asm__(".symver dlerror, dlerror@" OLD_LIBDL_VERSION);
#endif

/*
 * Before glibc 2.36, RTLD_NEXT gives a symbol's oldest version, and the
 * functions of IBVERBS_1.0 take other structures. We cannot simply ask for 1.1,
 * as that would pass by another preloaded library, whose symbols have no
 * version.
 */
static void *next_function(const char *name)
{
    void *function = dlsym(RTLD_NEXT, name);

    if (function && function == dlvsym(RTLD_NEXT, name, "IBVERBS_1.0")) {
        return dlvsym(RTLD_NEXT, name, "IBVERBS_1.1") ?: function;
    }
    return function;
}

/*
 * We are not linked to libibverbs, so that a process which uses no verbs does
 * not load it. RTLD_NEXT finds libibverbs, or another preloaded library, unless
 * a plug-in has loaded libibverbs privately.
 */
void *real_function(const char *name, void **slot)
{
    void *function = __atomic_load_n(slot, __ATOMIC_RELAXED);
    void *library;

    if (function) {
        return function;
    }
    function = next_function(name);
    if (!function) {
        library = dlopen("libibverbs.so.1", RTLD_LAZY);
        function = library ? dlsym(library, name) : NULL;
    }
    if (!function) {
        fprintf(stderr, "libpvrdma-guest: %s\n", dlerror());
        abort();
    }
    __atomic_store_n(slot, function, __ATOMIC_RELAXED);
    return function;
}

/*
 * AddressSanitizer refuses to start unless its library is the first, for fear
 * that another library has replaced malloc(). We replace nothing that it needs.
 */
EXPORT const char *__asan_default_options(void);

const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
