/*
 * The bundle's stand-in for a libibverbs that the host lacks
 *
 * It lets QEMU start, and has no devices. bundle.py adds the other functions,
 * which nobody can then call.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

void *ibv_get_device_list(int *count)
{
    fputs("ibdev needs the host's own libibverbs, which is missing or too old: "
          "install rdma-core\n", stderr);
    errno = ENOSYS;
    return NULL;
}
