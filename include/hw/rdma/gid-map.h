/*
 * Which host each guest address is on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_GID_MAP_H
#define HW_RDMA_GID_MAP_H

#include "hw/rdma/types.h"

typedef struct GidMap {
    char *text;
    GArray *routes;
} GidMap;

/* Entries are "GUEST[/BITS]=HOST", as property_list_split() cuts them. */
bool gid_map_set(GidMap *map, const char *text, Error **errp);
void gid_map_clear(GidMap *map);
/* Returns the host's GID for the longest prefix that matches, or NULL. */
const RdmaGid *gid_map_find(const GidMap *map, const RdmaGid *guest);

#endif
