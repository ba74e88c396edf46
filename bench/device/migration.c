/*
 * What the device adds to a migration's downtime, in ms, and stream, in KiB
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migrate.h"
#include "pair.h"
#include "bench.h"

#define RAM_BYTES (64 * MiB)

static void report_size(Machine *m, const char *name)
{
    struct stat st;

    qtest_qmp_assert_success(m->qts, "{'execute': 'xen-save-devices-state', "
                             "'arguments': {'filename': %s}}", stream_path());
    g_assert_no_errno(stat(stream_path(), &st));
    unlink(stream_path());
    report((double)st.st_size / KiB, "migration.%s.size", name);
}

/* With a return path, the source's figure includes the target's loading. */
static void report_downtime(Machine *m, const char *name)
{
    g_autofree char *uri = g_strconcat("unix:", stream_path(), NULL);
    Machine *target = machine_start(RAM_BYTES, "%s -incoming %s", m->arguments,
                                    uri);
    g_autoptr(QDict) statistics = NULL;

    g_free(qtest_hmp(target->qts, "migrate_set_capability return-path on"));
    g_free(qtest_hmp(m->qts, "migrate_set_capability return-path on"));
    g_free(qtest_hmp(m->qts, "migrate_set_parameter max-bandwidth 100G"));
    g_free(qtest_hmp(m->qts, "migrate_set_parameter downtime-limit 1"));
    g_free(qtest_hmp(m->qts, "migrate %s", uri));
    statistics = await_migration(m, "completed");
    report(qdict_get_int(statistics, "downtime"), "migration.%s.downtime",
           name);
    machine_stop(target);
}

static void measure(const char *name, int qps, size_t registered)
{
    g_autofree char *arguments = device_arguments(1, "hubport,hubid=0", "");
    Machine *m;

    if (!qps) {
        *strstr(arguments, "-device pvrdma") = '\0';
    }
    m = machine_start(RAM_BYTES, "%s", arguments);
    if (qps) {
        Endpoint *first = ENDPOINT(device_probe(m, 1));

        for (int i = 0; i < qps; i++) {
            Endpoint *ep = i ? ENDPOINT(first->dev, .beside = first, .depth = 4)
                             : first;

            endpoint_connect(ep, ep, &(Path) {});
            POST(ep, RDMA_READ, .length = 8);
            EXPECT(ep, 0, SUCCESS);
        }
        if (registered) {
            command_ok(first->dev, huge_mr_command(first, registered));
        }
    }
    report_size(m, name);
    report_downtime(m, name);
    machine_stop(m);
}

void bench_migration(void)
{
    measure("none", 0, 0);
    measure("few", 10, 0);
    measure("many", 1000, 0);
    measure("gibibyte", 10, GiB);
}
