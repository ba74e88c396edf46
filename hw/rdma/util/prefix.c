/*
 * Ranges of IP addresses, and lists of them as users type them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/prefix.h"
#include "qapi/error.h"
#include "qemu/cutils.h"

#define GID_BITS 128
#define IP4_BITS 32

GStrv property_list_split(const char *text)
{
    GPtrArray *entries = g_ptr_array_new();
    g_auto(GStrv) pieces = g_strsplit_set(text, ";, ", -1);

    for (char **piece = pieces; *piece; piece++) {
        if (**piece) {
            g_ptr_array_add(entries, g_strdup(*piece));
        }
    }
    g_ptr_array_add(entries, NULL);
    return (GStrv)g_ptr_array_free(entries, false);
}

bool ip_prefix_parse(const char *text, IpPrefix *prefix)
{
    g_auto(GStrv) parts = g_strsplit(text, "/", 2);
    unsigned width = parts[0] ? gid_parse(parts[0], &prefix->base) : 0;
    unsigned bits = width;

    if (!width || (parts[1] && qemu_strtoui(parts[1], NULL, 10, &bits)) ||
        bits > width) {
        return false;
    }
    /* We print IPv4 as ::ffff:10.0.0.0, to which users add IPv4's length. */
    if (IN6_IS_ADDR_V4MAPPED(&prefix->base) && bits <= IP4_BITS) {
        width = IP4_BITS;
    }
    prefix->bits = GID_BITS - width + bits;
    return !IN6_IS_ADDR_V4MAPPED(&prefix->base) ||
           prefix->bits >= GID_BITS - IP4_BITS;
}

bool ip_prefix_covers(const IpPrefix *prefix, const RdmaGid *address)
{
    unsigned whole_bytes = prefix->bits / 8;
    unsigned more_bits = prefix->bits % 8;
    uint8_t difference;

    if (memcmp(&prefix->base, address, whole_bytes)) {
        return false;
    }
    if (!more_bits) {
        return true;
    }
    difference = prefix->base.s6_addr[whole_bytes] ^
                 address->s6_addr[whole_bytes];
    return difference >> (8 - more_bits) == 0;
}

GArray *ip_prefixes_parse(const char *property, const char *text,
                          Error **errp)
{
    g_autoptr(GArray) prefixes = g_array_new(false, false, sizeof(IpPrefix));
    g_auto(GStrv) entries = property_list_split(text);

    for (char **entry = entries; *entry; entry++) {
        IpPrefix prefix;

        if (!ip_prefix_parse(*entry, &prefix)) {
            error_setg(errp, "%s: '%s' is not ADDRESS[/BITS], as in "
                       "10.0.0.0/24 or fd00::/64", property, *entry);
            return NULL;
        }
        g_array_append_val(prefixes, prefix);
    }
    return g_steal_pointer(&prefixes);
}

bool ip_prefixes_cover(const GArray *prefixes, const RdmaGid *address)
{
    for (unsigned i = 0; i < prefixes->len; i++) {
        const IpPrefix *prefix = &g_array_index(prefixes, IpPrefix, i);

        /* "::/0" is all of IPv6, and does not cover mapped IPv4 addresses. */
        if (gids_share_ip_version(&prefix->base, address) &&
            ip_prefix_covers(prefix, address)) {
            return true;
        }
    }
    return false;
}
