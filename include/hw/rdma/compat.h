/*
 * Everything that differs between QEMU's versions
 *
 * Each choice goes by what the tree has and not by the version number, so that
 * a version which we have not tried has a good chance to build.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_COMPAT_H
#define HW_RDMA_COMPAT_H

#include "migration/vmstate.h"
/* Our meson.build generates this header. */
#include "pvrdma/qemu-has.h"

#if QEMU_HAS_CORE_BOARDS_H
#include "hw/core/boards.h"
#else
#include "hw/boards.h"
#endif

#if QEMU_HAS_CORE_QDEV_PROPERTIES_H
#include "hw/core/qdev-properties.h"
#include "hw/core/qdev-properties-system.h"
#else
#include "hw/qdev-properties.h"
#include "hw/qdev-properties-system.h"
#endif

#if QEMU_HAS_SYSTEM_ADDRESS_SPACES_H
#include "system/address-spaces.h"
#else
#include "exec/address-spaces.h"
#endif

#if QEMU_HAS_SYSTEM_MEMORY_CACHED_H
#include "system/memory_cached.h"
#endif

#if QEMU_HAS_SYSTEM_RAMBLOCK_H
#include "system/ramblock.h"
#include "system/ramlist.h"
#else
#include "exec/ramblock.h"
#include "exec/ramlist.h"
#endif

/* QEMU has every variable of a function zeroed, except those with this mark. */
#ifndef QEMU_UNINITIALIZED
#if HAS_UNINITIALIZED
#define QEMU_UNINITIALIZED __attribute__((uninitialized))
#else
#define QEMU_UNINITIALIZED
#endif
#endif

/* A QEMU without lockless MMIO takes the BQL for each access. */
#if !QEMU_HAS_LOCKLESS_IO
static inline void memory_region_enable_lockless_io(MemoryRegion *region)
{
    region->disable_reentrancy_guard = true;
}
#endif

#if QEMU_HAS_CONST_CLASS_DATA
typedef const void RdmaClassData;
#else
typedef void RdmaClassData;
#endif

#if QEMU_HAS_VMSTATE_INFO_LOAD
#define rdma_vmstate_load_value(f, value, field)                      \
    ((field)->info->load                                              \
     ? (field)->info->load(f, value, (field)->size, field, NULL)      \
     : (field)->info->get(f, value, (field)->size, field) >= 0)
#else
#define rdma_vmstate_load_value(f, value, field) \
    ((field)->info->get(f, value, (field)->size, field) >= 0)
#endif

#if QEMU_HAS_VMSTATE_SAVE_WITH_ERR
#define rdma_vmstate_save(f, vmsd, opaque, errp) \
    vmstate_save_state_with_err(f, vmsd, opaque, NULL, errp)
#else
#define rdma_vmstate_save(f, vmsd, opaque, errp) \
    vmstate_save_state(f, vmsd, opaque, NULL, errp)
#endif

#endif
