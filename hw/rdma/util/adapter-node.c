/*
 * Noticing that an adapter of the host is being removed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/adapter-node.h"
#include "qemu/filemonitor.h"

struct AdapterNodeWatch {
    QFileMonitor *monitor;
    int64_t id;
    void (*gone)(void *opaque);
    void *opaque;
};

static void adapter_node_changed(int64_t id, QFileMonitorEvent event,
                                 const char *name, void *opaque)
{
    AdapterNodeWatch *watch = opaque;

    if (event == QFILE_MONITOR_EVENT_DELETED) {
        watch->gone(watch->opaque);
    }
}

AdapterNodeWatch *adapter_node_watch_new(const char *name, void (*gone)(void *),
                                         void *opaque)
{
    QFileMonitor *monitor = qemu_file_monitor_new(NULL);
    AdapterNodeWatch *watch;

    if (!monitor) {
        return NULL;
    }
    watch = g_new(AdapterNodeWatch, 1);
    *watch = (AdapterNodeWatch) { monitor, .gone = gone, .opaque = opaque };
    watch->id = qemu_file_monitor_add_watch(monitor, ADAPTER_NODES, name,
                                            adapter_node_changed, watch, NULL);
    return watch;
}

void adapter_node_watch_free(AdapterNodeWatch *watch)
{
    qemu_file_monitor_remove_watch(watch->monitor, ADAPTER_NODES,
                                   watch->id);
    qemu_file_monitor_free(watch->monitor);
    g_free(watch);
}

bool adapter_node_exists(const char *name)
{
    g_autofree char *path = g_build_filename(ADAPTER_NODES, name, NULL);

    return g_file_test(path, G_FILE_TEST_EXISTS);
}
