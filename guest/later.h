/*
 * What libibverbs has gained since the oldest headers that we are built with
 *
 * The names are our own, so that they do not clash with newer headers.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef GUEST_LATER_H
#define GUEST_LATER_H

#include <infiniband/verbs.h>

#define CAN_FLUSH_GLOBALLY      (1ULL << 38)
#define CAN_WRITE_ATOMICALLY    (1ULL << 40)
#define ACCESS_FLUSH_PERSISTENT (1U << 9)

enum { WITH_FLUSH = 1 << 11, WITH_ATOMIC_WRITE = 1 << 12 };

/* The flags and the answers of ibv_query_qp_data_in_order() */
enum { IN_ORDER_RETURN_CAPS = 1, IN_ORDER_DEVICE_ONLY = 2 };
enum { IN_ORDER_WHOLE_MESSAGE = 1, IN_ORDER_128_BYTES = 2 };

/* struct ibv_qp_ex */
typedef struct LaterQpEx {
    char older[offsetof(struct ibv_qp_ex, wr_abort) + sizeof(void *)];
    void (*wr_atomic_write)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr,
                            const void *bytes);
    void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr,
                     size_t length, uint8_t type, uint8_t level);
} LaterQpEx;

/* The start of struct ibv_mr_init_attr, and the bits of its mask */
typedef struct MrInitAttr {
    size_t length;
    int access;
    uint64_t comp_mask;
    uint64_t iova;
    void *addr;
} MrInitAttr;

enum { MR_INIT_IOVA = 1, MR_INIT_ADDR = 2, MR_INIT_BUF = 32 };

typedef struct ibv_mr *RegMrEx(struct ibv_pd *pd, MrInitAttr *attr);
typedef struct ibv_mr *RegBufMr(struct ibv_pd *pd, void *buf, void *addr,
                                size_t length, int access);

RegMrEx reg_mr_ex __asm__("ibv_reg_mr_ex");
RegBufMr reg_buf_mr __asm__("ibv_reg_buf_mr");

#endif
