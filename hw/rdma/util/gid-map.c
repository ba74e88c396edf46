/*
 * Which host each guest address is on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/gid-map.h"
#include "hw/rdma/prefix.h"
#include "qapi/error.h"

typedef struct RdmaGidRoute {
    IpPrefix guests;
    RdmaGid host;
} RdmaGidRoute;

static bool rdma_gid_route_parse(const char *text, RdmaGidRoute *route)
{
    g_auto(GStrv) sides = g_strsplit(text, "=", 2);

    return sides[1] && ip_prefix_parse(sides[0], &route->guests) &&
           gid_parse(sides[1], &route->host);
}

bool gid_map_set(GidMap *map, const char *text, Error **errp)
{
    g_autoptr(GArray) routes = g_array_new(false, false, sizeof(RdmaGidRoute));
    g_auto(GStrv) entries = property_list_split(text);

    for (char **entry = entries; *entry; entry++) {
        RdmaGidRoute route;

        if (!rdma_gid_route_parse(*entry, &route)) {
            error_setg(errp, "gid-map: '%s' is not GUEST[/BITS]=HOST, as in "
                       "192.168.7.0/24=10.0.0.2", *entry);
            return false;
        }
        g_array_append_val(routes, route);
    }
    gid_map_clear(map);
    *map = (GidMap) { g_strdup(text), g_steal_pointer(&routes) };
    return true;
}

void gid_map_clear(GidMap *map)
{
    g_clear_pointer(&map->text, g_free);
    g_clear_pointer(&map->routes, g_array_unref);
}

const RdmaGid *gid_map_find(const GidMap *map, const RdmaGid *guest)
{
    const RdmaGidRoute *best = NULL;

    for (unsigned i = 0; map->routes && i < map->routes->len; i++) {
        RdmaGidRoute *route = &g_array_index(map->routes, RdmaGidRoute, i);

        if (ip_prefix_covers(&route->guests, guest) &&
            (!best || route->guests.bits > best->guests.bits)) {
            best = route;
        }
    }
    return best ? &best->host : NULL;
}
