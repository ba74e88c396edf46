/*
 * RDMA trace events
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "trace/trace-pvrdma.h"
