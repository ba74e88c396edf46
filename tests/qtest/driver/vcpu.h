/*
 * A real vCPU that writes to the device, while the test goes on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_VCPU_H
#define PVRDMA_TEST_VCPU_H

#include "machine.h"

/* Among a machine's arguments, this gives it one. Its clock is then real. */
#define WITH_VCPU " -accel tcg"

void vcpu_write_firmware(int fd);
void vcpu_start_write(Machine *m, uint32_t addr, uint32_t value);
bool vcpu_is_writing(Machine *m);

/*
 * A thread that plays a vCPU races with the device only from another core, and
 * the host likes to put a thread on the core of the one that wakes it.
 *
 * This confines QEMU's main loop and the caller to one core. If there is no
 * other, it marks the test as skipped and returns false.
 */
bool cores_divide(Machine *m);
/* Moves the calling thread to the other cores. */
void cores_cross(void);
void cores_unite(Machine *m);

#endif
