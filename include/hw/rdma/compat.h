/*
 * Everything that differs between QEMU 10.0 and 11.1
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_COMPAT_H
#define HW_RDMA_COMPAT_H

#include "migration/vmstate.h"

#if QEMU_VERSION_MAJOR >= 11
#include "hw/core/boards.h"
#include "hw/core/qdev-properties.h"
#include "hw/core/qdev-properties-system.h"
#include "system/address-spaces.h"
#include "system/ramblock.h"
typedef const void RdmaClassData;
#define rdma_vmstate_load_value(f, value, field)                      \
    ((field)->info->load                                              \
     ? (field)->info->load(f, value, (field)->size, field, NULL)      \
     : (field)->info->get(f, value, (field)->size, field) >= 0)
#define rdma_vmstate_save(f, vmsd, opaque, errp) \
    vmstate_save_state(f, vmsd, opaque, NULL, errp)
#else
#include "exec/address-spaces.h"
#include "hw/boards.h"
#include "hw/qdev-properties.h"
#include "hw/qdev-properties-system.h"
typedef void RdmaClassData;
#define rdma_vmstate_load_value(f, value, field) \
    ((field)->info->get(f, value, (field)->size, field) >= 0)
#define rdma_vmstate_save(f, vmsd, opaque, errp) \
    vmstate_save_state_with_err(f, vmsd, opaque, NULL, errp)
#endif

#endif
