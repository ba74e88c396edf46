/*
 * Which host each guest address is on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_GID_MAP_H
#define HW_RDMA_GID_MAP_H

#include "hw/rdma/types.h"

typedef struct RdmaGidMap {
    char *text;
    GArray *routes;
} RdmaGidMap;

/*
 * The text has entries "GUEST[/BITS]=HOST", separated by spaces or semicolons.
 */
bool rdma_gid_map_set(RdmaGidMap *map, const char *text, Error **errp);
void rdma_gid_map_clear(RdmaGidMap *map);
/* Returns the host's GID for the longest prefix that matches, or NULL. */
const RdmaGid *rdma_gid_map_find(const RdmaGidMap *map, const RdmaGid *guest);

#endif
