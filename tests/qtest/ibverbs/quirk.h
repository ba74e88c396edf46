/*
 * Starting QEMU with one of the quirks of quirks.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_QUIRK_H
#define PVRDMA_TEST_QUIRK_H

/* If this is false, the test has been skipped. */
bool can_preload(void);
/* Each QEMU that starts between these two has the quirk. */
void quirk_begin(const char *quirk);
void quirk_end(void);

/* Begins the quirk "ibacm", and returns the socket on which to play that. */
int ibacm_begin(void);
bool ibacm_is_asked(int ibacm);
void ibacm_answer(int ibacm);

#endif
