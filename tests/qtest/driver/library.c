/*
 * The test in the role of the guest library
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "library.h"

PvrdmaCommand *request_command(Endpoint *ep, void *pages)
{
    return mr_command(ep, pages, 2 * PAGE,
                      RDMA_ACCESS_LOCAL_WRITE | PVRDMA_EXT_ACCESS_REQUEST);
}

PvrdmaExtRequest ask_with_keys(Endpoint *ep, PvrdmaExtRequest request,
                               const uint32_t *keys, size_t num_keys)
{
    uint8_t *pages = ram_alloc(ep->m, 2 * PAGE);
    Mr mr;

    request.magic = PVRDMA_EXT_MAGIC;
    memcpy(pages, &request, sizeof(request));
    if (num_keys) {
        memcpy(pages + PAGE, keys, num_keys * sizeof(*keys));
    }
    mr = mr_create(ep, request_command(ep, pages), pages);
    DO(ep->dev, DESTROY_MR, .handle = mr.handle);
    memcpy(&request, pages, sizeof(request));
    return request;
}

PvrdmaExtRequest ask(Endpoint *ep, uint32_t error, PvrdmaExtRequest request)
{
    request = ask_with_keys(ep, request, NULL, 0);
    g_assert_true(request.answered);
    g_assert_cmpuint(request.error, ==, error);
    return request;
}

Mr mailbox_new(Endpoint *ep)
{
    ASK(ep, 0, HELLO);
    return mr_new(ep, PAGE, RDMA_ACCESS_LOCAL_WRITE);
}

PvrdmaExtRequest ring_mailbox(Endpoint *ep, const Mr *mailbox, uint32_t key,
                              PvrdmaExtRequest request)
{
    request.magic = PVRDMA_EXT_MAGIC;
    memcpy(mailbox->data, &request, sizeof(request));
    doorbell(ep->dev, ep->context, PVRDMA_EXT_DOORBELL, key);
    memcpy(&request, mailbox->data, sizeof(request));
    return request;
}

uint64_t cqe_time(PvrdmaCqe cqe)
{
    return ldq_le_p((uint8_t *)&cqe + PVRDMA_EXT_CQE_TIME);
}

Srq *srq_new(Endpoint *ep, uint32_t depth)
{
    Srq *srq = host_alloc(ep->m, sizeof(*srq));

    srq->handle = command_ok(ep->dev, srq_command(ep, depth, srq))->handle;
    return srq;
}

void vouch_for(Endpoint *ep, const Srq *srq)
{
    DO(ep->dev, QUERY_SRQ, .handle = srq->handle);
}

Srq *resize_srq(Endpoint *ep, uint32_t depth)
{
    Srq *old = ep->srq;

    ep->srq = srq_new(ep, depth);
    vouch_for(ep, old);
    vouch_for(ep, ep->srq);
    ASK(ep, 0, REPLACE_SRQ, .key = old->handle, .count = ep->srq->handle);
    return old;
}

Mr indirect_mr_new(Endpoint *ep, uint64_t iova, Mr *pieces, size_t count)
{
    g_autofree uint32_t *keys = g_new(uint32_t, count);
    uint8_t *data = ram_alloc(ep->m, count * PAGE);
    PvrdmaExtRequest request = {
        .op = PVRDMA_EXT_CREATE_INDIRECT_MR,
        .iova = iova,
        .length = count * PAGE,
        .access = RDMA_ACCESS_ALL | RDMA_ACCESS_MW_BIND,
        .piece_shift = PVRDMA_PAGE_SHIFT,
        .count = count,
    };

    for (size_t i = 0; i < count; i++) {
        uint8_t *page = data + i * PAGE;
        PvrdmaCommand *cmd = mr_command(ep, page, PAGE,
                                        RDMA_ACCESS_LOCAL_WRITE);

        pieces[i] = mr_create(ep, cmd, page);
        keys[i] = pieces[i].key;
    }
    request.base = pieces[0].iova;
    request = ask_with_keys(ep, request, keys, count);
    g_assert_true(request.answered && !request.error);
    return (Mr) { .key = request.key, .iova = iova, .data = data };
}

uint32_t window_new(Endpoint *ep, int type)
{
    ASK(ep, 0, HELLO);
    return ASK(ep, 0, CREATE_WINDOW, .count = type).key;
}

Mr post_bind(Endpoint *ep, uint32_t key, const Mr *mr, uint32_t offset,
             uint32_t length, uint32_t access)
{
    PvrdmaSge sge = { .addr = mr->iova + offset, .lkey = mr->key };

    POST(ep, RDMA_WRITE_WITH_IMM, .id = key, .flags = PVRDMA_EXT_SEND_BIND,
         .sges = &sge, .num_sge = 1, .imm = access,
         .remote = &(Mr) { .key = key, .iova = length });
    return (Mr) {
        .key = key,
        .iova = access & RDMA_ACCESS_ZERO_BASED ? 0 : sge.addr,
        .data = mr->data + offset,
    };
}

Endpoint *uc_endpoint_new(Device *dev, const EndpointOptions *options)
{
    Endpoint *ep = endpoint_new(dev, options);

    ASK(ep, 0, MAKE_UC, .qpn = ep->qpn);
    return ep;
}

RdmaGid group_gid(int kind, int number)
{
    RdmaGid gid;

    inet_pton(AF_INET6,
              kind == GID_IPV4 ? "::ffff:239.129.2.0" : "ff0e::102:300", &gid);
    gid.s6_addr[15] = number;
    return gid;
}

void change_group(Endpoint *ep, uint32_t op, uint32_t error, RdmaGid group)
{
    PvrdmaExtRequest request = { .op = op, .qpn = ep->qpn };

    memcpy(request.gid, &group, sizeof(group));
    ask(ep, error, request);
}

PvrdmaSendHeader *post_to_group(Endpoint *ep, RdmaGid group, uint32_t length)
{
    PvrdmaSendHeader *wqe = POST(ep, SEND, .length = length,
                                 .no_doorbell = true);

    wqe->wr.ud.remote_qpn = RDMA_MULTICAST_QPN;
    memcpy(wqe->wr.ud.av.dgid, &group, sizeof(group));
    return wqe;
}

void send_to_group(Endpoint *ep, RdmaGid group, uint32_t length)
{
    post_to_group(ep, group, length);
    doorbell_sq(ep);
    EXPECT(ep, 0, SUCCESS);
}
