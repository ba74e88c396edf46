/*
 * mapped-write FILE: stores to a shared mapping, write()s beside it, and then
 * stores again. It stays, with that page dirty, until it is killed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>

int main(int argc, char **argv)
{
    int file = open(argv[1], O_RDWR | O_CREAT, 0666);
    char *page, seen;

    MUST(write(file, "...", 3) == 3);
    page = mmap(NULL, 3, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MUST(page != MAP_FAILED);
    page[0] = 'a';
    MUST(pread(file, &seen, 1, 0) == 1 && seen == 'a');
    MUST(pwrite(file, "b", 1, 1) == 1 && page[1] == 'b');
    page[2] = 'c';
    puts("stored");
    fflush(stdout);
    pause();
    return 0;
}
