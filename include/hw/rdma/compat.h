/*
 * Everything that differs between QEMU 10.0 and 11.1
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_COMPAT_H
#define HW_RDMA_COMPAT_H

#if QEMU_VERSION_MAJOR >= 11
#include "hw/core/qdev-properties.h"
#include "hw/core/qdev-properties-system.h"
#include "system/address-spaces.h"
#include "system/ramblock.h"
typedef const void RdmaClassData;
#else
#include "exec/address-spaces.h"
#include "hw/qdev-properties.h"
#include "hw/qdev-properties-system.h"
typedef void RdmaClassData;
#endif

#endif
