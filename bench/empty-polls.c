/*
 * empty-polls COUNT: poll a CQ that never has a completion
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <err.h>
#include <stdlib.h>
#include <infiniband/verbs.h>

int main(int argc, char **argv)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_cq *cq;
    struct ibv_wc wc;

    if (argc != 2 || !devices || !devices[0]) {
        errx(1, "give a count, in a guest that has an RDMA device");
    }
    context = ibv_open_device(devices[0]);
    cq = context ? ibv_create_cq(context, 1, NULL, NULL, 0) : NULL;
    if (!cq) {
        err(1, "cannot make a CQ");
    }
    for (int left = atoi(argv[1]); left > 0; left--) {
        if (ibv_poll_cq(cq, 1, &wc)) {
            errx(1, "the CQ is not empty");
        }
    }
    return 0;
}
