/*
 * Which host each guest address is on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/gid-map.h"
#include "qapi/error.h"
#include "qemu/cutils.h"

#define GID_BITS 128

typedef struct RdmaGidRoute {
    RdmaGid guest;
    RdmaGid host;
    unsigned bits;
} RdmaGidRoute;

static bool rdma_gid_route_parse(char *text, RdmaGidRoute *route)
{
    char *prefix = strsep(&text, "=");
    unsigned width = rdma_gid_parse(strsep(&prefix, "/"), &route->guest);
    unsigned bits = width;

    if (!width || !text || !rdma_gid_parse(text, &route->host) ||
        (prefix && qemu_strtoui(prefix, NULL, 10, &bits)) || bits > width) {
        return false;
    }
    route->bits = GID_BITS - width + bits;
    return true;
}

bool rdma_gid_map_set(RdmaGidMap *map, const char *text, Error **errp)
{
    g_autoptr(GArray) routes = g_array_new(false, false, sizeof(RdmaGidRoute));
    g_auto(GStrv) entries = g_strsplit_set(text, "; ", -1);

    for (char **entry = entries; *entry; entry++) {
        g_autofree char *scratch = g_strdup(*entry);
        RdmaGidRoute route;

        if (!**entry) {
            continue;
        }
        if (!rdma_gid_route_parse(scratch, &route)) {
            error_setg(errp, "gid-map: '%s' is not GUEST[/BITS]=HOST, as in "
                       "192.168.7.0/24=10.0.0.2", *entry);
            return false;
        }
        g_array_append_val(routes, route);
    }
    rdma_gid_map_clear(map);
    *map = (RdmaGidMap) { g_strdup(text), g_steal_pointer(&routes) };
    return true;
}

void rdma_gid_map_clear(RdmaGidMap *map)
{
    g_clear_pointer(&map->text, g_free);
    g_clear_pointer(&map->routes, g_array_unref);
}

static bool rdma_gid_route_covers(const RdmaGidRoute *route, const RdmaGid *gid)
{
    unsigned whole_bytes = route->bits / 8;
    unsigned more_bits = route->bits % 8;
    uint8_t difference;

    if (memcmp(&route->guest, gid, whole_bytes)) {
        return false;
    }
    if (!more_bits) {
        return true;
    }
    difference = route->guest.s6_addr[whole_bytes] ^ gid->s6_addr[whole_bytes];
    return difference >> (8 - more_bits) == 0;
}

const RdmaGid *rdma_gid_map_find(const RdmaGidMap *map, const RdmaGid *guest)
{
    const RdmaGidRoute *best = NULL;

    for (unsigned i = 0; map->routes && i < map->routes->len; i++) {
        RdmaGidRoute *route = &g_array_index(map->routes, RdmaGidRoute, i);

        if (rdma_gid_route_covers(route, guest) &&
            (!best || route->bits > best->bits)) {
            best = route;
        }
    }
    return best ? &best->host : NULL;
}
