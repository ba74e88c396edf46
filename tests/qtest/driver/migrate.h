/*
 * Moving a machine to a new QEMU, by way of a file
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_MIGRATE_H
#define PVRDMA_TEST_MIGRATE_H

#include "qobject/qdict.h"
#include "machine.h"

const char *stream_path(void);
void save_begin(Machine *m);
/* Returns query-migrate's answer, once the migration has that status. */
QDict *await_migration(Machine *m, const char *status);
void save(Machine *m);
/* Of a machine that has been replaced */
bool load(Machine *m);
/* Replaces the machine, whose load must then succeed. */
void load_in_new_qemu(Machine *m, const char *more_arguments);
void migrate_by_file(Machine *m);

#endif
