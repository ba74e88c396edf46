/*
 * From a guest's addresses to the host's
 *
 * Native: the host port has the guest's GIDs. Mapped: the device uses one GID
 * of the host, and a peer is at its host's GID, by default this device's GID.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/socket-address.h"
#include "adapter.h"

QEMU_BUILD_BUG_ON(sizeof(union ibv_gid) != sizeof(RdmaGid));

/* How well a host GID suits as the source: higher is better, 0 is unusable. */
static int hca_gid_merit(Hca *h, const struct ibv_gid_entry *entry,
                         const RdmaGid *guest)
{
    const RdmaGid *gid = (const RdmaGid *)&entry->gid;

    if (entry->port_num != h->config->ibport ||
        entry->gid_type != IBV_GID_TYPE_ROCE_V2) {
        return 0;
    }
    if (h->config->native) {
        return IN6_ARE_ADDR_EQUAL(gid, guest);
    }
    if (h->config->gid_index >= 0) {
        return entry->gid_index == h->config->gid_index;
    }
    if (IN6_IS_ADDR_V4MAPPED(gid)) {
        return 3;
    }
    return IN6_IS_ADDR_LINKLOCAL(gid) ? 1 : 2;
}

/* The table is read each time, as the host's addresses come and go. */
static bool hca_source_gid(Hca *h, const RdmaGid *guest, bool same_version,
                           struct ibv_gid_entry *best)
{
    g_autofree struct ibv_gid_entry *table = g_new(struct ibv_gid_entry,
                                                   h->max_gids);
    ssize_t count = ibv_query_gid_table(h->context, table, h->max_gids, 0);
    int best_merit = 0;

    for (ssize_t i = 0; i < count; i++) {
        int merit = hca_gid_merit(h, &table[i], guest);

        if (same_version &&
            !gids_share_ip_version(guest, (RdmaGid *)&table[i].gid)) {
            continue;
        }
        if (merit > best_merit) {
            best_merit = merit;
            *best = table[i];
        }
    }
    return best_merit;
}

/* The adapter sends nothing out for an address of its own port. */
static bool hca_gid_is_on_host(Hca *h, const RdmaGid *gid)
{
    g_autofree struct ibv_gid_entry *table = g_new(struct ibv_gid_entry,
                                                   h->max_gids);
    ssize_t count = ibv_query_gid_table(h->context, table, h->max_gids, 0);

    for (ssize_t i = 0; i < count; i++) {
        if (table[i].port_num == h->config->ibport &&
            !memcmp(&table[i].gid, gid, sizeof(*gid))) {
            return true;
        }
    }
    return false;
}

bool hca_host_needs_tls(Hca *h, const RdmaGid *peer, const RdmaGid *host)
{
    return roce_needs_encryption(h->builtin, peer) &&
           !hca_gid_is_on_host(h, host);
}

bool hca_addresses_check(Hca *h, Error **errp)
{
    struct ibv_gid_entry entry;

    if (!h->config->native && !hca_source_gid(h, NULL, false, &entry)) {
        error_setg(errp, "port %u of '%s' has no RoCEv2 GID%s: give its "
                   "interface an address, or see ibv_devinfo -v",
                   h->config->ibport, h->config->ibdev,
                   h->config->gid_index < 0 ? "" : " at that gid-index");
        return false;
    }
    return true;
}

bool hca_address(Hca *h, const RdmaAddress *address,
                 struct ibv_ah_attr *attr, Error **errp)
{
    const RdmaGid *guest = &h->backend.dev->gids[address->sgid_index];
    const void *dgid = &address->dgid;
    struct ibv_gid_entry source;

    if (!hca_source_gid(h, guest, false, &source)) {
        error_setg(errp, "the host port has no GID for %s",
                   gid_text(guest).text);
        hca_warn(h, "gid", "the port has no GID for the guest's %s: add the "
                 "address to its interface", gid_text(guest).text);
        return false;
    }
    if (!h->config->native) {
        dgid = gid_map_find(&h->config->map, dgid) ?: (void *)&source.gid;
    }
    if (hca_host_needs_tls(h, &address->dgid, dgid)) {
        RdmaText peer = gid_text(&address->dgid);

        error_setg(errp, "tls-creds lets nothing go to %s in the clear",
                   peer.text);
        hca_warn(h, "tls", "the adapter has no TLS, so %s cannot be reached: "
                 "add it to tls-exempt if it may be", peer.text);
        return false;
    }
    *attr = (struct ibv_ah_attr) {
        .grh = {
            .flow_label = address->flow_label,
            .sgid_index = source.gid_index,
            .hop_limit = address->hop_limit ?: RDMA_DEFAULT_HOP_LIMIT,
            .traffic_class = address->traffic_class,
        },
        .sl = address->service_level,
        .is_global = true,
        .port_num = h->config->ibport,
    };
    memcpy(&attr->grh.dgid, dgid, sizeof(RdmaGid));
    return true;
}

bool hca_host_ip(Hca *h, const RdmaGid *guest, RdmaGid *ip)
{
    struct ibv_gid_entry source;

    if (!hca_source_gid(h, guest, true, &source)) {
        return false;
    }
    memcpy(ip, &source.gid, sizeof(*ip));
    return ip_is_of_one_host(ip);
}
