/*
 * An IP address and a port of a host
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_SOCKET_ADDRESS_H
#define HW_RDMA_SOCKET_ADDRESS_H

#include "hw/rdma/types.h"

typedef struct RdmaSocketAddress {
    RdmaGid ip;
    uint16_t port;
} RdmaSocketAddress;

/* The same, as the host's calls take it */
typedef union RdmaSockaddr {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} RdmaSockaddr;

RdmaSockaddr rdma_sockaddr_of(const RdmaSocketAddress *address);
RdmaSocketAddress rdma_socket_address_of(const struct sockaddr *sockaddr);

/* The text is "IP", "IPV4:PORT" or "[IPV6]:PORT". With no port, that is 0. */
bool rdma_socket_address_parse(const char *text, RdmaSocketAddress *address);
/* A port of 0 is left out. */
RdmaText rdma_socket_address_text(const RdmaSocketAddress *address);

/* Whether the address names one host, and does so without an interface */
bool rdma_ip_is_of_one_host(const RdmaGid *ip);

#endif
