/*
 * The credentials that protect the TCP carrier
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qom/object_interfaces.h"
#include "qom/qom-qobject.h"
#include "qobject/qstring.h"
#include "carrier.h"

/* These mean the same at both ends. Each kind of credentials has some. */
static const char *const common_properties[] = {
    "dir", "verify-peer", "priority", "sanity-check", "passwordid",
};

static void roce_tls_copy_property(Object *from, Object *to, const char *name)
{
    QObject *value;
    QString *text;

    if (!object_property_find(from, name)) {
        return;
    }
    value = object_property_get_qobject(from, name, &error_abort);
    text = qobject_to(QString, value);
    /* A string that has never been set is read as an empty one. */
    if (!text || *qstring_get_str(text)) {
        object_property_set_qobject(to, name, value, &error_abort);
    }
    qobject_unref(value);
}

/* Make credentials from the same folder, for the other end. */
static QCryptoTLSCreds *roce_tls_twin(Object *given, const char *endpoint,
                                      Error **errp)
{
    g_autoptr(Object) twin = object_new(object_get_typename(given));

    for (int i = 0; i < ARRAY_SIZE(common_properties); i++) {
        roce_tls_copy_property(given, twin, common_properties[i]);
    }
    object_property_set_str(twin, "endpoint", endpoint, &error_abort);
    if (!user_creatable_complete(USER_CREATABLE(twin), errp)) {
        error_prepend(errp, "tls-creds: the device both dials and accepts, so "
                      "the folder must serve a %s too: ", endpoint);
        return NULL;
    }
    return QCRYPTO_TLS_CREDS(g_steal_pointer(&twin));
}

bool roce_tls_init(RoceTls *tls, const char *id, Error **errp)
{
    Object *given = object_resolve_path_component(object_get_objects_root(),
                                                  id);
    QCryptoTLSCreds *creds;

    if (!given || !object_dynamic_cast(given, TYPE_QCRYPTO_TLS_CREDS)) {
        error_setg(errp, "tls-creds: '%s' is not the ID of TLS credentials: "
                   "add -object tls-creds-x509 or tls-creds-psk with that ID",
                   id);
        return false;
    }
    creds = QCRYPTO_TLS_CREDS(object_ref(given));
    if (qcrypto_tls_creds_check_endpoint(
            creds, QCRYPTO_TLS_CREDS_ENDPOINT_SERVER, NULL)) {
        *tls = (RoceTls) { roce_tls_twin(given, "client", errp), creds };
    } else {
        *tls = (RoceTls) { creds, roce_tls_twin(given, "server", errp) };
    }
    return tls->client && tls->server;
}

void roce_tls_finalize(RoceTls *tls)
{
    object_unref(tls->client);
    object_unref(tls->server);
}
