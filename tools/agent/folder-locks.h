/*
 * Refusing a lock on a folder that other nodes have too
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef AGENT_FOLDER_LOCKS_H
#define AGENT_FOLDER_LOCKS_H

/* Returns a descriptor that is readable when a job has called flock(). */
int folder_locks_watch(void);
void folder_locks_answer(int watch);

#endif
