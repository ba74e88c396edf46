/*
 * QEMU in the fuzzer's own process, and the device seen from within
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "io/channel-buffer.h"
#include "migration/qemu-file.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "system/qtest.h"
#include "system/system.h"
#include "../../../hw/rdma/vmw/pvrdma.h"
#include "machine.h"
#include "fuzz.h"

static QTestState *client;
static char **arguments;    /* QEMU keeps pointers into these */
static PvrdmaState *device;

static QTestState *inside_launch(const char *words)
{
    g_autofree char *line = g_strconcat(
        "qemu -display none -accel qtest -qtest /dev/null -qtest-log none ",
        words, NULL);
    int count;

    g_assert_true(g_shell_parse_argv(line, &count, &arguments, NULL));
    qtest_server_set_send_handler(qtest_client_inproc_recv, &client);
    qtest_inproc_init(&client, false, "x86_64", qtest_server_inproc_recv);
    qemu_init(count, arguments);
    /* Nobody would look at what QEMU's handlers ask for. */
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    device = PVRDMA(object_resolve_path_type("", TYPE_PVRDMA, NULL));
    return client;
}

static void inside_main_loop(void)
{
    for (int i = 0; i < 3; i++) {
        main_loop_wait(true);
    }
}

void inside_take_over_machines(void)
{
    machine_launcher = inside_launch;
    machine_main_loop = inside_main_loop;
}

GByteArray *inside_save(void)
{
    g_autoptr(QIOChannelBuffer) buffer = qio_channel_buffer_new(0);
    QEMUFile *f = qemu_file_new_output(QIO_CHANNEL(buffer));
    GByteArray *stream = g_byte_array_new();

    pvrdma_save(&(RdmaStream) { f, RDMA_STREAM_VERSION }, device);
    qemu_fflush(f);
    g_byte_array_append(stream, buffer->data, buffer->usage);
    qemu_fclose(f);
    return stream;
}

bool inside_load(const uint8_t *stream, size_t size, Error **errp)
{
    g_autoptr(QIOChannelBuffer) buffer = qio_channel_buffer_new(size + 1);
    QEMUFile *f = qemu_file_new_input(QIO_CHANNEL(buffer));
    bool loaded;

    memcpy(buffer->data, stream, size);
    buffer->usage = size;
    loaded = pvrdma_load(&(RdmaStream) { f, RDMA_STREAM_VERSION }, device,
                         errp);
    qemu_fclose(f);
    rdma_device_wake(&device->rdma);
    return loaded;
}

void inside_describe(void)
{
    qapi_free_RdmaDeviceInfo(rdma_device_describe(&device->rdma));
    qapi_free_RdmaObjectsInfo(rdma_objects_describe(&device->rdma, NULL));
}

void inside_reset(void)
{
    RdmaDevice *dev = &device->rdma;

    pvrdma_reset(device);
    rdma_device_finish_reset(dev);
    g_assert_cmpuint(dev->qps.count + dev->cqs.count + dev->srqs.count +
                     dev->mrs.count + dev->pds.count, ==, 0);
    g_assert_cmpuint(dev->registered_pages, ==, 0);
    for (int kind = 0; kind < RDMA_BUDGETS; kind++) {
        g_assert_cmpuint(dev->budgets[kind].used, ==, 0);
    }
}
