/*
 * Address handles for global IPv6 addresses, and for multicast groups
 *
 * The provider refuses a global address, though the device takes one. So we ask
 * the provider for a handle to a link-local address, and then put the real
 * address in the handle.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"
#include <malloc.h>
#include <netinet/in.h>

/*
 * The provider calls the function below to find a MAC. While the provider makes
 * a stand-in handle, we answer with the real destination's MAC.
 */
static __thread const uint8_t *known_mac;

EXPORT int ibv_resolve_eth_l2_from_gid(struct ibv_context *verbs,
                                       struct ibv_ah_attr *attr,
                                       uint8_t mac[ETHERNET_LL_SIZE],
                                       uint16_t *vlan)
{
    if (!known_mac) {
        return REAL(ibv_resolve_eth_l2_from_gid)(verbs, attr, mac, vlan);
    }
    memcpy(mac, known_mac, ETHERNET_LL_SIZE);
    if (vlan) {
        *vlan = UINT16_MAX;
    }
    return 0;
}

/* The provider may take the MAC from a link-local GID, in place of asking. */
static union ibv_gid link_local_gid(const uint8_t *mac)
{
    union ibv_gid gid = { .raw = { 0xfe, 0x80, [11] = 0xff, 0xfe } };

    /* This is the modified EUI-64 form, which inverts one bit of the MAC. */
    memcpy(&gid.raw[8], &mac[0], 3);
    memcpy(&gid.raw[13], &mac[3], 3);
    gid.raw[8] ^= 2;
    return gid;
}

static struct ibv_ah *ah_create_by_stand_in(struct ibv_pd *pd,
                                            const struct ibv_ah_attr *attr,
                                            const uint8_t *mac)
{
    struct ibv_ah_attr stand_in = *attr;
    struct ibv_ah *ah;
    void *dgid;

    stand_in.grh.dgid = link_local_gid(mac);
    known_mac = mac;
    ah = REAL(ibv_create_ah)(pd, &stand_in);
    known_mac = NULL;
    if (!ah) {
        return NULL;
    }
    /* We do not know the layout of the provider's handle, so we search it. */
    dgid = memmem(ah, malloc_usable_size(ah), &stand_in.grh.dgid,
                  sizeof(union ibv_gid));
    if (!dgid) {
        REAL(ibv_destroy_ah)(ah);
        return fail_with(EOPNOTSUPP);
    }
    memcpy(dgid, &attr->grh.dgid, sizeof(union ibv_gid));
    return ah;
}

static bool is_multicast(const struct in6_addr *address)
{
    if (IN6_IS_ADDR_V4MAPPED(address)) {
        return IN_MULTICAST(be32toh(address->s6_addr32[3]));
    }
    return IN6_IS_ADDR_MULTICAST(address);
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    Context *context = context_of(pd->context);
    uint8_t mac[ETHERNET_LL_SIZE] = {};
    struct in6_addr address;

    if (!context) {
        return REAL(ibv_create_ah)(pd, attr);
    }
    /* The provider refuses a handle without a GRH too, but sets no errno. */
    if (!attr->is_global) {
        return fail_with(EINVAL);
    }
    memcpy(&address, &attr->grh.dgid, sizeof(address));
    /* The device works out a group's MAC by itself. */
    if (is_multicast(&address) && context->extended) {
        return ah_create_by_stand_in(pd, attr, mac);
    }
    if (IN6_IS_ADDR_V4MAPPED(&address) || IN6_IS_ADDR_LINKLOCAL(&address) ||
        is_multicast(&address)) {
        return REAL(ibv_create_ah)(pd, attr);
    }
    if (REAL(ibv_resolve_eth_l2_from_gid)(pd->context, attr, mac, NULL)) {
        return fail_with(EHOSTUNREACH);
    }
    return ah_create_by_stand_in(pd, attr, mac);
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
