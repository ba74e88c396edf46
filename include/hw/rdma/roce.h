/*
 * The built-in RoCEv2 backend
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_H
#define HW_RDMA_ROCE_H

#include "hw/rdma/rdma.h"

/* These are in the same order as their counters. */
typedef enum RoceFault {
    ROCE_FAULT_DROP,
    ROCE_FAULT_DUPLICATE,
    ROCE_FAULT_REORDER,
    ROCE_FAULT_CORRUPT,
    ROCE_FAULT_DELAY,
    ROCE_FAULT_ECN,
    ROCE_FAULTS,
} RoceFault;

/* These may change at any time. */
typedef struct RoceFaultConfig {
    double rates[ROCE_FAULTS];
    bool any;               /* a rate is above 0, or an aimed fault is live */
    bool any_nak;           /* a live aimed fault sends NAKs */
    uint32_t delay_us;
    uint32_t seed;
    uint64_t packets;       /* since the seed was set */
    GSList *aims;           /* the aimed faults, oldest first */
    uint32_t last_aim;      /* the number that the newest was given */
} RoceFaultConfig;

/* The Ethernet function whose addresses and netdev the device shares */
typedef struct RoceNic {
    NetClientState *nc;
    MACAddr mac;
    MACAddr configured_mac;     /* from mac=, which the guest cannot change */
    uint32_t mtu;
    bool up;    /* its link is up, and the guest has started it */
} RoceNic;

typedef struct RoceConfig {
    /* The NIC can come and go, so it is asked for at each use. */
    bool (*get_nic)(RdmaDevice *dev, RoceNic *nic);
    uint32_t patience_ms;
    uint64_t key_seed;
    bool has_key_seed;
    char *local_dir;
    bool local_direct;
    char *host_link;
    char *host_link_allow;
    char *tls_creds;
    char *tls_exempt;
    RoceFaultConfig faults;
} RoceConfig;

/* QPNs are taken from first_qpn upwards. The config must outlive it. */
RdmaBackend *roce_backend_new(RdmaDevice *dev, RoceConfig *config,
                              uint32_t first_qpn, Error **errp);

bool roce_has_tls(RdmaBackend *backend);
/* Whether tls-creds forbids sending to that peer in the clear */
bool roce_peer_needs_tls(RdmaBackend *backend, const RdmaGid *peer);

#define ROCE_MAD_BYTES 256

/* A management datagram between the guest's QP1 and a peer's */
typedef struct RoceMad {
    RdmaGid own_gid;
    RdmaGid peer_gid;
    MACAddr peer_mac;       /* of one that leaves */
    uint8_t traffic_class;
    bool from_our_device;   /* of one that arrives: the peer is a pvrdma too */
    uint8_t bytes[ROCE_MAD_BYTES];
} RoceMad;

/* Each of these returns true to take the MAD, which then goes no further. */
typedef struct RoceMadTap RoceMadTap;
struct RoceMadTap {
    bool (*leaving)(RoceMadTap *tap, const RoceMad *mad);
    bool (*arriving)(RoceMadTap *tap, const RoceMad *mad);
};

void roce_mad_set_tap(RdmaBackend *backend, RoceMadTap *tap);
/* These pass the tap by, to the peer and to the guest. Either may lose it. */
void roce_mad_send(RdmaBackend *backend, const RoceMad *mad);
void roce_mad_deliver(RdmaBackend *backend, const RoceMad *mad);

/* Give an object the fault-* properties. */
void roce_fault_properties_add(Object *obj, RoceFaultConfig *config);

/* These carry out the monitor's commands for aimed faults. */
RdmaFaultInfo *roce_aim_add(RoceFaultConfig *config, const RdmaFault *fault,
                            Error **errp);
bool roce_aim_remove(RoceFaultConfig *config, uint32_t number, Error **errp);
void roce_aims_clear(RoceFaultConfig *config);
RdmaFaultInfoList *roce_aims_describe(const RoceFaultConfig *config);

#endif
