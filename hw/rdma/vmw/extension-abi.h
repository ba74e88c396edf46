/*
 * Our extension of the PVRDMA interface, which the guest library uses
 *
 * The stock kernel driver and provider carry the extension without knowing. A
 * program makes a request by registering the page that holds it, with a flag
 * that any other device ignores. The device answers in that page before the
 * registration returns, and acts only on objects of the PD in which the page is
 * registered.
 *
 * What must happen in order with other requests goes through the send queue, as
 * an ordinary opcode with one of our flags.
 *
 * All numbers are little-endian. The library is installed apart from QEMU, so a
 * layout or a number never changes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_VMW_EXTENSION_ABI_H
#define HW_RDMA_VMW_EXTENSION_ABI_H

/* This flag is among the rights that the kernel passes on as optional. */
#define PVRDMA_EXT_ACCESS_REQUEST   (1U << 29)
#define PVRDMA_EXT_MAGIC            0x747865616d647270ULL
#define PVRDMA_EXT_PAGE             4096

/* Each operation's comment names the request's fields that it uses. */
enum {
    /* The answer has the limits. From now on the send flags below count. */
    PVRDMA_EXT_HELLO = 1,
    /*
     * Make one MR of several MRs: iova, base, length, access, piece_shift and
     * count. The pieces' keys follow from the next page on, 32 bits each. Cut
     * the range at base at each multiple of 2^piece_shift: key n is the MR that
     * covers part n. The answer has the key.
     */
    PVRDMA_EXT_CREATE_INDIRECT_MR,
    /* count is the window's type, and the answer has its key. */
    PVRDMA_EXT_CREATE_WINDOW,
    /* key names an indirect MR or a window. */
    PVRDMA_EXT_DESTROY_KEY,
    /* EBUSY while a window is bound to the MR `key` (IBA 10.6.7.2.6) */
    PVRDMA_EXT_CHECK_UNBOUND,
    /* The send CQ of QP qpn shall have room for count completions. */
    PVRDMA_EXT_RESIZE_CQ,
    /* qpn is an RC QP in RESET. */
    PVRDMA_EXT_MAKE_UC,
    /* Attach and detach use qpn and gid. */
    PVRDMA_EXT_ATTACH_MCAST,
    PVRDMA_EXT_DETACH_MCAST,
    /* The answer's count is the free slots in the send queue of QP qpn. */
    PVRDMA_EXT_SEND_ROOM,
};

typedef struct PvrdmaExtRequest {
    uint64_t magic;
    uint32_t op;
    uint32_t answered;      /* the device sets it to 1 */
    uint32_t error;         /* 0, or a PVRDMA_EXT_E* number */
    uint32_t key;
    uint32_t qpn;
    uint32_t access;
    uint32_t count;
    uint32_t piece_shift;
    uint64_t iova;
    uint64_t base;
    uint64_t length;
    uint8_t gid[16];

    /* The answer to HELLO */
    uint64_t max_mr_size;
    uint32_t max_windows;
    uint32_t max_memberships;   /* of QPs in multicast groups */
} PvrdmaExtRequest;

/* Linux's errno numbers */
enum {
    PVRDMA_EXT_ENOMEM = 12,
    PVRDMA_EXT_EBUSY = 16,
    PVRDMA_EXT_EINVAL = 22,
    PVRDMA_EXT_EOPNOTSUPP = 95,
};

/*
 * On a WRITE with an immediate: bind the window whose new key is the rkey. The
 * remote address is the length, and the immediate is the rights. The one SGE
 * has the address and the MR's key.
 */
#define PVRDMA_EXT_SEND_BIND        (1U << 28)
/* On a SEND with an immediate, which is the key: LOCAL_INV and SEND_WITH_INV */
#define PVRDMA_EXT_SEND_LOCAL_INV   (1U << 29)
#define PVRDMA_EXT_SEND_WITH_INV    (1U << 30)

#endif
