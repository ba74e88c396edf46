/*
 * cm-listen: the host's ports whose connections go to the guest
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/prefix.h"
#include "cm.h"

#define MAX_PORTS   256
#define BACKLOG     1024

typedef struct CmForward {
    uint16_t host_port;
    uint16_t guest_port;
} CmForward;

void cm_forwards_init(HcaCm *cm)
{
    cm->forwards = g_array_new(false, false, sizeof(CmForward));
}

static bool cm_port_parse(const char *text, uint16_t *port)
{
    guint64 number = 0;
    bool good = g_ascii_string_to_unsigned(text, 10, 1, UINT16_MAX, &number,
                                           NULL);

    *port = number;
    return good;
}

static GArray *cm_forwards_parse(const char *text, Error **errp)
{
    g_autoptr(GArray) forwards = g_array_new(false, false, sizeof(CmForward));
    g_auto(GStrv) entries = property_list_split(text);

    if (g_strv_length(entries) > MAX_PORTS) {
        error_setg(errp, "cm-listen can have at most %d ports", MAX_PORTS);
        return NULL;
    }
    for (char **entry = entries; *entry; entry++) {
        g_auto(GStrv) ports = g_strsplit(*entry, ":", 2);
        CmForward forward;

        if (!cm_port_parse(ports[0], &forward.host_port) ||
            !cm_port_parse(ports[1] ?: ports[0], &forward.guest_port)) {
            error_setg(errp, "cm-listen: '%s' is not PORT[:GUESTPORT], as in "
                       "4420 or 14420:4420", *entry);
            return NULL;
        }
        for (int i = 0; i < forwards->len; i++) {
            if (g_array_index(forwards, CmForward, i).host_port ==
                forward.host_port) {
                error_setg(errp, "cm-listen: port %u is given twice; keep one",
                           forward.host_port);
                return NULL;
            }
        }
        g_array_append_val(forwards, forward);
    }
    return g_steal_pointer(&forwards);
}

static CmListener *cm_listener_at(HcaCm *cm, unsigned index)
{
    return &g_array_index(cm->listeners, CmListener, index);
}

CmListener *cm_listener_of(HcaCm *cm, struct rdma_cm_id *id)
{
    for (unsigned i = 0; i < cm->listeners->len; i++) {
        if (cm_listener_at(cm, i)->cm_id == id) {
            return cm_listener_at(cm, i);
        }
    }
    return NULL;
}

void cm_listener_close(HcaCm *cm, CmListener *listener)
{
    rdma_destroy_id(listener->cm_id);
    g_array_remove_index(cm->listeners, listener - cm_listener_at(cm, 0));
}

static CmListener *cm_listener_open(HcaCm *cm,
                                    const IpPort *address,
                                    Error **errp)
{
    CmListener listener = { cm_host_id_new(cm, NULL), *address };

    if (!listener.cm_id) {
        error_setg_errno(errp, errno, "cm-listen needs the module rdma_ucm, "
                         "and access to " ADAPTER_NODES "/rdma_cm");
        return NULL;
    }
    if (!cma_listen(listener.cm_id, address, BACKLOG)) {
        error_setg_errno(errp, errno, "cm-listen: cannot listen at %s, so name "
                         "another port",
                         ip_port_text(address).text);
        rdma_destroy_id(listener.cm_id);
        return NULL;
    }
    g_array_append_val(cm->listeners, listener);
    return cm_listener_at(cm, cm->listeners->len - 1);
}

/* Keep the listener at that address, or open one. */
static bool cm_listener_want(HcaCm *cm, const RdmaGid *ip, CmForward forward,
                             Error **errp)
{
    IpPort address = { *ip, forward.host_port };
    CmListener *listener = NULL;

    for (unsigned i = 0; i < cm->listeners->len && !listener; i++) {
        const IpPort *own = &cm_listener_at(cm, i)->address;

        if (own->port == address.port && IN6_ARE_ADDR_EQUAL(&own->ip, ip)) {
            listener = cm_listener_at(cm, i);
        }
    }
    listener = listener ?: cm_listener_open(cm, &address, errp);
    if (listener) {
        listener->guest_port = forward.guest_port;
        listener->is_wanted = true;
    }
    return listener;
}

/* Returns the host's addresses at which peers reach the guest. */
static GArray *cm_listening_ips(HcaCm *cm)
{
    /* Placeholders for any guest address, one for each IP version */
    static const RdmaGid mapped[] = {
        { .s6_addr = { [10] = 0xff, 0xff } }, {},
    };
    Hca *h = cm->hca;
    GArray *ips = g_array_new(false, false, sizeof(RdmaGid));
    const RdmaGid *guests = h->config->native ? h->backend.dev->gids : mapped;
    int count = h->config->native ? RDMA_MAX_GIDS : ARRAY_SIZE(mapped);

    for (int i = 0; i < count && cm->forwards->len; i++) {
        bool is_free = h->config->native && IN6_IS_ADDR_UNSPECIFIED(&guests[i]);
        RdmaGid ip;

        if (!is_free && hca_host_ip(h, &guests[i], &ip)) {
            g_array_append_val(ips, ip);
        }
    }
    return ips;
}

/* Opens every listener that it can, and reports the first failure. */
bool cm_listeners_update(HcaCm *cm, Error **errp)
{
    g_autoptr(GArray) ips = cm_listening_ips(cm);
    bool good = ips->len || !cm->forwards->len || cm->hca->config->native;

    if (!good) {
        error_setg(errp, "cm-listen: the port has no address to listen at: "
                   "give its interface one that is not link-local");
    }
    for (unsigned i = 0; i < cm->listeners->len; i++) {
        cm_listener_at(cm, i)->is_wanted = false;
    }
    for (unsigned i = 0; i < ips->len; i++) {
        for (unsigned j = 0; j < cm->forwards->len; j++) {
            good &= cm_listener_want(cm, &g_array_index(ips, RdmaGid, i),
                                     g_array_index(cm->forwards, CmForward, j),
                                     good ? errp : NULL);
        }
    }
    for (int i = cm->listeners->len - 1; i >= 0; i--) {
        if (!cm_listener_at(cm, i)->is_wanted) {
            cm_listener_close(cm, cm_listener_at(cm, i));
        }
    }
    return good;
}

bool cm_listen(HcaCm *cm, const char *ports, Error **errp)
{
    g_autoptr(GArray) wanted = cm_forwards_parse(ports, errp);
    GArray *before = cm->forwards;

    if (!wanted) {
        return false;
    }
    if (wanted->len && !cm->allowed) {
        error_setg(errp, "cm-listen needs cm-allow=PREFIX, which names the "
                   "peers that may connect");
        return false;
    }
    cm->forwards = wanted;
    if (!cm_listeners_update(cm, errp)) {
        cm->forwards = before;
        cm_listeners_update(cm, NULL);
        return false;
    }
    g_array_ref(wanted);
    g_array_unref(before);
    return true;
}
