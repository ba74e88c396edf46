/*
 * An IP address and a port of a host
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

/* The same, as the host's calls take it */
typedef union IpSockaddr {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} IpSockaddr;

IpSockaddr ip_port_sockaddr(const IpPort *address);
IpPort ip_port_of(const struct sockaddr *sockaddr);

/* The text is "IP", "IPV4:PORT" or "[IPV6]:PORT". With no port, that is 0. */
bool ip_port_parse(const char *text, IpPort *address);
/* A port of 0 is left out. */
RdmaText ip_port_text(const IpPort *address);

/* Whether the address names one host, and does so without an interface */
bool ip_is_of_one_host(const RdmaGid *ip);

#endif
