/*
 * The fault-* properties, which can be set at any time
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/visitor.h"
#include "../transport.h"

const char *const roce_fault_names[ROCE_FAULTS] = {
    "fault-drop", "fault-duplicate", "fault-reorder", "fault-corrupt",
    "fault-delay", "fault-ecn",
};

static double *roce_rate_named(RoceFaultConfig *config, const char *name)
{
    RoceFault fault = 0;

    while (strcmp(roce_fault_names[fault], name)) {
        fault++;
    }
    return &config->rates[fault];
}

static void roce_rate_get(Object *obj, Visitor *v, const char *name,
                          void *opaque, Error **errp)
{
    visit_type_number(v, name, roce_rate_named(opaque, name), errp);
}

static void roce_rate_set(Object *obj, Visitor *v, const char *name,
                          void *opaque, Error **errp)
{
    RoceFaultConfig *config = opaque;
    double rate;

    if (!visit_type_number(v, name, &rate, errp)) {
        return;
    }
    if (!(rate >= 0 && rate <= 1)) {
        error_setg(errp, "%s is a share of all packets, from 0 to 1, not %g",
                   name, rate);
        return;
    }
    *roce_rate_named(config, name) = rate;
    roce_faults_changed(config);
}

static void roce_delay_get(Object *obj, Visitor *v, const char *name,
                           void *opaque, Error **errp)
{
    visit_type_uint32(v, name, &((RoceFaultConfig *)opaque)->delay_us, errp);
}

static void roce_delay_set(Object *obj, Visitor *v, const char *name,
                           void *opaque, Error **errp)
{
    uint32_t delay_us;

    if (!visit_type_uint32(v, name, &delay_us, errp)) {
        return;
    }
    if (delay_us > ROCE_MAX_DELAY_US) {
        error_setg(errp, "%s must be at most %u", name, ROCE_MAX_DELAY_US);
        return;
    }
    ((RoceFaultConfig *)opaque)->delay_us = delay_us;
}

static void roce_seed_get(Object *obj, Visitor *v, const char *name,
                          void *opaque, Error **errp)
{
    visit_type_uint32(v, name, &((RoceFaultConfig *)opaque)->seed, errp);
}

static void roce_seed_set(Object *obj, Visitor *v, const char *name,
                          void *opaque, Error **errp)
{
    RoceFaultConfig *config = opaque;

    if (visit_type_uint32(v, name, &config->seed, errp)) {
        config->packets = 0;
    }
}

void roce_fault_properties_add(Object *obj, RoceFaultConfig *config)
{
    config->delay_us = ROCE_DEFAULT_DELAY_US;
    for (int fault = 0; fault < ROCE_FAULTS; fault++) {
        object_property_add(obj, roce_fault_names[fault], "number",
                            roce_rate_get, roce_rate_set, NULL, config);
    }
    object_property_add(obj, "fault-delay-us", "uint32", roce_delay_get,
                        roce_delay_set, NULL, config);
    object_property_add(obj, "fault-seed", "uint32", roce_seed_get,
                        roce_seed_set, NULL, config);
}
