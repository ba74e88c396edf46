/*
 * Preloaded ahead of the guest library, this makes a linked program find each
 * of VERBS in its own handle of libibverbs, by dlsym() and dlvsym() in turn.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include <dlfcn.h>

/* No verb has more arguments than this, and each fits in a register. */
typedef long Verb(long a, long b, long c, long d, long e, long f);

static Verb *look_up(const char *name, const char *version, int number)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);

    return number % 2 ? dlsym(library, name) : dlvsym(library, name, version);
}

#define VERB(name, version)                                     \
    long name(long a, long b, long c, long d, long e, long f)   \
    {                                                           \
        static Verb *verb;                                      \
                                                                \
        verb = verb ?: look_up(#name, version, __COUNTER__);    \
        return verb(a, b, c, d, e, f);                          \
    }

VERBS
