/*
 * A real vCPU that writes to the device, while the test goes on
 *
 * The device lets go of QEMU's lock only for a vCPU, and qtest's accesses come
 * from the main loop. This one's firmware sleeps, and makes one write at each
 * NMI.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sched.h>
#include "qemu/atomic.h"
#include "vcpu.h"

#define MAILBOX     0x1000
#define APIC_MSI    0xfee00000
#define MSI_NMI     0x400

typedef struct Mailbox {
    uint32_t addr;      /* cleared when the write has returned */
    uint32_t value;
    uint32_t ready;
} Mailbox;

/* It lies at 0xffff0000. */
static const uint8_t firmware[64 * KiB] = {
    0x2e, 0x66, 0x0f, 0x01, 0x16, 0x60, 0x00,       /* lgdtl %cs:0x60 */
    0x2e, 0x66, 0x0f, 0x01, 0x1e, 0x68, 0x00,       /* lidtl %cs:0x68 */
    0x0f, 0x20, 0xc0, 0x0c, 0x01, 0x0f, 0x22, 0xc0, /* set CR0.PE */
    0x66, 0xea, 0x20, 0x00, 0xff, 0xff, 0x08, 0x00, /* ljmpl $8, $0xffff0020 */

    [0x20] =
    0xb8, 0x10, 0x00, 0x00, 0x00,                   /* mov $16, %eax */
    0x8e, 0xd8, 0x8e, 0xd0,                         /* to %ds and %ss */
    0xbc, 0x00, 0x30, 0x00, 0x00,                   /* mov $0x3000, %esp */
    0xa3, 0x08, 0x10, 0x00, 0x00,                   /* mov %eax, ready */
    0xf4, 0xeb, 0xfd,                               /* hlt, for ever */

    [0x40] =                                        /* the NMI's handler */
    0xa1, 0x00, 0x10, 0x00, 0x00,                   /* mov addr, %eax */
    0x8b, 0x1d, 0x04, 0x10, 0x00, 0x00,             /* mov value, %ebx */
    0x89, 0x18,                                     /* mov %ebx, (%eax) */
    0x31, 0xc0, 0xa3, 0x00, 0x10, 0x00, 0x00,       /* clear addr */
    0xcf,                                           /* iret */

    [0x60] = 0x17, 0x00, 0x70, 0x00, 0xff, 0xff,    /* where the GDT is */
    [0x68] = 0x17, 0x00, 0x90, 0x00, 0xff, 0xff,    /* where the IDT is */
    [0x78] = 0xff, 0xff, 0, 0, 0, 0x9b, 0xcf, 0,    /* a flat code segment */
    [0x80] = 0xff, 0xff, 0, 0, 0, 0x93, 0xcf, 0,    /* a flat data segment */
    [0xa0] = 0x40, 0, 8, 0, 0, 0x8e, 0xff, 0xff,    /* the NMI's gate */

    [0xfff0] = 0xe9, 0x0d, 0x00,                    /* at reset: jmp 0 */
};

static Mailbox *mailbox_of(Machine *m)
{
    return (Mailbox *)(m->ram + MAILBOX);
}

void vcpu_write_firmware(int fd)
{
    g_assert_cmpint(write(fd, firmware, sizeof(firmware)), ==,
                    sizeof(firmware));
}

void vcpu_start_write(Machine *m, uint32_t addr, uint32_t value)
{
    Mailbox *mailbox = mailbox_of(m);

    AWAIT(m, qatomic_read(&mailbox->ready));
    g_assert_false(vcpu_is_writing(m));
    mailbox->value = value;
    qatomic_store_release(&mailbox->addr, addr);
    qtest_writel(m->qts, APIC_MSI, MSI_NMI);
}

bool vcpu_is_writing(Machine *m)
{
    return qatomic_load_acquire(&mailbox_of(m)->addr);
}

static cpu_set_t all_cores, other_cores;

static void confine(pid_t thread, const cpu_set_t *cores)
{
    g_assert_no_errno(sched_setaffinity(thread, sizeof(*cores), cores));
}

bool cores_divide(Machine *m)
{
    cpu_set_t this_core;

    g_assert_no_errno(sched_getaffinity(0, sizeof(all_cores), &all_cores));
    if (CPU_COUNT(&all_cores) < 2) {
        g_test_skip("its race needs two cores");
        return false;
    }
    CPU_ZERO(&this_core);
    CPU_SET(sched_getcpu(), &this_core);
    CPU_XOR(&other_cores, &all_cores, &this_core);
    confine(0, &this_core);
    confine(qtest_pid(m->qts), &this_core);
    return true;
}

void cores_cross(void)
{
    confine(0, &other_cores);
}

void cores_unite(Machine *m)
{
    confine(0, &all_cores);
    confine(qtest_pid(m->qts), &all_cores);
}
