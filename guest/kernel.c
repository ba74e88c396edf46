/*
 * The kernel's interface for verbs, and the memory that we give to the kernel
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#define SIGNAL_BIT(number) (1ULL << ((number) - 1))
/* To raise one of these while it is blocked would kill the process. */
#define FAULTS (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | \
                SIGNAL_BIT(SIGSYS) | SIGNAL_BIT(SIGTRAP))

/*
 * pthread_sigmask() would leave out the signals that glibc itself sends. One of
 * those cancels a thread, which would wait for it for ever.
 */
Held signals_hold(void)
{
    uint64_t mask = ~FAULTS;
    Held before;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before.cancel_state);
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &mask, &before.mask, sizeof(mask));
    return before;
}

void signals_release(const Held *before)
{
    int error = errno;

    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before->mask, NULL,
            sizeof(before->mask));
    pthread_setcancelstate(before->cancel_state, NULL);
    /* The handlers have run by now. */
    errno = error;
}

static void attribute_add(struct ib_uverbs_ioctl_hdr *header, uint16_t id,
                          Bytes bytes, bool is_input)
{
    struct ib_uverbs_attr *attribute = &header->attrs[header->num_attrs];

    if (!bytes.size) {
        return;
    }
    header->num_attrs++;
    attribute->attr_id = id;
    attribute->len = bytes.size;
    attribute->flags = UVERBS_ATTR_F_MANDATORY;
    /* A short input stands in the place of its address. */
    if (is_input && bytes.size <= sizeof(attribute->data)) {
        memcpy(&attribute->data, bytes.start, bytes.size);
    } else {
        attribute->data = (uintptr_t)bytes.start;
    }
}

/*
 * Returns 0 or an errno. The kernel takes the same commands by write(), but
 * not from a process that has changed its user since it opened the device.
 */
int kernel_call(struct ibv_context *verbs, uint32_t number,
                const Command *command)
{
    union {
        struct ib_uverbs_ioctl_hdr header;
        char room[sizeof(struct ib_uverbs_ioctl_hdr) +
                  5 * sizeof(struct ib_uverbs_attr)];
    } call = { .room = {} };
    struct ib_uverbs_ioctl_hdr *header = &call.header;
    uint64_t which = number;

    HOLD_SIGNALS();
    header->object_id = UVERBS_OBJECT_DEVICE;
    header->method_id = UVERBS_METHOD_INVOKE_WRITE;
    header->driver_id = RDMA_DRIVER_VMW_PVRDMA;
    attribute_add(header, UVERBS_ATTR_WRITE_CMD, BYTES(which), true);
    attribute_add(header, UVERBS_ATTR_CORE_IN, command->in, true);
    attribute_add(header, UVERBS_ATTR_CORE_OUT, command->out, false);
    attribute_add(header, UVERBS_ATTR_UHW_IN, command->driver_in, true);
    attribute_add(header, UVERBS_ATTR_UHW_OUT, command->driver_out, false);
    header->length = (char *)&header->attrs[header->num_attrs] - call.room;
    return ioctl(verbs->cmd_fd, RDMA_VERBS_IOCTL, header) ? errno : 0;
}

/* An object must outlive the events that the program has been given for it. */
void kernel_await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond,
                       const uint32_t *acknowledged, uint32_t reported)
{
    pthread_mutex_lock(mutex);
    while (*acknowledged != reported) {
        pthread_cond_wait(cond, mutex);
    }
    pthread_mutex_unlock(mutex);
}

/* The device uses these pages, so a fork must not make them copy-on-write. */
void *pages_alloc(size_t size)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (pages == MAP_FAILED) {
        return NULL;
    }
    madvise(pages, size, MADV_DONTFORK);
    return pages;
}

/* The child of a fork may have reused the space. */
void pages_free(Context *context, void *pages, size_t size)
{
    if (pages && !context_is_inherited(context)) {
        munmap(pages, size);
    }
}

int pinned_alloc(Pinned *pinned, size_t size)
{
    *pinned = (Pinned) { pages_alloc(size), size };
    return pinned->bytes ? 0 : ENOMEM;
}

int pinned_register(Pinned *pinned, struct ibv_pd *pd, uint32_t more_access)
{
    struct ib_uverbs_reg_mr in = {
        .start = (uintptr_t)pinned->bytes,
        .length = pinned->size,
        .hca_va = (uintptr_t)pinned->bytes,
        .pd_handle = KERNEL_HANDLE(pd),
        .access_flags = IBV_ACCESS_LOCAL_WRITE | more_access,
    };
    struct ib_uverbs_reg_mr_resp out = {};
    int error = KERNEL(pd->context, REG_MR, BYTES(in), BYTES(out));

    if (!error) {
        pinned->handle = out.mr_handle | OUR_HANDLE;
        pinned->key = out.lkey;
    }
    return error;
}

/* This suits pages that were never allocated, or never registered. */
void pinned_free(Pinned *pinned, Context *context)
{
    struct ib_uverbs_dereg_mr in = { KERNEL_HANDLE(pinned) };

    if (HAS_OUR_HANDLE(pinned)) {
        KERNEL(context->verbs, DEREG_MR, BYTES(in));
    }
    pages_free(context, pinned->bytes, pinned->size);
    *pinned = (Pinned) {};
}
