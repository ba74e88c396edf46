/*
 * Noticing that an adapter of the host is being removed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/adapter-node.h"
#include "qemu/filemonitor.h"

struct RdmaNodeWatch {
    QFileMonitor *monitor;
    int64_t id;
    void (*gone)(void *opaque);
    void *opaque;
};

static void rdma_node_changed(int64_t id, QFileMonitorEvent event,
                              const char *name, void *opaque)
{
    RdmaNodeWatch *watch = opaque;

    if (event == QFILE_MONITOR_EVENT_DELETED) {
        watch->gone(watch->opaque);
    }
}

RdmaNodeWatch *rdma_node_watch_new(const char *name, void (*gone)(void *),
                                   void *opaque)
{
    QFileMonitor *monitor = qemu_file_monitor_new(NULL);
    RdmaNodeWatch *watch;

    if (!monitor) {
        return NULL;
    }
    watch = g_new(RdmaNodeWatch, 1);
    *watch = (RdmaNodeWatch) { monitor, .gone = gone, .opaque = opaque };
    watch->id = qemu_file_monitor_add_watch(monitor, RDMA_ADAPTER_NODES, name,
                                            rdma_node_changed, watch, NULL);
    return watch;
}

void rdma_node_watch_free(RdmaNodeWatch *watch)
{
    qemu_file_monitor_remove_watch(watch->monitor, RDMA_ADAPTER_NODES,
                                   watch->id);
    qemu_file_monitor_free(watch->monitor);
    g_free(watch);
}

bool rdma_node_exists(const char *name)
{
    g_autofree char *path = g_build_filename(RDMA_ADAPTER_NODES, name, NULL);

    return g_file_test(path, G_FILE_TEST_EXISTS);
}
