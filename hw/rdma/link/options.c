/*
 * Properties of the device that a link owns, and that no other file names
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/visitor.h"
#include "link.h"

typedef struct RoceOptionValue {
    bool is_bool;
    bool is_on;
    char *text;
} RoceOptionValue;

static void roce_option_get(Object *device, Visitor *v, const char *name,
                            void *opaque, Error **errp)
{
    RoceOptionValue *value = opaque;
    char *text = value->text ?: (char *)"";

    if (value->is_bool) {
        visit_type_bool(v, name, &value->is_on, errp);
    } else {
        visit_type_str(v, name, &text, errp);
    }
}

static void roce_option_set(Object *device, Visitor *v, const char *name,
                            void *opaque, Error **errp)
{
    RoceOptionValue *value = opaque;

    if (DEVICE(device)->realized) {
        qdev_prop_set_after_realize(DEVICE(device), name, errp);
    } else if (value->is_bool) {
        visit_type_bool(v, name, &value->is_on, errp);
    } else {
        g_free(value->text);
        visit_type_str(v, name, &value->text, errp);
    }
}

static void roce_option_free(Object *device, const char *name, void *value)
{
    g_free(((RoceOptionValue *)value)->text);
    g_free(value);
}

void roce_link_options_add(Object *device, const RoceLinkOption *option)
{
    for (; option && option->name; option++) {
        RoceOptionValue *value = g_new0(RoceOptionValue, 1);

        value->is_bool = option->is_bool;
        object_property_add(device, option->name,
                            option->is_bool ? "bool" : "str", roce_option_get,
                            roce_option_set, roce_option_free, value);
        object_property_set_description(device, option->name,
                                        option->description);
    }
}

static RoceOptionValue *roce_option_value(Object *device, const char *name)
{
    return object_property_find_err(device, name, &error_abort)->opaque;
}

const char *roce_link_option(Object *device, const char *name)
{
    return roce_option_value(device, name)->text;
}

bool roce_link_option_is_on(Object *device, const char *name)
{
    return roce_option_value(device, name)->is_on;
}
