/*
 * An IP address and a port of a host
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/socket-address.h"
#include "qemu/cutils.h"

IpSockaddr ip_port_sockaddr(const IpPort *address)
{
    IpSockaddr sockaddr;

    memset(&sockaddr, 0, sizeof(sockaddr));
    if (IN6_IS_ADDR_V4MAPPED(&address->ip)) {
        sockaddr.v4.sin_family = AF_INET;
        sockaddr.v4.sin_addr.s_addr = address->ip.s6_addr32[3];
        sockaddr.v4.sin_port = htons(address->port);
    } else {
        sockaddr.v6.sin6_family = AF_INET6;
        sockaddr.v6.sin6_addr = address->ip;
        sockaddr.v6.sin6_port = htons(address->port);
    }
    return sockaddr;
}

IpPort ip_port_of(const struct sockaddr *any)
{
    const IpSockaddr *sockaddr = (const IpSockaddr *)any;
    IpPort address = {};

    if (any->sa_family == AF_INET) {
        address.ip.s6_addr32[2] = htonl(0xffff);
        address.ip.s6_addr32[3] = sockaddr->v4.sin_addr.s_addr;
        address.port = ntohs(sockaddr->v4.sin_port);
    } else if (any->sa_family == AF_INET6) {
        address.ip = sockaddr->v6.sin6_addr;
        address.port = ntohs(sockaddr->v6.sin6_port);
    }
    return address;
}

bool ip_port_parse(const char *text, IpPort *address)
{
    g_autofree char *copy = g_strdup(text);
    char *ip = copy, *rest;
    unsigned port = 0;

    /* An IPv6 address has colons of its own, so only brackets can end it. */
    if (gid_parse(text, &address->ip)) {
        address->port = 0;
        return true;
    }
    if (*ip == '[') {
        ip++;
        rest = strchr(ip, ']');
        if (!rest) {
            return false;
        }
        *rest++ = '\0';
    } else {
        rest = strchrnul(ip, ':');
    }
    if (*rest == ':') {
        *rest++ = '\0';
        if (!g_ascii_isdigit(*rest) || qemu_strtoui(rest, NULL, 10, &port)) {
            return false;
        }
    } else if (*rest) {
        return false;
    }
    address->port = port;
    return port <= UINT16_MAX && gid_parse(ip, &address->ip);
}

RdmaText ip_port_text(const IpPort *address)
{
    bool is_v4 = IN6_IS_ADDR_V4MAPPED(&address->ip);
    char ip[INET6_ADDRSTRLEN];
    RdmaText result;

    if (is_v4) {
        inet_ntop(AF_INET, &address->ip.s6_addr32[3], ip, sizeof(ip));
    } else {
        inet_ntop(AF_INET6, &address->ip, ip, sizeof(ip));
    }
    if (address->port) {
        snprintf(result.text, sizeof(result.text), is_v4 ? "%s:%u" : "[%s]:%u",
                 ip, address->port);
    } else {
        pstrcpy(result.text, sizeof(result.text), ip);
    }
    return result;
}

bool ip_is_of_one_host(const RdmaGid *ip)
{
    if (gid_is_multicast(ip)) {
        return false;
    }
    if (IN6_IS_ADDR_V4MAPPED(ip)) {
        return ip->s6_addr32[3] != htonl(INADDR_ANY) &&
               ip->s6_addr32[3] != htonl(INADDR_BROADCAST);
    }
    return !IN6_IS_ADDR_UNSPECIFIED(ip) && !IN6_IS_ADDR_LINKLOCAL(ip);
}
