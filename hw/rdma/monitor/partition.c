/*
 * rdma-partition: a netfilter that loses all frames from certain peers
 *
 * The filter belongs to the netdev, so it also serves a guest that uses
 * Soft-RoCE.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/compat.h"
#include "hw/rdma/types.h"
#include "net/eth.h"
#include "net/filter.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-rdma.h"
#include "qemu/iov.h"
#include "qemu/module.h"
#include "qom/object_interfaces.h"

#define TYPE_RDMA_PARTITION "filter-rdma-partition"
OBJECT_DECLARE_SIMPLE_TYPE(RdmaPartition, RDMA_PARTITION)

struct RdmaPartition {
    NetFilterState parent_obj;
    GArray *peers;      /* of MACAddr */
};

/* A filter returns the frame's size to take it, and 0 to pass it on. */
static ssize_t rdma_partition_receive(NetFilterState *nf,
                                      NetClientState *sender, unsigned flags,
                                      const struct iovec *iov, int iovcnt,
                                      NetPacketSent *sent_cb)
{
    GArray *peers = RDMA_PARTITION(nf)->peers;
    size_t offset = qemu_get_vnet_hdr_len(nf->netdev) + ETH_ALEN;
    MACAddr source = {};

    if (iov_size(iov, iovcnt) < offset + ETH_ALEN) {
        return 0;
    }
    iov_to_buf(iov, iovcnt, offset, source.a, ETH_ALEN);
    for (unsigned i = 0; i < peers->len; i++) {
        if (!memcmp(&g_array_index(peers, MACAddr, i), &source, ETH_ALEN)) {
            return iov_size(iov, iovcnt);
        }
    }
    return 0;
}

/* Returns the netdev's filter, which the first call makes. */
static RdmaPartition *rdma_partition_of(const char *netdev, Error **errp)
{
    g_autofree char *id = g_strdup_printf("rdma-partition-%s", netdev);
    Object *root = object_get_objects_root();
    Object *filter = object_resolve_path_component(root, id);

    if (object_dynamic_cast(filter, TYPE_RDMA_PARTITION)) {
        return RDMA_PARTITION(filter);
    }
    filter = object_new_with_props(TYPE_RDMA_PARTITION, root, id, errp,
                                   "netdev", netdev, "queue", "tx", NULL);
    return filter ? RDMA_PARTITION(filter) : NULL;
}

void qmp_rdma_partition(const char *netdev, strList *peers, Error **errp)
{
    g_autoptr(GArray) macs = g_array_new(false, false, sizeof(MACAddr));
    RdmaPartition *partition;

    for (strList *peer = peers; peer; peer = peer->next) {
        MACAddr mac;

        if (!mac_parse(peer->value, &mac)) {
            error_setg(errp, "'%s' is no MAC address", peer->value);
            return;
        }
        g_array_append_val(macs, mac);
    }
    partition = rdma_partition_of(netdev, errp);
    if (partition) {
        g_array_unref(partition->peers);
        partition->peers = g_steal_pointer(&macs);
    }
}

static void rdma_partition_init(Object *obj)
{
    RDMA_PARTITION(obj)->peers = g_array_new(false, false, sizeof(MACAddr));
    /*
     * At the head, this filter sees a frame before the device's own filter
     * does. The property's setter would leak the default.
     */
    g_free(NETFILTER(obj)->position);
    NETFILTER(obj)->position = g_strdup("head");
}

static void rdma_partition_finalize(Object *obj)
{
    g_array_unref(RDMA_PARTITION(obj)->peers);
}

static void rdma_partition_class_init(ObjectClass *oc, RdmaClassData *data)
{
    NETFILTER_CLASS(oc)->receive_iov = rdma_partition_receive;
}

static const TypeInfo rdma_partition_types[] = {
    {
        .name = TYPE_RDMA_PARTITION,
        .parent = TYPE_NETFILTER,
        .instance_size = sizeof(RdmaPartition),
        .instance_init = rdma_partition_init,
        .instance_finalize = rdma_partition_finalize,
        .class_init = rdma_partition_class_init,
    },
};

DEFINE_TYPES(rdma_partition_types)
