/*
 * An IP address with a port: parsing, printing and struct sockaddr
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/socket-address.h"
#include "qemu/cutils.h"
#include "qemu/sockets.h"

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
    /* inet_parse() needs a port, and brackets round an IPv6 address. */
    g_autofree char *whole = g_strconcat(
        text, g_str_has_suffix(text, "]") ? ":0" : "", NULL);
    g_autoptr(InetSocketAddress) parts = g_new0(InetSocketAddress, 1);
    guint64 port = 0;
    bool good = gid_parse(text, &address->ip) ||
                (!inet_parse(parts, whole, NULL) &&
                 gid_parse(parts->host, &address->ip) &&
                 g_ascii_string_to_unsigned(parts->port, 10, 0, UINT16_MAX,
                                            &port, NULL));

    address->port = port;
    return good;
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
