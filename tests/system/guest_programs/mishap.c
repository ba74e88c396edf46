/*
 * A module for the guest's kernel, which goes wrong as it is loaded
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <linux/module.h>

static char *kind = "";
module_param(kind, charp, 0);

int *mishap_nowhere;

static int __init mishap_begin(void)
{
    WARN(!strcmp(kind, "warning"), "a known mishap\n");
    WARN(!strcmp(kind, "other"), "another mishap\n");
    if (!strcmp(kind, "oops")) {
        WRITE_ONCE(*mishap_nowhere, 1);
    }
    return -EAGAIN;
}
module_init(mishap_begin);

MODULE_DESCRIPTION("Goes wrong on demand");
MODULE_LICENSE("GPL");
