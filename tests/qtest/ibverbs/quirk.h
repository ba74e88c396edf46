/*
 * Starting QEMU with one of the quirks of quirks.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_QUIRK_H
#define PVRDMA_TEST_QUIRK_H

/* The reason that a test with a quirk gives to needs_no_sanitizer() */
#define PRELOADS "a sanitizer's library must be the first that is loaded"

/* Each QEMU that starts between these two has the quirk. */
void quirk_begin(const char *quirk);
void quirk_end(void);

/* Begins the quirk "ibacm", and returns the socket on which to play that. */
int ibacm_begin(void);
bool ibacm_is_asked(int ibacm);
void ibacm_answer(int ibacm);

#endif
