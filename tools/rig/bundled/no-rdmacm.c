/*
 * The bundle's stand-in for a librdmacm that the host lacks
 *
 * It lets QEMU start, and has no channels. bundle.py adds the other functions,
 * which nobody can then call.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

void *rdma_create_event_channel(void)
{
    fputs("rdma_cm needs the host's own librdmacm, which is missing or too "
          "old: install rdma-core\n", stderr);
    errno = ENOSYS;
    return NULL;
}
