/*
 * Which node may map a file for writing
 *
 * Each node has its own copy of a mapped page, so two would overwrite each
 * other. We are not told of mappings, but can forbid them when a file is
 * opened. So the first node to open a file for reading and writing may map it,
 * until it has closed it. The lab's servers agree on that by locks in a file.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "server.h"
#include <err.h>

static int claims;

void mappings_init(const char *path)
{
    claims = open(path, O_RDWR | O_CREAT, 0600);
    if (claims < 0) {
        err(EXIT_FAILURE, "%s", path);
    }
}

static bool set_claim(const Node *node, short type)
{
    uint64_t byte = node->reported.st_ino ^ node->reported.st_dev << 40;
    struct flock range = {
        .l_type = type, .l_start = byte & INT64_MAX, .l_len = 1,
    };

    return !fcntl(claims, F_OFD_SETLK, &range);
}

bool mapping_allow(Node *node)
{
    if (!node->mappers && !set_claim(node, F_WRLCK)) {
        return false;
    }
    node->mappers++;
    return true;
}

void mapping_end(Node *node)
{
    if (!--node->mappers) {
        set_claim(node, F_UNLCK);
    }
}
