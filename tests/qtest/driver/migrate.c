/*
 * Moving a machine to a new QEMU, by way of a file
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migrate.h"
#include "pair.h"

const char *stream_path(void)
{
    return scratch_path("stream");
}

void save_begin(Machine *m)
{
    g_autofree char *uri = g_strconcat("file:", stream_path(), NULL);

    unlink(stream_path());
    qtest_qmp_assert_success(m->qts, "{'execute': 'migrate', 'arguments': "
                             "{'uri': %s}}", uri);
}

static QDict *query_migrate(Machine *m)
{
    return qtest_qmp_assert_success_ref(m->qts, "{'execute': 'query-migrate'}");
}

static bool migration_is(Machine *m, const char *status)
{
    g_autoptr(QDict) info = query_migrate(m);

    return !g_strcmp0(qdict_get_try_str(info, "status"), status);
}

QDict *await_migration(Machine *m, const char *status)
{
    Machine still = *m;

    still.steps_clock = false;
    AWAIT(&still, migration_is(m, status));
    return query_migrate(m);
}

void save(Machine *m)
{
    save_begin(m);
    qobject_unref(await_migration(m, "completed"));
}

bool load(Machine *m)
{
    g_autofree char *uri = g_strconcat("file:", stream_path(), NULL);
    Machine still = *m;

    qtest_qmp_assert_success(
        m->qts,
        "{'execute': 'migrate-incoming', "
        "'arguments': {'uri': %s, 'exit-on-error': false}}",
        uri);
    still.steps_clock = false;
    AWAIT(&still, migration_is(m, "completed") || migration_is(m, "failed"));
    return migration_is(m, "completed");
}

void migrate_by_file(Machine *m)
{
    save(m);
    load_in_new_qemu(m, "");
}

void load_in_new_qemu(Machine *m, const char *more_arguments)
{
    machine_replace(m, more_arguments);
    g_assert_true(load(m));
}
