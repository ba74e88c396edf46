/*
 * Tokens, and the greetings that prove knowledge of them
 *
 * A guest can forge an advertisement, and so choose the token with which we
 * dial. A greeting holds only an HMAC under that token, so that the guest does
 * not choose what we send to somebody else's server.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "crypto/random.h"
#include "net.h"

#define FIRST_SEARCH_INTERVAL_MS 100

RoceBanner roce_banner(void)
{
    RoceBanner banner = { .version = ROCE_NET_VERSION };

    memcpy(banner.text, ROCE_NET_BANNER, sizeof(banner.text));
    return banner;
}

bool roce_banner_is_ours(const RoceBanner *banner)
{
    RoceBanner ours = roce_banner();

    return !memcmp(banner, &ours, sizeof(ours));
}

/* The time that this takes does not show how much of a guess was right. */
bool roce_secrets_match(const RoceSecret *a, const RoceSecret *b)
{
    uint8_t difference = 0;

    for (int i = 0; i < sizeof(a->bytes); i++) {
        difference |= a->bytes[i] ^ b->bytes[i];
    }
    return !difference;
}

RoceSecret roce_proof(const RoceSecret *token, const char *role)
{
    g_autoptr(GHmac) hmac = g_hmac_new(G_CHECKSUM_SHA256, token->bytes,
                                       sizeof(token->bytes));
    uint8_t digest[32];
    gsize size = sizeof(digest);
    RoceSecret proof;

    g_hmac_update(hmac, (const uint8_t *)role, strlen(role));
    g_hmac_get_digest(hmac, digest, &size);
    memcpy(proof.bytes, digest, sizeof(proof.bytes));
    return proof;
}

RoceGreeting roce_greeting(const RocePeer *peer, const RoceSecret *token,
                           const char *role)
{
    return (RoceGreeting) {
        .banner = roce_banner(),
        .session = peer->session,
        .proof = roce_proof(token, role),
    };
}

/* Renew the secrets, so that an overheard token is useless, and search anew. */
void roce_peer_start_afresh(RocePeer *peer)
{
    qcrypto_random_bytes(&peer->token, sizeof(peer->token), &error_fatal);
    qcrypto_random_bytes(&peer->session, sizeof(peer->session), &error_fatal);
    peer->dialers_proof = roce_proof(&peer->token, ROCE_PROOF_OF_DIALER);
    peer->heard = false;
    peer->confirmed = false;
    /* The first request is IP or non-IP, whichever last got through. */
    peer->requests = peer->non_ip;
    peer->next_search_ms = 0;
    peer->search_interval_ms = FIRST_SEARCH_INTERVAL_MS;
}

/* Have the end of the turn send the peer our token, with that echo. */
void roce_peer_advertise(RocePeer *peer, RoceSecret echo)
{
    peer->echo = echo;
    if (!QTAILQ_IN_USE(peer, due)) {
        QTAILQ_INSERT_TAIL(&peer->net->due, peer, due);
    }
    rdma_device_wake(peer->net->links->dev);
}
