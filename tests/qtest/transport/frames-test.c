/*
 * Every kind of frame that the device sends, for test_frames.py to decode
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "library.h"
#include "tests.h"

/* These make one packet and three, each with padding at its end. */
static const uint32_t lengths[] = { 3, 2501 };

static void complete(Pair *p, Wr wr)
{
    bool takes_receive = wr.opcode != PVRDMA_WR_RDMA_WRITE &&
                         wr.opcode != PVRDMA_WR_RDMA_READ && !wr.compare_add;

    if (takes_receive) {
        RECV(p->b, .length = 4096);
    }
    post_send(p->a, &wr);
    EXPECT(p->a, 0, SUCCESS);
    if (takes_receive) {
        EXPECT(p->b, 0, SUCCESS);
    }
}

static void send_and_write(Pair *p)
{
    static const uint32_t opcodes[] = {
        PVRDMA_WR_SEND, PVRDMA_WR_SEND_WITH_IMM, PVRDMA_WR_RDMA_WRITE,
        PVRDMA_WR_RDMA_WRITE_WITH_IMM,
    };

    for (int i = 0; i < ARRAY_SIZE(opcodes); i++) {
        for (int j = 0; j < ARRAY_SIZE(lengths); j++) {
            complete(p, (Wr) { .opcode = opcodes[i], .length = lengths[j] });
        }
    }
}

static void rc_frames(Pair *p, const Path *path)
{
    pair_connect(p, &(EndpointOptions) {}, path);
    send_and_write(p);
    for (int i = 0; i < ARRAY_SIZE(lengths); i++) {
        complete(p, (Wr) { .opcode = PVRDMA_WR_RDMA_READ,
                           .length = lengths[i] });
    }
    complete(p, (Wr) { .opcode = PVRDMA_WR_ATOMIC_CMP_AND_SWP, .length = 8,
                       .compare_add = 1 });
    device_set(p->one, "fault-ecn", "1");
    complete(p, (Wr) { .opcode = PVRDMA_WR_ATOMIC_FETCH_AND_ADD, .length = 8,
                       .compare_add = 1 });
    device_set(p->one, "fault-ecn", "0");

    /* These get an RNR NAK, and then a NAK for a key that does not exist. */
    for (int i = 0; i < ARRAY_SIZE(lengths); i++) {
        pair_connect(p, &(EndpointOptions) { .kernel = true }, path);
        POST(p->a, SEND_WITH_INV, .length = lengths[i], .key = 0xbad00);
        machine_settle(p->m);
        RECV(p->b, .length = 4096);
        EXPECT(p->a, 0, REM_ACCESS_ERR);
    }
}

static void uc_frames(Pair *p, const Path *path)
{
    p->a = uc_endpoint_new(p->one, &(EndpointOptions) {});
    p->b = uc_endpoint_new(p->two, &(EndpointOptions) {});
    endpoints_connect(p->a, p->b, path);
    send_and_write(p);
}

static void test_every_kind(void)
{
    /* The two do not allow each other, so they only send advertisements. */
    const char *link = ",host-link=tcp:127.77.0.1,host-link-allow=::1/128";
    g_autofree char *with_capture = g_strdup_printf(
        "%s -object filter-dump,id=dump,netdev=net1,file='%s'", link,
        g_getenv("PVRDMA_CAPTURE") ?: "/dev/null");
    Pair p = pair_start_unlike(link, with_capture);

    for (int kind = GID_IPV4; kind <= GID_IPV6; kind++) {
        Path path = { .gid_kind = kind };

        rc_frames(&p, &path);
        uc_frames(&p, &path);
        pair_connect(&p, &(EndpointOptions) { .type = RDMA_QP_UD }, &path);
        complete(&p, (Wr) { .opcode = PVRDMA_WR_SEND, .length = 3 });
        complete(&p, (Wr) { .opcode = PVRDMA_WR_SEND_WITH_IMM, .length = 3 });
    }
    machine_stop(p.m);
}

TESTS(frames_tests)
{
    plain_test(ETHERNET, "frames/every-kind", test_every_kind);
}
