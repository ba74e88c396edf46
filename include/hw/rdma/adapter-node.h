/*
 * Noticing that an adapter of the host is being removed
 *
 * rxe raises no event for a removal. The device node goes, and the removal then
 * waits until everybody has closed the adapter.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ADAPTER_NODE_H
#define HW_RDMA_ADAPTER_NODE_H

#define ADAPTER_NODES "/dev/infiniband"

typedef struct AdapterNodeWatch AdapterNodeWatch;

/*
 * The name is such as "uverbs0". The main loop calls `gone`, which must not
 * free the watch. Returns NULL if the host cannot watch files.
 */
AdapterNodeWatch *adapter_node_watch_new(const char *name, void (*gone)(void *),
                                         void *opaque);
void adapter_node_watch_free(AdapterNodeWatch *watch);
bool adapter_node_exists(const char *name);

#endif
