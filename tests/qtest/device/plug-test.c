/*
 * The doorbells' BAR behind a bridge, which depends on how the device came
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "standard-headers/linux/pci_regs.h"
#include "migrate.h"
#include "tests.h"

#define BRIDGE  "-device pci-bridge,id=bridge,chassis_nr=1,addr=3,shpc=on"
#define NIC     "vmxnet3,bus=bridge,addr=1.0,multifunction=on,romfile="
#define RDMA    "pvrdma,bus=bridge,addr=1.1"

#define BRIDGE_CONFIG   (3 << 11)
#define RDMA_CONFIG     (1 << 16 | 1 << 11 | 1 << 8)

#define WIDE (PCI_BASE_ADDRESS_MEM_TYPE_64 | PCI_BASE_ADDRESS_MEM_PREFETCH)

static uint32_t config_swap(Machine *m, uint32_t where, uint32_t value)
{
    config_write(m, where, value);
    return config_read(m, where);
}

/* As firmware finds a BAR's size and type */
static uint64_t probe_doorbells(Machine *m)
{
    uint32_t low, high;

    config_swap(m, BRIDGE_CONFIG | PCI_PRIMARY_BUS, 0x010100);
    low = config_swap(m, RDMA_CONFIG | PCI_BASE_ADDRESS_2, UINT32_MAX);
    high = config_swap(m, RDMA_CONFIG | PCI_BASE_ADDRESS_3, UINT32_MAX);
    return (uint64_t)high << 32 | low;
}

static void hot_plug(Machine *m)
{
    g_autofree char *rdma = qtest_hmp(m->qts, "device_add " RDMA);
    g_autofree char *nic = qtest_hmp(m->qts, "device_add " NIC);

    g_assert_cmpstr(rdma, ==, "");
    g_assert_null(strstr(nic, "Error"));
}

static void test_hot_plugged_bar(void)
{
    Machine *m = machine_start(4 * MiB, BRIDGE);

    hot_plug(m);
    g_assert_cmphex(probe_doorbells(m), ==, -2 * MiB | WIDE);
    save(m);
    load_in_new_qemu(m, "-device " NIC " -device " RDMA);
    g_assert_cmphex(probe_doorbells(m), ==, -2 * MiB | WIDE);
    machine_stop(m);
}

static void test_cold_plugged_bar(void)
{
    Machine *m = machine_start(4 * MiB,
                               BRIDGE " -device " NIC " -device " RDMA);

    g_assert_cmphex(probe_doorbells(m), ==, (uint32_t)(-2 * MiB));
    save(m);
    m->arguments[strlen(BRIDGE)] = '\0';
    machine_replace(m, "");
    hot_plug(m);
    g_assert_true(load(m));
    g_assert_cmphex(probe_doorbells(m), ==, (uint32_t)(-2 * MiB));
    machine_stop(m);
}

TESTS(plug_tests)
{
    plain_test(BUILT_IN, "plug/hot-plugged-bar", test_hot_plugged_bar);
    plain_test(BUILT_IN, "plug/cold-plugged-bar", test_cold_plugged_bar);
}
