/*
 * A preloaded library that gives rxe the faults of adapters that we cannot run
 *
 * PVRDMA_QUIRK names one. Everything else is still libibverbs' and rxe's own.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <dlfcn.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#undef ibv_reg_mr

#define REAL(name) ((typeof(&name))dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))

static struct ibv_qp *newest_qp;
static int real_event_fd = -1;
static struct ibv_context_ops rxe_ops;

static bool has_quirk(const char *name)
{
    return !g_strcmp0(getenv("PVRDMA_QUIRK"), name);
}

static int test_event_fd(void)
{
    return atoi(getenv("PVRDMA_QUIRK_FD"));
}

/* The kernel's number for the driver that rxe passes for */
static uint32_t driver(void)
{
    return has_quirk("driver") ? atoi(getenv("PVRDMA_QUIRK_DRIVER"))
                               : RDMA_DRIVER_RXE;
}

/* The device asks for the driver by a call to no object. */
int ioctl(int fd, unsigned long request, ...)
{
    struct ib_uverbs_ioctl_hdr *call;
    va_list args;

    va_start(args, request);
    call = va_arg(args, void *);
    va_end(args);
    if (request == RDMA_VERBS_IOCTL && call->object_id == UINT16_MAX) {
        call->driver_id = call->driver_id == driver() ? RDMA_DRIVER_RXE
                                                      : UINT32_MAX;
    }
    return syscall(SYS_ioctl, fd, request, call);
}

static int post_send_of_bnxt_re(struct ibv_qp *qp, struct ibv_send_wr *first,
                                struct ibv_send_wr **refused)
{
    for (struct ibv_send_wr *wr = first; wr; wr = wr->next) {
        if (wr->opcode == IBV_WR_SEND_WITH_INV) {
            *refused = first;
            errno = EINVAL;
            return errno;
        }
    }
    return rxe_ops.post_send(qp, first, refused);
}

/* The test plays ibacm: it is sent a byte, and answers when it likes. */
int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    typeof(&rdma_resolve_route) real = dlsym(RTLD_NEXT, "rdma_resolve_route");
    char byte = 0;

    if (has_quirk("ibacm") && (write(test_event_fd(), &byte, 1) != 1 ||
                               read(test_event_fd(), &byte, 1) != 1)) {
        return -1;
    }
    return real(id, timeout_ms);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    static bool opened;
    struct ibv_context *context = REAL(ibv_open_device)(device);

    /* As with bnxt_re, the kernel still claims them. */
    if (has_quirk("no-windows")) {
        context->ops.alloc_mw = NULL;
    }
    if (driver() == RDMA_DRIVER_BNXT_RE) {
        rxe_ops = context->ops;
        context->ops.post_send = post_send_of_bnxt_re;
    }
    /* rxe raises no events for QPs, so the test does, for the first device. */
    if (has_quirk("events") && !opened) {
        real_event_fd = context->async_fd;
        context->async_fd = test_event_fd();
    }
    opened = true;
    return context;
}

/*
 * QEMU is watching the test's pipe by now, and the kernel needs its own file.
 */
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    if (real_event_fd >= 0) {
        context->async_fd = real_event_fd;
        real_event_fd = -1;
    }
    return REAL(ibv_alloc_pd)(context);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    newest_qp = REAL(ibv_create_qp)(pd, init);
    return newest_qp;
}

/* Each byte from the test is an event of the newest QP. */
int ibv_get_async_event(struct ibv_context *context,
                        struct ibv_async_event *event)
{
    uint8_t type;

    if (!has_quirk("events")) {
        return REAL(ibv_get_async_event)(context, event);
    }
    if (read(test_event_fd(), &type, 1) != 1) {
        return -1;
    }
    *event = (struct ibv_async_event) { { .qp = newest_qp }, type };
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (!has_quirk("events")) {
        REAL(ibv_ack_async_event)(event);
    }
}

/* irdma takes RESET for ERR. */
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    struct ibv_qp_attr changed = *attr;

    if (has_quirk("final-reset") && attr->qp_state == IBV_QPS_RESET) {
        changed.qp_state = IBV_QPS_ERR;
    }
    return REAL(ibv_modify_qp)(qp, &changed, mask);
}

/* Linux 6.5 and later answer so for a file on ext4 or XFS. */
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length,
                          int access)
{
    if (has_quirk("no-pinning")) {
        errno = EFAULT;
        return NULL;
    }
    return REAL(ibv_reg_mr)(pd, addr, length, access);
}
