/*
 * Starting QEMU with one of the quirks of quirks.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "quirk.h"

static int qemus_end = -1;

void quirk_begin(const char *quirk)
{
    g_setenv("PVRDMA_QUIRK", quirk, true);
    g_setenv("LD_PRELOAD", QUIRKS_LIBRARY, true);
}

void quirk_end(void)
{
    g_unsetenv("LD_PRELOAD");
    if (qemus_end >= 0) {
        close(qemus_end);
        qemus_end = -1;
    }
}

int ibacm_begin(void)
{
    g_autofree char *fd = NULL;
    int ends[2];

    g_assert_no_errno(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    qemus_end = ends[1];
    fd = g_strdup_printf("%d", qemus_end);
    g_setenv("PVRDMA_QUIRK_FD", fd, true);
    quirk_begin("ibacm");
    return ends[0];
}

bool ibacm_is_asked(int ibacm)
{
    char byte;

    return recv(ibacm, &byte, 1, MSG_DONTWAIT) == 1;
}

void ibacm_answer(int ibacm)
{
    g_assert_cmpint(write(ibacm, "", 1), ==, 1);
}
