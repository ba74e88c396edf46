/*
 * Ranges of IP addresses, and lists of them as users type them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_PREFIX_H
#define HW_RDMA_PREFIX_H

#include "hw/rdma/types.h"

/* An IPv4 prefix is mapped into IPv6, and so has 96 bits more. */
typedef struct RdmaPrefix {
    RdmaGid base;
    unsigned bits;
} RdmaPrefix;

/* Cut a property into its entries, at semicolons and spaces. None is empty. */
GStrv rdma_list_split(const char *text);

/* The text is "ADDRESS[/BITS]". */
bool rdma_prefix_parse(const char *text, RdmaPrefix *prefix);
bool rdma_prefix_covers(const RdmaPrefix *prefix, const RdmaGid *address);

/* Returns an array of RdmaPrefix. An error names the property. */
GArray *rdma_prefixes_parse(const char *property, const char *text,
                            Error **errp);
bool rdma_prefixes_cover(const GArray *prefixes, const RdmaGid *address);

#endif
