/*
 * The PVRDMA interface between guest driver and device, version 20
 *
 * Everything is little-endian, and a page is 4 KiB. Work requests, completions
 * and doorbells are also user space's ABI, and come from Linux's header.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_VMW_ABI_H
#define HW_RDMA_VMW_ABI_H

#include <rdma/vmw_pvrdma-abi.h>

#define PVRDMA_PCI_DEVICE_ID    0x0820

enum {
    PVRDMA_VERSION_ROCE_V2 = 18,
    PVRDMA_VERSION_WIDE_FRAMES = 19,
    PVRDMA_VERSION_QP_HANDLES = 20,
    PVRDMA_VERSION = 20,
};

#define PVRDMA_PAGE_SHIFT       12
#define PVRDMA_PAGE_SIZE        (1 << PVRDMA_PAGE_SHIFT)
#define PVRDMA_TABLE_ENTRIES    (PVRDMA_PAGE_SIZE / 8)
#define PVRDMA_DIRECTORY_PAGES  (PVRDMA_TABLE_ENTRIES * PVRDMA_TABLE_ENTRIES)

enum { PVRDMA_BAR_MSIX, PVRDMA_BAR_REGS, PVRDMA_BAR_UAR };

enum {
    PVRDMA_REG_VERSION = 0x00,
    PVRDMA_REG_DSRLOW = 0x04,
    PVRDMA_REG_DSRHIGH = 0x08,
    PVRDMA_REG_CTL = 0x0c,
    PVRDMA_REG_REQUEST = 0x10,
    PVRDMA_REG_ERR = 0x14,
    PVRDMA_REG_ICR = 0x18,
    PVRDMA_REG_IMR = 0x1c,
    PVRDMA_REG_MACL = 0x20,
    PVRDMA_REG_MACH = 0x24,
};

enum { PVRDMA_CTL_ACTIVATE, PVRDMA_CTL_UNQUIESCE, PVRDMA_CTL_RESET };

enum {
    PVRDMA_VECTOR_RESPONSE,
    PVRDMA_VECTOR_ASYNC,
    PVRDMA_VECTOR_CQ,
    PVRDMA_VECTORS,
};

/* A ring's header page has room for two pairs of indices. */
enum { PVRDMA_RING_TX = 0, PVRDMA_RING_RX = 8 };
enum { PVRDMA_RING_TAIL = 0, PVRDMA_RING_HEAD = 4 };

enum {
    PVRDMA_SEND_FENCE = 1,
    PVRDMA_SEND_SIGNALED = 2,
    PVRDMA_SEND_SOLICITED = 4,
    PVRDMA_SEND_INLINE = 8,
};

#define PVRDMA_AV_TCLASS_SHIFT  20
#define PVRDMA_FLOW_LABEL_MASK  0xfffff

#define PVRDMA_GID_ROCE_V2      2
#define PVRDMA_ATOMICS_PLAIN    3   /* compare-swap and fetch-add */
#define PVRDMA_FAST_REG_ALL     7   /* with local and remote invalidation */
#define PVRDMA_CAP_RC_RNR_NAK   (1 << 12)

typedef struct PvrdmaCaps {
    uint64_t fw_ver;
    uint8_t node_guid[8];
    uint8_t sys_image_guid[8];
    uint64_t max_mr_size;
    uint64_t page_size_cap;
    uint8_t unused0[24];
    uint32_t vendor_id;
    uint32_t vendor_part_id;
    uint32_t hw_ver;
    uint32_t max_qp;
    uint32_t max_qp_wr;
    uint32_t device_cap_flags;
    uint32_t max_sge;
    uint32_t max_sge_rd;
    uint32_t max_cq;
    uint32_t max_cqe;
    uint32_t max_mr;
    uint32_t max_pd;
    uint32_t max_qp_rd_atom;
    uint32_t unused1;
    uint32_t max_res_rd_atom;
    uint32_t max_qp_init_rd_atom;
    uint32_t unused2[9];
    uint32_t max_ah;
    uint32_t unused3[2];
    uint32_t max_srq;
    uint32_t max_srq_wr;
    uint32_t max_srq_sge;
    uint32_t max_uar;
    uint32_t gid_tbl_len;
    uint16_t max_pkeys;
    uint8_t local_ca_ack_delay;
    uint8_t phys_port_cnt;
    uint8_t mode;
    uint8_t atomic_ops;
    uint8_t bmme_flags;
    uint8_t gid_types;
    uint32_t max_fast_reg_pages;
} PvrdmaCaps;

typedef struct PvrdmaRingPages {
    uint32_t num_pages;     /* with the header page */
    uint32_t unused;
    uint64_t directory;
} PvrdmaRingPages;

/* These bits of guest_os say which system the driver is for. */
#define PVRDMA_OS_MASK  0x3c
#define PVRDMA_OS_LINUX 0x04

typedef struct PvrdmaSharedRegion {
    uint32_t driver_version;
    uint32_t unused;
    uint32_t guest_os;
    uint32_t unused_too;
    uint64_t command_slot;
    uint64_t reply_slot;
    PvrdmaRingPages async_ring;
    PvrdmaRingPages cq_ring;
    uint64_t uar_frame;
    PvrdmaCaps caps;
} PvrdmaSharedRegion;

QEMU_BUILD_BUG_ON(sizeof(PvrdmaSharedRegion) != 280);

/* The CQ notification ring has only the first word: a CQ's handle. */
typedef struct PvrdmaEvent {
    uint32_t what;
    uint32_t handle;
} PvrdmaEvent;

typedef enum PvrdmaCommandCode {
    PVRDMA_CMD_QUERY_PORT,
    PVRDMA_CMD_QUERY_PKEY,
    PVRDMA_CMD_CREATE_PD,
    PVRDMA_CMD_DESTROY_PD,
    PVRDMA_CMD_CREATE_MR,
    PVRDMA_CMD_DESTROY_MR,
    PVRDMA_CMD_CREATE_CQ,
    PVRDMA_CMD_RESIZE_CQ,
    PVRDMA_CMD_DESTROY_CQ,
    PVRDMA_CMD_CREATE_QP,
    PVRDMA_CMD_MODIFY_QP,
    PVRDMA_CMD_QUERY_QP,
    PVRDMA_CMD_DESTROY_QP,
    PVRDMA_CMD_CREATE_CONTEXT,
    PVRDMA_CMD_DESTROY_CONTEXT,
    PVRDMA_CMD_CREATE_BIND,
    PVRDMA_CMD_DESTROY_BIND,
    PVRDMA_CMD_CREATE_SRQ,
    PVRDMA_CMD_MODIFY_SRQ,
    PVRDMA_CMD_QUERY_SRQ,
    PVRDMA_CMD_DESTROY_SRQ,
    PVRDMA_CMD__MAX,
} PvrdmaCommandCode;

#define PVRDMA_REPLY_BIT        0x80000000
#define PVRDMA_SRQ_ATTR_LIMIT   2
#define PVRDMA_PORT_CAP_CM      (1 << 16)
#define PVRDMA_WIDTH_4X         2
#define PVRDMA_SPEED_EDR        32

enum { PVRDMA_MR_USER, PVRDMA_MR_DMA, PVRDMA_MR_FAST };
enum { PVRDMA_PORT_DOWN = 1, PVRDMA_PORT_ACTIVE = 4 };
enum { PVRDMA_PHYS_DISABLED = 3, PVRDMA_PHYS_LINK_UP = 5 };

typedef struct PvrdmaPortAttr {
    uint32_t state;
    uint32_t max_mtu;
    uint32_t active_mtu;
    uint32_t gid_tbl_len;
    uint32_t cap_flags;
    uint32_t max_msg_size;
    uint32_t bad_pkeys;
    uint32_t bad_qkeys;
    uint16_t pkey_tbl_len;
    uint8_t unused0[5];
    uint8_t max_vl_num;
    uint8_t unused1[3];
    uint8_t active_width;
    uint8_t active_speed;
    uint8_t phys_state;
    uint8_t unused2[2];
} PvrdmaPortAttr;

typedef struct PvrdmaSrqAttr {
    uint32_t max_wr;
    uint32_t max_sge;
    uint32_t limit;
    uint32_t unused;
} PvrdmaSrqAttr;

typedef struct PvrdmaQpSizes {
    uint32_t max_send_wr;
    uint32_t max_recv_wr;
    uint32_t max_send_sge;
    uint32_t max_recv_sge;
    uint32_t max_inline_data;
} PvrdmaQpSizes;

typedef struct PvrdmaPath {
    uint8_t dgid[16];
    uint32_t flow_label;
    uint8_t sgid_index;
    uint8_t hop_limit;
    uint8_t traffic_class;
    uint8_t unused0[5];
    uint8_t service_level;
    uint8_t unused1[2];
    uint8_t has_grh;
    uint8_t port;
    uint8_t dmac[6];
    uint8_t unused2;
} PvrdmaPath;

typedef struct PvrdmaQpAttr {
    uint32_t state;
    uint32_t cur_state;
    uint32_t path_mtu;
    uint32_t path_mig_state;
    uint32_t qkey;
    uint32_t rq_psn;
    uint32_t sq_psn;
    uint32_t dest_qpn;
    uint32_t access;
    uint16_t pkey_index;
    uint16_t alt_pkey_index;
    uint8_t sqd_notify;
    uint8_t sq_draining;
    uint8_t max_rd_atomic;
    uint8_t max_dest_rd_atomic;
    uint8_t min_rnr_timer;
    uint8_t port;
    uint8_t timeout;
    uint8_t retry_cnt;
    uint8_t rnr_retry;
    uint8_t unused0[7];
    PvrdmaQpSizes sizes;
    uint32_t unused1;
    PvrdmaPath path;
    PvrdmaPath alt_path;
} PvrdmaQpAttr;

typedef struct PvrdmaCreateQp {
    uint64_t directory;
    uint32_t pd;
    uint32_t send_cq;
    uint32_t recv_cq;
    uint32_t srq;
    PvrdmaQpSizes sizes;
    uint32_t unused0[2];
    uint16_t num_pages;     /* with the header page */
    uint16_t send_pages;
    uint16_t unused1;
    uint8_t signal_all;
    uint8_t type;
    uint8_t has_srq;
} PvrdmaCreateQp;

typedef struct PvrdmaCommand {
    uint64_t cookie;
    uint32_t code;
    uint32_t unused;
    union {
        uint32_t handle;    /* what to destroy or query; a new PD's context */
        uint64_t uar_frame;
        struct {
            uint8_t port;
            uint8_t pkey_index;
        } query;
        struct {
            uint64_t start;
            uint64_t length;
            uint64_t directory;
            uint32_t pd;
            uint32_t access;
            uint32_t type;
            uint32_t num_pages;
        } create_mr;
        struct {
            uint64_t directory;
            uint32_t context;
            uint32_t depth;
            uint32_t num_pages;
        } create_cq;
        struct {
            uint64_t directory;
            uint32_t pd;
            uint32_t num_pages;
            PvrdmaSrqAttr attr;
            uint8_t type;
        } create_srq;
        struct {
            uint32_t handle;
            uint32_t mask;
            PvrdmaSrqAttr attr;
        } modify_srq;
        PvrdmaCreateQp create_qp;
        struct {
            uint32_t handle;
            uint32_t mask;
            PvrdmaQpAttr attr;
        } modify_qp;
        struct {
            uint32_t unused[2];
            uint32_t index;
            uint8_t gid[16];
            uint8_t type;
        } bind;
    };
} PvrdmaCommand;

typedef struct PvrdmaReply {
    uint64_t cookie;
    uint32_t ack;
    uint8_t err;
    uint8_t unused[3];
    union {
        uint32_t handle;
        uint16_t pkey;
        PvrdmaPortAttr port;
        PvrdmaSrqAttr srq_attr;
        PvrdmaQpAttr qp_attr;
        struct {
            uint32_t handle;
            uint32_t lkey;
            uint32_t rkey;
        } mr;
        struct {
            uint32_t handle;
            uint32_t depth;
        } cq;
        struct {
            uint32_t qpn;
            uint32_t handle;
            PvrdmaQpSizes sizes;
        } qp;
        struct {
            uint32_t qpn;
            PvrdmaQpSizes sizes;
        } qp_before_v20;
    };
} PvrdmaReply;

QEMU_BUILD_BUG_ON(sizeof(PvrdmaCommand) != 184);
QEMU_BUILD_BUG_ON(sizeof(PvrdmaReply) != 176);

typedef struct pvrdma_sq_wqe_hdr PvrdmaSendHeader;
typedef struct pvrdma_rq_wqe_hdr PvrdmaRecvHeader;
typedef struct pvrdma_sge PvrdmaSge;
typedef struct pvrdma_cqe PvrdmaCqe;

#endif
