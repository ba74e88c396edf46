/*
 * Each rank of an MPI job passes a message on to the next, and checks its own.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <mpi.h>

#define SIZE (1 << 20)

int main(int argc, char **argv)
{
    static char sent[SIZE], received[SIZE];
    int rank, ranks, before;
    char host[64];

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    before = (rank + ranks - 1) % ranks;
    memset(sent, rank + 1, SIZE);
    MPI_Sendrecv(sent, SIZE, MPI_CHAR, (rank + 1) % ranks, 0, received, SIZE,
                 MPI_CHAR, before, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    memset(sent, before + 1, SIZE);
    gethostname(host, sizeof(host));
    printf("%s on %s\n", memcmp(sent, received, SIZE) ? "wrong" : "checked",
           host);
    MPI_Finalize();
    return 0;
}
