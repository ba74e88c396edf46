/*
 * Objects that the driver has asked for and then abandoned
 *
 * Linux's driver waits for a reply in a way that a signal can interrupt. The
 * driver then unpins the object's pages, frees the page directory, and tells us
 * nothing. But the driver never changes a live object's directory. So an object
 * is abandoned if its directory has changed, or is given to another object. The
 * interface promises none of this, so other drivers' objects are left alone.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "pvrdma.h"

static RdmaTable *pvrdma_table_of(PvrdmaState *s, uint32_t code)
{
    switch (code) {
    case PVRDMA_CMD_CREATE_MR:
        return &s->rdma.mrs;
    case PVRDMA_CMD_CREATE_CQ:
        return &s->rdma.cqs;
    case PVRDMA_CMD_CREATE_SRQ:
        return &s->rdma.srqs;
    default:
        return &s->rdma.qps;
    }
}

/* Returns 0 for a command that has no page directory. */
static dma_addr_t pvrdma_directory_of(const PvrdmaCommand *cmd)
{
    switch (le32_to_cpu(cmd->code)) {
    case PVRDMA_CMD_CREATE_MR:
        if (le32_to_cpu(cmd->create_mr.type) != PVRDMA_MR_USER) {
            return 0;
        }
        return le64_to_cpu(cmd->create_mr.directory);
    case PVRDMA_CMD_CREATE_CQ:
        return le64_to_cpu(cmd->create_cq.directory);
    case PVRDMA_CMD_CREATE_SRQ:
        return le64_to_cpu(cmd->create_srq.directory);
    case PVRDMA_CMD_CREATE_QP:
        return le64_to_cpu(cmd->create_qp.directory);
    default:
        return 0;
    }
}

static void pvrdma_end_abandoned(PvrdmaState *s, uint32_t code, void *object)
{
    switch (code) {
    case PVRDMA_CMD_CREATE_MR:
        rdma_mr_destroy(object);
        break;
    case PVRDMA_CMD_CREATE_CQ:
        rdma_cq_destroy(object);
        break;
    case PVRDMA_CMD_CREATE_SRQ:
        rdma_srq_destroy(object);
        break;
    default:
        rdma_qp_destroy(object);
    }
}

static bool pvrdma_directory_has_changed(PvrdmaState *s,
                                         const PvrdmaCreated *created)
{
    uint64_t table;

    return rdma_dma_read(&s->rdma, created->directory, &table, sizeof(table)) &&
           table != created->first_table;
}

/* Called before each command */
void pvrdma_abandoned_sweep(PvrdmaState *s, const PvrdmaCommand *cmd)
{
    dma_addr_t directory = pvrdma_directory_of(cmd);

    for (int i = 0; i < PVRDMA_WATCHED_OBJECTS; i++) {
        PvrdmaCreated *created = &s->created[i];
        RdmaTable *table = pvrdma_table_of(s, created->code);
        void *object = rdma_table_find(table, created->handle);

        if (!created->directory) {
            continue;
        }
        /* An object that has gone is forgotten before its handle is reused. */
        if (!object) {
            created->directory = 0;
        } else if (created->directory == directory ||
                   pvrdma_directory_has_changed(s, created)) {
            trace_pvrdma_abandoned(table->kind, created->handle);
            created->directory = 0;
            pvrdma_end_abandoned(s, created->code, object);
        }
    }
}

/* The command has made the object with that handle. */
void pvrdma_abandoned_watch(PvrdmaState *s, const PvrdmaCommand *cmd,
                            uint32_t handle)
{
    PvrdmaCreated created = {
        .code = le32_to_cpu(cmd->code),
        .handle = handle,
        .directory = pvrdma_directory_of(cmd),
    };

    /* A QP destroyed with its CQ can have left an entry for this handle. */
    for (int i = 0; i < PVRDMA_WATCHED_OBJECTS; i++) {
        if (s->created[i].code == created.code &&
            s->created[i].handle == handle) {
            s->created[i].directory = 0;
        }
    }
    if (s->driver_is_linux && created.directory &&
        rdma_dma_read(&s->rdma, created.directory, &created.first_table,
                      sizeof(created.first_table))) {
        s->created[s->num_created++ % PVRDMA_WATCHED_OBJECTS] = created;
    }
}
