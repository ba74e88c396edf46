/*
 * Address handles. The kernel has no part in them, as each request carries its
 * address.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"
#include <netinet/in.h>

#define PORT_SHIFT          24
#define TRAFFIC_CLASS_SHIFT 20
#define FLOW_LABEL_MASK     0xfffff
#define HAS_GRH             0x80

static bool is_multicast(const union ibv_gid *gid)
{
    struct in6_addr address;

    memcpy(&address, gid, sizeof(address));
    if (IN6_IS_ADDR_V4MAPPED(&address)) {
        return IN_MULTICAST(be32toh(address.s6_addr32[3]));
    }
    return IN6_IS_ADDR_MULTICAST(&address);
}

static int find_mac(Context *context, struct ibv_ah_attr *attr, uint8_t *mac)
{
    /* A signal would end the wait for the neighbour's answer. */
    HOLD_SIGNALS();
    /* Our device works out a group's MAC by itself. */
    if (is_multicast(&attr->grh.dgid) && !extension_greet(context) &&
        context->extended) {
        return 0;
    }
    return REAL(ibv_resolve_eth_l2_from_gid)(context->verbs, attr, mac, NULL)
        ? EHOSTUNREACH : 0;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *verbs_pd,
                                    struct ibv_ah_attr *attr)
{
    const struct ibv_global_route *route = &attr->grh;
    Pd *pd = (Pd *)verbs_pd;
    struct pvrdma_av av;
    int error;
    Ah *ah;

    if (!IS_OURS(verbs_pd)) {
        return REAL(ibv_create_ah)(verbs_pd, attr);
    }
    if (!attr->is_global || !attr->port_num ||
        attr->port_num > pd->context->stock.phys_port_cnt) {
        return fail_with(EINVAL);
    }
    av = (struct pvrdma_av) {
        .port_pd = attr->port_num << PORT_SHIFT | pd->id,
        .sl_tclass_flowlabel = route->traffic_class << TRAFFIC_CLASS_SHIFT |
                               (route->flow_label & FLOW_LABEL_MASK),
        .src_path_bits = HAS_GRH | attr->src_path_bits,
        .gid_index = route->sgid_index,
        .hop_limit = route->hop_limit,
    };
    memcpy(av.dgid, &route->dgid, sizeof(av.dgid));
    error = find_mac(pd->context, attr, av.dmac);
    if (error) {
        return fail_with(error);
    }
    ah = malloc(sizeof(*ah));
    if (!ah) {
        return NULL;
    }
    *ah = (Ah) { { verbs_pd->context, verbs_pd, OUR_HANDLE }, av };
    __atomic_fetch_add(&pd->num_ahs, 1, __ATOMIC_RELAXED);
    return &ah->verbs;
}

/* libibverbs' version would call an ibv_create_ah() that need not be ours. */
EXPORT struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd,
                                            struct ibv_wc *wc,
                                            struct ibv_grh *grh, uint8_t port)
{
    struct ibv_ah_attr attr;

    if (REAL(ibv_init_ah_from_wc)(pd->context, port, wc, grh, &attr)) {
        return NULL;
    }
    return ibv_create_ah(pd, &attr);
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ah)
{
    if (!IS_OURS(ah)) {
        return REAL(ibv_destroy_ah)(ah);
    }
    __atomic_fetch_sub(&((Pd *)ah->pd)->num_ahs, 1, __ATOMIC_RELEASE);
    free(ah);
    return 0;
}
