/*
 * The links, and the path to each peer, as the operator sees them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "link.h"

/* A guest can have thousands of peers, and the monitor holds the BQL. */
#define MAX_PATHS 256

void roce_info_add_reason(RdmaPathInfo *path, RdmaLinkKind kind,
                          const char *reason)
{
    strList **tail = &path->why;

    while (*tail) {
        tail = &(*tail)->next;
    }
    QAPI_LIST_APPEND(tail, g_strdup_printf("not %s: %s",
                                           RdmaLinkKind_str(kind), reason));
}

static RdmaPathInfo *roce_info_for_peer(RoceLinks *links, const RoceEnds *ends)
{
    RdmaPathInfo *path = g_new0(RdmaPathInfo, 1);
    RoceLink *link;

    path->peer = g_strdup(gid_text(ends->dgid).text);
    path->source = g_strdup(gid_text(ends->sgid).text);
    QSIMPLEQ_FOREACH(link, &links->all, next) {
        if (link->ops->explain && link->ops->explain(link, ends, path)) {
            break;
        }
    }
    return path;
}

/* Each pair of GIDs is described once. */
static RdmaPathInfoList *roce_info_for_peers(RoceLinks *links, GArray *peers)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(
        g_bytes_hash, g_bytes_equal, (GDestroyNotify)g_bytes_unref, NULL);
    RdmaPathInfoList *paths = NULL, **tail = &paths;

    for (int i = 0; i < peers->len && g_hash_table_size(seen) < MAX_PATHS;
         i++) {
        const RoceEnds *ends = &g_array_index(peers, RoceEnds, i);
        RdmaGid pair[] = { *ends->sgid, *ends->dgid };

        if (!rdma_gid_is_bound(links->dev, ends->dgid) &&
            g_hash_table_add(seen, g_bytes_new(pair, sizeof(pair)))) {
            QAPI_LIST_APPEND(tail, roce_info_for_peer(links, ends));
        }
    }
    return paths;
}

void roce_links_describe(RoceLinks *links, GArray *peers, RdmaDeviceInfo *info)
{
    RoceLink *link;

    QSIMPLEQ_FOREACH(link, &links->all, next) {
        if (link->ops->describe) {
            link->ops->describe(link, &info->links);
        }
        if (link->ops->list_peers) {
            link->ops->list_peers(link, peers);
        }
    }
    info->paths = roce_info_for_peers(links, peers);
}
