/*
 * Finding libibverbs' own functions
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"
#include <dlfcn.h>
#include <stdio.h>

/*
 * glibc 2.34 gave these a new version when it moved them out of libdl. With the
 * old one, a library that is built today loads on older systems too. The build
 * names it, since it differs between architectures.
 */
#ifdef OLD_LIBDL_VERSION
__asm__(".symver dlsym, dlsym@" OLD_LIBDL_VERSION);
__asm__(".symver dlopen, dlopen@" OLD_LIBDL_VERSION);
__asm__(".symver dlerror, dlerror@" OLD_LIBDL_VERSION);
#endif

/*
 * We are not linked to libibverbs, so that a process which uses no verbs does
 * not load it. RTLD_NEXT finds it, or another preloaded library, unless a
 * plug-in has loaded it privately.
 */
void *real_function(const char *name, void **slot)
{
    void *function = __atomic_load_n(slot, __ATOMIC_RELAXED);
    void *library;

    if (function) {
        return function;
    }
    function = dlsym(RTLD_NEXT, name);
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
 * that another has taken malloc(). We take nothing that it needs.
 */
EXPORT const char *__asan_default_options(void);

const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
