/*
 * The host link's properties, as users type them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net.h"

const RoceLinkOption roce_net_options[] = {
    { "host-link", "Where to listen for devices of other hosts, as "
                   "tcp:ADDRESS[:PORT];rdma:ADDRESS[:PORT]" },
    { "host-link-allow", "The hosts that the host link may dial and accept, "
                         "as PREFIX;..." },
    { "tls-creds", "ID of the TLS credentials for the host link. No payload "
                   "then goes in the clear." },
    { "tls-exempt", "The peers and groups that need no TLS, as PREFIX;..." },
    {}
};

bool roce_net_check_options(Object *device, bool has_adapter, Error **errp)
{
    if (roce_link_option(device, "tls-exempt") &&
        !roce_link_option(device, "tls-creds")) {
        error_setg(errp, "tls-exempt names the peers that need no TLS: add "
                   "tls-creds=ID, or drop it");
        return false;
    }
    return true;
}

bool roce_net_is_wanted(Object *device)
{
    return roce_link_option(device, "host-link") ||
           roce_link_option(device, "host-link-allow") ||
           roce_link_option(device, "tls-creds");
}

static const RoceCarrierOps *const carrier_ops[ROCE_CARRIERS] = {
    [ROCE_CARRIER_RDMA] = &roce_rdma_ops,
    [ROCE_CARRIER_TCP] = &roce_tcp_ops,
};

static bool roce_net_read_carrier(RoceNet *net, const char *entry,
                                  Error **errp)
{
    g_auto(GStrv) parts = g_strsplit(entry, ":", 2);
    RoceCarrierKind kind = 0;
    IpPort address;

    while (kind < ROCE_CARRIERS && strcmp(parts[0], roce_carrier_name(kind))) {
        kind++;
    }
    if (kind == ROCE_CARRIERS || !parts[1] ||
        !ip_port_parse(parts[1], &address)) {
        error_setg(errp, "host-link: '%s' is not tcp:ADDRESS[:PORT] or "
                   "rdma:ADDRESS[:PORT], as in tcp:10.0.0.1 or "
                   "tcp:[fd00::1]:7000", entry);
        return false;
    }
    if (!ip_is_of_one_host(&address.ip)) {
        error_setg(errp, "host-link: peers are told to dial '%s', so name an "
                   "address of this host that is not a wildcard, multicast or "
                   "link-local", entry);
        return false;
    }
    if (net->carriers[kind].ops) {
        error_setg(errp, "host-link: %s: is given twice; keep one", parts[0]);
        return false;
    }
    net->carriers[kind].ops = carrier_ops[kind];
    net->carriers[kind].address = address;
    return true;
}

static bool roce_net_read_carriers(RoceNet *net, const char *text,
                                   Error **errp)
{
    g_auto(GStrv) entries = property_list_split(text ?: "");

    if (!*entries) {
        error_setg(errp, "host-link-allow or tls-creds needs the host link: "
                   "add host-link=tcp:ADDRESS with an address of this host");
        return false;
    }
    for (char **entry = entries; *entry; entry++) {
        if (!roce_net_read_carrier(net, *entry, errp)) {
            return false;
        }
    }
    return true;
}

static bool roce_net_read_allowed(RoceNet *net, const char *text,
                                  Error **errp)
{
    net->allowed = ip_prefixes_parse("host-link-allow", text ?: "", errp);
    if (net->allowed && !net->allowed->len) {
        error_setg(errp, "host-link needs host-link-allow=PREFIX, which names "
                   "the hosts that QEMU may dial and accept, as in "
                   "10.0.0.0/24");
        return false;
    }
    return net->allowed;
}

bool roce_net_read_options(RoceNet *net, Error **errp)
{
    Object *device = OBJECT(net->links->dev->qdev);
    const char *carriers = roce_link_option(device, "host-link");
    const char *allowed = roce_link_option(device, "host-link-allow");
    const char *creds = roce_link_option(device, "tls-creds");
    const char *exempt = roce_link_option(device, "tls-exempt");
    RoceCarrier *tcp = &net->carriers[ROCE_CARRIER_TCP];

    if (!roce_net_read_carriers(net, carriers, errp) ||
        !roce_net_read_allowed(net, allowed, errp)) {
        return false;
    }
    if (!creds) {
        return true;
    }
    if (!tcp->ops) {
        error_setg(errp, "tls-creds protects only TCP: add tcp:ADDRESS to "
                   "host-link, or drop tls-creds");
        return false;
    }
    net->tls_exempt = ip_prefixes_parse("tls-exempt", exempt ?: "", errp);
    return net->tls_exempt && roce_tls_init(&tcp->tls, creds, errp);
}
