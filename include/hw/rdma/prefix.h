/*
 * Ranges of IP addresses, and lists of them as users type them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_PREFIX_H
#define HW_RDMA_PREFIX_H

#include "hw/rdma/types.h"

/* An IPv4 prefix is mapped into IPv6, and so has 96 bits more. */
typedef struct IpPrefix {
    RdmaGid base;
    unsigned bits;
} IpPrefix;

/* Split a property at semicolons, commas and spaces. No entry is empty. */
GStrv property_list_split(const char *text);

/* The text is "ADDRESS[/BITS]". */
bool ip_prefix_parse(const char *text, IpPrefix *prefix);
bool ip_prefix_covers(const IpPrefix *prefix, const RdmaGid *address);

/* Returns an array of IpPrefix. An error names the property. */
GArray *ip_prefixes_parse(const char *property, const char *text,
                          Error **errp);
bool ip_prefixes_cover(const GArray *prefixes, const RdmaGid *address);

#endif
