/*
 * Which peers are pvrdma devices, and which peers cm-allow admits
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/prefix.h"
#include "cm.h"

#define MAX_PEERS       256
#define REMEMBER_MS     60000

typedef struct CmPeer {
    RdmaGid gid;
    CmPeerKind kind;
    int64_t expires_ms;
} CmPeer;

void cm_peers_init(HcaCm *cm)
{
    cm->peers = g_array_new(false, false, sizeof(CmPeer));
}

/* Returns the peer's index, or -1. */
static int cm_peer_find(HcaCm *cm, const RdmaGid *gid)
{
    for (int i = 0; i < cm->peers->len; i++) {
        if (IN6_ARE_ADDR_EQUAL(&g_array_index(cm->peers, CmPeer, i).gid, gid)) {
            return i;
        }
    }
    return -1;
}

CmPeerKind cm_peer_kind(HcaCm *cm, const RdmaGid *gid)
{
    Hca *h = cm->hca;
    int index = cm_peer_find(cm, gid);
    CmPeer *peer;

    /*
     * The guest itself and the peers in gid-map are known to be pvrdma devices.
     * The host could not be given a link-local address without an interface.
     */
    if (hca_guest_has_gid(h, gid) ||
        gid_map_find(&h->config->map, gid) ||
        !ip_is_of_one_host(gid)) {
        return CM_PEER_OURS;
    }
    if (index < 0) {
        return CM_PEER_UNKNOWN;
    }
    peer = &g_array_index(cm->peers, CmPeer, index);
    if (qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) >= peer->expires_ms) {
        return CM_PEER_UNKNOWN;
    }
    return peer->kind;
}

bool cm_peer_was_ours(HcaCm *cm, const RdmaGid *gid)
{
    int index = cm_peer_find(cm, gid);

    return index >= 0 &&
           g_array_index(cm->peers, CmPeer, index).kind == CM_PEER_OURS;
}

void cm_peer_note(HcaCm *cm, const RdmaGid *gid, CmPeerKind kind)
{
    int64_t now_ms = qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL);
    CmPeer peer = { *gid, kind, now_ms + REMEMBER_MS };
    int index = cm_peer_find(cm, gid);

    /* The array has the oldest first. */
    if (index >= 0) {
        g_array_remove_index(cm->peers, index);
    } else {
        trace_verbs_cm_peer(gid_text(gid).text, kind == CM_PEER_OURS);
    }
    if (cm->peers->len == MAX_PEERS) {
        g_array_remove_index(cm->peers, 0);
    }
    g_array_append_val(cm->peers, peer);
}

bool cm_peer_is_allowed(HcaCm *cm, const RdmaGid *gid)
{
    return cm->allowed && ip_prefixes_cover(cm->allowed, gid);
}

void cm_report_refusal(HcaCm *cm, const RdmaGid *peer, const char *why)
{
    trace_verbs_cm_refuse(gid_text(peer).text, why);
    hca_warn(cm->hca, why, "refused a connection of rdma_cm with %s: %s",
             gid_text(peer).text, why);
}
