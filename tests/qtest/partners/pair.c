/*
 * Two devices that can reach each other, on each datapath
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "pair.h"

const char *pair_host_ip = "127.77.0.1";

static char *scratch;

const char *scratch_dir(void)
{
    scratch = scratch ?: g_dir_make_tmp("pvrdma-test-XXXXXX", NULL);
    g_assert_nonnull(scratch);
    return scratch;
}

static void remove_tree(const char *path)
{
    g_autoptr(GDir) dir = g_dir_open(path, 0, NULL);
    const char *name;

    while (dir && (name = g_dir_read_name(dir))) {
        g_autofree char *entry = g_build_filename(path, name, NULL);

        remove_tree(entry);
    }
    remove(path);
}

void scratch_dir_remove(void)
{
    if (scratch) {
        remove_tree(scratch);
    }
}

const char *scratch_path(const char *name)
{
    g_autofree char *path = g_build_filename(scratch_dir(), name, NULL);

    return g_intern_string(path);
}

const char *with_log(const char *arguments)
{
    g_autofree char *all = g_strconcat(arguments, " -d guest_errors 2>",
                                       scratch_path("log"), NULL);

    return g_intern_string(all);
}

int log_count(const char *text)
{
    g_autofree char *log = read_file(scratch_path("log"), NULL);
    int count = 0;

    for (char *at = log; (at = strstr(at, text)); at++) {
        count++;
    }
    return count;
}

static char *datapath_properties(Datapath datapath, const char *more)
{
    if (datapath & IBVERBS) {
        return g_strdup_printf(",ibdev=%s,native-gids=%s,memory-windows=%s%s",
                               g_getenv("PVRDMA_IBDEV"),
                               datapath == NATIVE ? "on" : "off",
                               g_getenv("PVRDMA_MEMORY_WINDOWS") ?: "on", more);
    }
    if (datapath == TCP) {
        return g_strdup_printf(",host-link=tcp:%s,host-link-allow=%s/32%s",
                               pair_host_ip, pair_host_ip, more);
    }
    if (datapath == HOST_RDMA) {
        /* play-host gives the adapter this address. */
        return g_strconcat(",host-link=rdma:10.77.0.1,"
                           "host-link-allow=10.77.0.1/32", more, NULL);
    }
    if (datapath == DIRECT) {
        return g_strconcat(",local-direct=on,local-dir=", scratch_dir(), more,
                           NULL);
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

static Pair pair_launch(Datapath datapath, const char *for_one,
                        const char *for_two, size_t ram_size)
{
    g_autofree char *one = device_arguments(1, "hubport,hubid=0", for_one);
    g_autofree char *two = device_arguments(2, "hubport,hubid=0", for_two);
    Pair p = { datapath, machine_start(ram_size, "%s %s", one, two) };

    p.m->sleeps = datapath & (IBVERBS | HOST_RDMA);
    pair_probe(&p);
    return p;
}

Pair pair_start_with_ram(Datapath datapath, const char *more, size_t ram_size)
{
    g_autofree char *properties = datapath_properties(datapath, more);

    return pair_launch(datapath, properties, properties, ram_size);
}

Pair pair_start(Datapath datapath, const char *more)
{
    return pair_start_with_ram(datapath, more, 32 * MiB);
}

Pair pair_start_unlike(const char *for_one, const char *for_two)
{
    return pair_launch(ETHERNET, for_one, for_two, 32 * MiB);
}

void pair_reset(Pair *p)
{
    reg_write(p->one, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    reg_write(p->two, PVRDMA_REG_CTL, PVRDMA_CTL_RESET);
    machine_settle(p->m);
    machine_forget(p->m);
    pair_probe(p);
}

static void pair_await_host_link(Pair *p, const Path *path)
{
    const char *way = p->datapath == TCP ? "by tcp" : "by rdma";

    /* A datagram QP has no peer to look for, so two other QPs do that. */
    if (p->a->type != RDMA_QP_RC) {
        endpoints_connect(ENDPOINT(p->one), ENDPOINT(p->two), path);
    }
    AWAIT(p->m, info_has(p->one, way) && info_has(p->two, way));
}

void pair_connect(Pair *p, const EndpointOptions *options, const Path *path)
{
    p->a = endpoint_new(p->one, options);
    p->b = endpoint_new(p->two, options);
    endpoints_connect(p->a, p->b, path);
    if (p->datapath & (TCP | HOST_RDMA)) {
        pair_await_host_link(p, path);
    }
}

void dam_ethernet(Pair *p)
{
    qtest_qmp_assert_success(p->m->qts, "{'execute': 'object-add', 'arguments':"
                             "{'qom-type': 'filter-buffer', 'id': 'dam', "
                             "'netdev': 'net1', 'interval': 4000000000}}");
}
