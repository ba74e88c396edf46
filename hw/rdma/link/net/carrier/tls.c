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

/*
 * With a pre-shared key, GnuTLS prefers ChaCha20, which is several times slower
 * than AES in hardware. So the client does not offer ChaCha20.
 */
#define FAST_PRIORITY CONFIG_TLS_PRIORITY ":-CHACHA20-POLY1305"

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

/* Make credentials from the same folder, for one end. */
static QCryptoTLSCreds *roce_tls_copy(Object *given, bool is_client,
                                      Error **errp)
{
    g_autoptr(Object) copy = object_new(object_get_typename(given));
    const char *endpoint = is_client ? "client" : "server";

    for (int i = 0; i < ARRAY_SIZE(common_properties); i++) {
        roce_tls_copy_property(given, copy, common_properties[i]);
    }
    if (is_client) {
        g_autofree char *priority = object_property_get_str(given, "priority",
                                                            &error_abort);

        if (!*priority) {
            object_property_set_str(copy, "priority", FAST_PRIORITY,
                                    &error_abort);
        }
        roce_tls_copy_property(given, copy, "username");
    }
    object_property_set_str(copy, "endpoint", endpoint, &error_abort);
    if (!user_creatable_complete(USER_CREATABLE(copy), errp)) {
        error_prepend(errp, "tls-creds: the device both dials and accepts, so "
                      "the folder must serve a %s too: ", endpoint);
        return NULL;
    }
    return QCRYPTO_TLS_CREDS(g_steal_pointer(&copy));
}

bool roce_tls_init(RoceTls *tls, const char *id, Error **errp)
{
    Object *given = object_resolve_path_component(object_get_objects_root(),
                                                  id);

    if (!given || !object_dynamic_cast(given, TYPE_QCRYPTO_TLS_CREDS)) {
        error_setg(errp, "tls-creds: '%s' is not the ID of TLS credentials: "
                   "add -object tls-creds-x509 or tls-creds-psk with that ID",
                   id);
        return false;
    }
    if (qcrypto_tls_creds_check_endpoint(
            QCRYPTO_TLS_CREDS(given), QCRYPTO_TLS_CREDS_ENDPOINT_SERVER,
            NULL)) {
        tls->server = QCRYPTO_TLS_CREDS(object_ref(given));
    } else {
        tls->server = roce_tls_copy(given, false, errp);
    }
    if (tls->server) {
        tls->client = roce_tls_copy(given, true, errp);
    }
    return tls->client;
}

void roce_tls_finalize(RoceTls *tls)
{
    object_unref(tls->client);
    object_unref(tls->server);
}
