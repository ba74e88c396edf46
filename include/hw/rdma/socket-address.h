/*
 * An IP address with a port: parsing, printing and struct sockaddr
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_SOCKET_ADDRESS_H
#define HW_RDMA_SOCKET_ADDRESS_H

#include "hw/rdma/types.h"

typedef struct IpPort {
    RdmaGid ip;
    uint16_t port;
} IpPort;

/* An IpPort as socket calls take it */
typedef union IpSockaddr {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} IpSockaddr;

IpSockaddr ip_port_sockaddr(const IpPort *address);
IpPort ip_port_of(const struct sockaddr *sockaddr);

/* The text is "IP", "IPV4:PORT" or "[IPV6]:PORT". A missing port is 0. */
bool ip_port_parse(const char *text, IpPort *address);
/* A port of 0 is left out. */
RdmaText ip_port_text(const IpPort *address);

/* Whether the address is unicast, and usable without naming an interface */
bool ip_is_of_one_host(const RdmaGid *ip);

#endif
