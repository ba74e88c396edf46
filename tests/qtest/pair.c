/*
 * Two devices that can reach each other, on each datapath
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "pair.h"

static char *scratch;

const char *scratch_dir(void)
{
    scratch = scratch ?: g_dir_make_tmp("pvrdma-test-XXXXXX", NULL);
    g_assert_nonnull(scratch);
    return scratch;
}

void scratch_dir_remove(void)
{
    g_autoptr(GDir) dir = scratch ? g_dir_open(scratch, 0, NULL) : NULL;
    const char *name;

    while (dir && (name = g_dir_read_name(dir))) {
        g_autofree char *path = g_build_filename(scratch, name, NULL);

        unlink(path);
    }
    if (dir) {
        rmdir(scratch);
    }
}

static const char *log_path(void)
{
    static char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/log", scratch_dir());
    return path;
}

const char *with_log(void)
{
    static char *arguments;

    g_free(arguments);
    arguments = g_strconcat(" -d guest_errors 2>", log_path(), NULL);
    return arguments;
}

int log_count(const char *text)
{
    g_autofree char *log = NULL;
    int count = 0;

    g_assert_true(g_file_get_contents(log_path(), &log, NULL, NULL));
    for (char *at = log; (at = strstr(at, text)); at++) {
        count++;
    }
    return count;
}

static char *datapath_properties(Datapath datapath, const char *more)
{
    if (datapath & IBVERBS) {
        return g_strdup_printf(",ibdev=%s,native-gids=%s,memory-windows=on%s",
                               g_getenv("PVRDMA_IBDEV"),
                               datapath == NATIVE ? "on" : "off", more);
    }
    return datapath == LOCAL
               ? g_strconcat(",local-dir=", scratch_dir(), more, NULL)
               : g_strdup(more);
}

static void pair_probe(Pair *p)
{
    p->one = device_probe(p->m, 1);
    p->two = p->datapath == LOOPBACK ? p->one : device_probe(p->m, 2);
}

Pair pair_start_with_ram(Datapath datapath, const char *more, size_t ram_size)
{
    g_autofree char *properties = datapath_properties(datapath, more);
    g_autofree char *one = device_arguments(1, "hubport,hubid=0", properties);
    g_autofree char *two = device_arguments(2, "hubport,hubid=0", properties);
    Pair p = { datapath, machine_start(ram_size, "%s %s", one, two) };

    p.m->sleeps = datapath & IBVERBS;
    pair_probe(&p);
    return p;
}

Pair pair_start(Datapath datapath, const char *more)
{
    return pair_start_with_ram(datapath, more, 32 * MiB);
}

void pair_reset(Pair *p)
{
    reg_write(p->one, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    reg_write(p->two, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    machine_settle(p->m);
    machine_forget(p->m);
    pair_probe(p);
}

void pair_connect(Pair *p, const EndpointOptions *options, const Path *path)
{
    p->a = endpoint_new(p->one, options);
    p->b = endpoint_new(p->two, options);
    endpoints_connect(p->a, p->b, path);
}
