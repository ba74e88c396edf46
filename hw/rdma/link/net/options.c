/*
 * The host link's properties, as users type them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/prefix.h"
#include "net.h"

static const RoceCarrierOps *const carrier_ops[ROCE_CARRIERS] = {
    [ROCE_CARRIER_RDMA] = &roce_rdma_ops,
    [ROCE_CARRIER_TCP] = &roce_tcp_ops,
};

static bool roce_host_read_carrier(RoceHost *host, const char *entry,
                                   Error **errp)
{
    g_auto(GStrv) parts = g_strsplit(entry, ":", 2);
    RoceCarrierKind kind = 0;
    RdmaSocketAddress address;

    while (kind < ROCE_CARRIERS && strcmp(parts[0], roce_carrier_name(kind))) {
        kind++;
    }
    if (kind == ROCE_CARRIERS || !parts[1] ||
        !rdma_socket_address_parse(parts[1], &address)) {
        error_setg(errp, "host-link: '%s' is not tcp:ADDRESS[:PORT] or "
                   "rdma:ADDRESS[:PORT], as in tcp:10.0.0.1 or "
                   "tcp:[fd00::1]:7000", entry);
        return false;
    }
    if (!rdma_ip_is_of_one_host(&address.ip)) {
        error_setg(errp, "host-link: peers are told to dial '%s', so name an "
                   "address of this host that is not a wildcard, multicast or "
                   "link-local", entry);
        return false;
    }
    if (host->carriers[kind].ops) {
        error_setg(errp, "host-link: %s: is given twice; keep one", parts[0]);
        return false;
    }
    host->carriers[kind].ops = carrier_ops[kind];
    host->carriers[kind].address = address;
    return true;
}

static bool roce_host_read_carriers(RoceHost *host, const char *text,
                                    Error **errp)
{
    g_auto(GStrv) entries = rdma_list_split(text ?: "");

    if (!*entries) {
        error_setg(errp, "host-link-allow and tls-creds are for the host link: "
                   "add host-link=tcp:ADDRESS with an address of this host");
        return false;
    }
    for (char **entry = entries; *entry; entry++) {
        if (!roce_host_read_carrier(host, *entry, errp)) {
            return false;
        }
    }
    return true;
}

static bool roce_host_read_allowed(RoceHost *host, const char *text,
                                   Error **errp)
{
    host->allowed = rdma_prefixes_parse("host-link-allow", text ?: "", errp);
    if (host->allowed && !host->allowed->len) {
        error_setg(errp, "host-link needs host-link-allow=PREFIX, which names "
                   "the hosts that QEMU may dial and accept, as in "
                   "10.0.0.0/24");
        return false;
    }
    return host->allowed;
}

bool roce_host_read_options(RoceHost *host, Error **errp)
{
    const RoceConfig *config = host->links->config;
    RoceCarrier *tcp = &host->carriers[ROCE_CARRIER_TCP];

    if (!roce_host_read_carriers(host, config->host_link, errp) ||
        !roce_host_read_allowed(host, config->host_link_allow, errp)) {
        return false;
    }
    if (!config->tls_creds) {
        return true;
    }
    if (!tcp->ops) {
        error_setg(errp, "tls-creds protects only TCP: add tcp:ADDRESS to "
                   "host-link, or drop tls-creds");
        return false;
    }
    host->links->tls_exempt = rdma_prefixes_parse(
        "tls-exempt", config->tls_exempt ?: "", errp);
    return host->links->tls_exempt &&
           roce_tls_init(&tcp->tls, config->tls_creds, errp);
}
