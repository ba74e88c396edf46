/*
 * Whatever saves must load, whatever the guest has put in any field
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "qobject/qjson.h"
#include "qobject/qlist.h"
#include "standard-headers/linux/pci_regs.h"
#include "migrate.h"
#include "tests.h"

#define ENDPOINTS_PER_ROUND 24

/* A stream has a guest's values in big-endian order, one after the other. */
typedef struct Text {
    uint8_t bytes[32];
} Text;

static uint32_t below(GRand *rand, uint32_t limit)
{
    return g_rand_int_range(rand, 0, limit);
}

/* Random bytes, which mostly begin as a subsection of that part would. */
static Text random_text(GRand *rand, const char *part)
{
    Text text;

    for (int i = 0; i < sizeof(text.bytes); i++) {
        text.bytes[i] = g_rand_int(rand);
    }
    if (below(rand, 4)) {
        text.bytes[0] = 5;
        text.bytes[1] = strlen(part) + 1;
        memcpy(text.bytes + 2, part, strlen(part));
    }
    return text;
}

static uint64_t random_word(GRand *rand)
{
    return ldq_be_p(random_text(rand, "rdma/ring").bytes);
}

/* Sometimes a good one, so that the request gets under way. */
static PvrdmaSge random_sge(GRand *rand, Endpoint *ep)
{
    Text text = random_text(rand, below(rand, 2) ? "rdma/request" : "rdma/sge");

    if (below(rand, 3)) {
        return (PvrdmaSge) { ep->mr.iova, 8 << below(rand, 9), ep->mr.key };
    }
    return (PvrdmaSge) {
        ldq_be_p(text.bytes), ldl_be_p(text.bytes + 8),
        ldl_be_p(text.bytes + 12),
    };
}

static void post_random_send(GRand *rand, Endpoint *ep)
{
    const PvrdmaSge sges[] = { random_sge(rand, ep), random_sge(rand, ep) };
    PvrdmaSendHeader *wqe = post_send(ep, &(Wr) {
        .id = random_word(rand), .opcode = below(rand, 13),
        .flags = below(rand, 16), .imm = random_word(rand),
        .sges = sges, .num_sge = below(rand, 3), .no_doorbell = true,
    });
    Text text = random_text(rand, wqe->num_sge ? "rdma/sge" : "rdma/request");

    if (ep->type == RDMA_QP_RC) {
        wqe->wr.atomic.remote_addr = ldq_be_p(text.bytes);
        wqe->wr.atomic.compare_add = ldq_be_p(text.bytes + 8);
        wqe->wr.atomic.swap = ldq_be_p(text.bytes + 16);
    } else if (below(rand, 2)) {
        memcpy(wqe->wr.ud.av.dgid, text.bytes, sizeof(wqe->wr.ud.av.dgid));
    }
    doorbell_sq(ep);
}

static void register_random_memory(GRand *rand, Endpoint *ep)
{
    uint64_t page = random_word(rand) & -PAGE;
    PvrdmaCommand *cmd = mr_command(ep, ep->data, 1, RDMA_ACCESS_ALL);

    cmd->create_mr.start = random_word(rand) >> below(rand, 2);
    cmd->create_mr.directory = directory_of(ep->m, &page, 1);
    command(ep->dev, cmd);
}

static void add_random_endpoint(GRand *rand, Wire *w)
{
    Endpoint *ep = wire_connect(w, &(EndpointOptions) {
        .type = below(rand, 4) ? RDMA_QP_RC : RDMA_QP_UD,
        .kernel = below(rand, 2), .srq = below(rand, 2), .size = PAGE,
    }, &(Path) {
        .psn = random_word(rand) >> 32, .mtu = 256 << below(rand, 3),
    });
    PvrdmaSge sge = random_sge(rand, ep);

    register_random_memory(rand, ep);
    RECV(ep, .id = random_word(rand), .sges = &sge, .num_sge = 1);
    /* Nobody answers this, so the requests behind it stay. */
    POST(ep, SEND, .length = 8);
    for (int left = below(rand, 6); left; left--) {
        if (!below(rand, 8) && endpoint_state(ep) == RDMA_QPS_RTS) {
            endpoint_move(ep, RDMA_QPS_SQD);
        }
        post_random_send(rand, ep);
    }
    while (!below(rand, 3)) {
        PvrdmaReply *reply = DO(w->dev, QUERY_QP, .handle = ep->handle);

        INJECT(w, below(rand, FETCH_ADD + 1), reply->qp_attr.rq_psn,
               .addr = below(rand, 2) ? ep->mr.iova : random_word(rand),
               .rkey = ep->mr.key, .total = 512, .swap_add = random_word(rand),
               .length = below(rand, 2) * 256);
    }
}

static void randomize_device(GRand *rand, Device *dev)
{
    PvrdmaCommand *bind = CMD(CREATE_BIND, .bind.index = 2 + below(rand, 4),
                              .bind.type = PVRDMA_GID_ROCE_V2);
    Text text = random_text(rand, "PCIDevice");

    memcpy(bind->bind.gid, text.bytes, sizeof(bind->bind.gid));
    command_ok(dev, bind);
    /* The MSI-X table is saved as it lies in memory. */
    for (int at = 0; at < PCI_MSIX_ENTRY_VECTOR_CTRL; at += 4) {
        qtest_writel(dev->m->qts, dev->msix + at, ldl_le_p(text.bytes + at));
    }
}

/* What a QP waits for is not compared, as it starts again after a move. */
static GString *describe_objects(Device *dev)
{
    g_autoptr(QDict) info = device_query(dev, true);
    QDict *objects = qdict_get_qdict(info, "objects");
    const QListEntry *entry;

    QLIST_FOREACH_ENTRY(qdict_get_qlist(objects, "qps"), entry) {
        qdict_del(qobject_to(QDict, entry->value), "waiting");
        qdict_del(qobject_to(QDict, entry->value), "last-error");
    }
    return qobject_to_json(QOBJECT(objects));
}

static void assert_random_state_loads(uint32_t seed)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(seed);
    g_autoptr(GString) before = NULL, after = NULL;
    /* Dropping every packet keeps the wire from filling up. */
    Wire *w = wire_start(",fault-drop=1");

    g_test_message("seed %u", seed);
    for (int i = 0; i < ENDPOINTS_PER_ROUND; i++) {
        add_random_endpoint(rand, w);
    }
    randomize_device(rand, w->dev);
    machine_settle(w->m);
    before = describe_objects(w->dev);
    migrate_by_file(w->m);
    after = describe_objects(w->dev);
    g_assert_cmpstr(after->str, ==, before->str);
    wire_stop(w);
}

static void test_random_states(void)
{
    uint32_t seeds = g_test_slow() ? 1000 : 12;

    for (uint32_t seed = 1; seed <= seeds; seed++) {
        assert_random_state_loads(seed);
    }
}

TESTS(any_state_tests)
{
    plain_test(BUILT_IN | LONG, "migration/any-state", test_random_states);
}
