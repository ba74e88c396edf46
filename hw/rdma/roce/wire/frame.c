/*
 * A packet on Ethernet: the IP and UDP headers before it, the ICRC after
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <isa-l/crc.h>
#include "net/checksum.h"
#include "net/eth.h"
#include "qemu/iov.h"
#include "packet.h"

#define IP4_BYTES       20
#define IP6_BYTES       40
#define UDP_BYTES       8
#define ICRC_BYTES      4
#define OPCODE_FLUSH    0x1c
#define LRH_BYTES       8
#define IP4_PLAIN       0x45    /* version 4, with no options */
#define IP4_IN_GID      12

static size_t roce_ip_bytes(const RoceRoute *route)
{
    return IN6_IS_ADDR_V4MAPPED(&route->dgid) ? IP4_BYTES : IP6_BYTES;
}

size_t roce_frame_bth_end(const RoceRoute *route)
{
    return ETH_HLEN + roce_ip_bytes(route) + UDP_BYTES + ROCE_BTH_BYTES;
}

static void roce_ip_write(const RoceRoute *route, size_t udp_bytes, uint8_t *ip)
{
    if (roce_ip_bytes(route) == IP6_BYTES) {
        stl_be_p(ip, 6 << 28 | route->traffic_class << 20 | route->flow_label);
        stw_be_p(ip + 4, udp_bytes);
        ip[6] = IP_PROTO_UDP;
        ip[7] = route->hop_limit;
        memcpy(ip + 8, &route->sgid, sizeof(RdmaGid));
        memcpy(ip + 24, &route->dgid, sizeof(RdmaGid));
        return;
    }
    ip[0] = IP4_PLAIN;
    ip[1] = route->traffic_class;
    stw_be_p(ip + 2, IP4_BYTES + udp_bytes);
    stl_be_p(ip + 4, IP_DF);
    ip[8] = route->hop_limit;
    ip[9] = IP_PROTO_UDP;
    stw_be_p(ip + 10, 0);
    memcpy(ip + 12, route->sgid.s6_addr + IP4_IN_GID, 4);
    memcpy(ip + 16, route->dgid.s6_addr + IP4_IN_GID, 4);
    stw_be_p(ip + 10, net_raw_checksum(ip, IP4_BYTES));
}

/*
 * RoCEv2's ICRC covers the packet from its IP header on (RoCEv2 A17.3.3). Bits
 * of 1 take the place of InfiniBand's LRH, and of each field that a router may
 * change.
 */
static uint32_t roce_icrc(const uint8_t *ip, size_t ip_bytes, size_t size)
{
    uint8_t masked[LRH_BYTES + IP6_BYTES + UDP_BYTES + ROCE_BTH_BYTES];
    size_t headers = ip_bytes + UDP_BYTES + ROCE_BTH_BYTES;
    uint8_t *copy = masked + LRH_BYTES;

    memset(masked, 0xff, LRH_BYTES);
    memcpy(copy, ip, headers);
    if (ip_bytes == IP4_BYTES) {
        /* The type of service, the time to live and the checksum */
        copy[1] = copy[8] = copy[10] = copy[11] = 0xff;
    } else {
        /* The traffic class, the flow label and the hop limit */
        copy[0] |= 0x0f;
        copy[1] = copy[2] = copy[3] = copy[7] = 0xff;
    }
    /* UDP's checksum, and the BTH's byte with the congestion bits */
    stw_be_p(copy + ip_bytes + 6, 0xffff);
    copy[ip_bytes + UDP_BYTES + 4] = 0xff;
    return crc32_gzip_refl(crc32_gzip_refl(0, masked, LRH_BYTES + headers),
                           ip + headers, size - headers);
}

/*
 * rxe takes the headers of a FLUSH for its payload too, and so its ICRC covers
 * them twice. It drops a FLUSH with the right ICRC. So we send rxe's, and take
 * either.
 */
static uint32_t roce_icrc_of_rxe(uint32_t icrc, const uint8_t *bth, size_t size)
{
    return bth[0] == OPCODE_FLUSH ? crc32_gzip_refl(icrc, bth, size) : icrc;
}

/* The payload is copied first, since the guest can change it under the ICRC. */
size_t roce_frame_write(const RoceBurst *packet, MACAddr smac, uint8_t *frame)
{
    size_t ip_bytes = roce_ip_bytes(&packet->route);
    uint8_t *ip = frame + ETH_HLEN;
    uint8_t *udp = ip + ip_bytes;
    uint8_t *end = udp + UDP_BYTES;

    end += roce_headers_write(packet, end);
    roce_burst_copy_payload(packet, end);
    end += packet->length;
    stl_he_p(end, 0);
    end += roce_padding(packet->length);

    memcpy(frame, packet->dmac.a, ETH_ALEN);
    memcpy(frame + ETH_ALEN, smac.a, ETH_ALEN);
    stw_be_p(frame + 12, ip_bytes == IP4_BYTES ? ETH_P_IP : ETH_P_IPV6);
    roce_ip_write(&packet->route, end + ICRC_BYTES - udp, ip);
    stw_be_p(udp, packet->route.udp_port);
    stw_be_p(udp + 2, ROCE_UDP_PORT);
    stw_be_p(udp + 4, end + ICRC_BYTES - udp);
    stw_be_p(udp + 6, 0);
    stl_le_p(end, roce_icrc_of_rxe(roce_icrc(ip, ip_bytes, end - ip),
                                   udp + UDP_BYTES, end - udp - UDP_BYTES));
    return end + ICRC_BYTES - frame;
}

static size_t roce_udp_bytes(const RoceBurst *packet)
{
    uint8_t headers[ROCE_MAX_HEADERS];

    return UDP_BYTES + roce_headers_write(packet, headers) +
           ROUND_UP(packet->length, 4) + ICRC_BYTES;
}

bool roce_frames_fit(const RoceBurst *burst, uint32_t nic_mtu)
{
    /* Every packet but the last is full, and a path MTU is a power of two. */
    uint32_t mtu = pow2ceil(DIV_ROUND_UP(burst->length, burst->packets));
    size_t ip_bytes = roce_ip_bytes(&burst->route);
    RoceBurst first, last;

    if (mtu + ROCE_OVERHEAD <= nic_mtu) {
        return true;
    }
    /* No middle packet has more headers than the first or the last. */
    first = roce_burst_part(burst, 0, 1, mtu);
    last = roce_burst_part(burst, burst->packets - 1, 1, mtu);
    return ip_bytes + roce_udp_bytes(&first) <= nic_mtu &&
           ip_bytes + roce_udp_bytes(&last) <= nic_mtu;
}

static RdmaGid roce_gid_from_ip4(const uint8_t *address)
{
    RdmaGid gid = { .s6_addr = { [10] = 0xff, [11] = 0xff } };

    memcpy(gid.s6_addr + IP4_IN_GID, address, 4);
    return gid;
}

static bool roce_ip4_route(const uint8_t *ip, RoceRoute *route)
{
    if (ip[0] != IP4_PLAIN || ip[9] != IP_PROTO_UDP ||
        lduw_be_p(ip + 6) & (IP_MF | IP_OFFMASK)) {
        return false;
    }
    *route = (RoceRoute) {
        .sgid = roce_gid_from_ip4(ip + 12),
        .dgid = roce_gid_from_ip4(ip + 16),
        .hop_limit = ip[8],
        .traffic_class = ip[1],
    };
    return true;
}

static bool roce_ip6_route(const uint8_t *ip, RoceRoute *route)
{
    *route = (RoceRoute) {
        .flow_label = extract32(ldl_be_p(ip), 0, 20),
        .traffic_class = extract32(ldl_be_p(ip), 20, 8),
        .hop_limit = ip[7],
    };
    memcpy(&route->sgid, ip + 8, sizeof(RdmaGid));
    memcpy(&route->dgid, ip + 24, sizeof(RdmaGid));
    return ip[0] >> 4 == 6 && ip[6] == IP_PROTO_UDP &&
           !IN6_IS_ADDR_V4MAPPED(&route->dgid) &&
           !IN6_IS_ADDR_V4MAPPED(&route->sgid);
}

/*
 * Read the addresses of a frame of that EtherType. False if it is not RoCEv2.
 */
bool roce_frame_route(const uint8_t *frame, size_t size, uint16_t type,
                      RoceRoute *route)
{
    const uint8_t *ip = frame + ETH_HLEN;
    size_t ip_bytes = type == ETH_P_IP ? IP4_BYTES : IP6_BYTES;

    if ((type != ETH_P_IP && type != ETH_P_IPV6) ||
        size < ETH_HLEN + ip_bytes + UDP_BYTES ||
        lduw_be_p(ip + ip_bytes + 2) != ROCE_UDP_PORT) {
        return false;
    }
    return type == ETH_P_IP ? roce_ip4_route(ip, route)
                            : roce_ip6_route(ip, route);
}

/* Check the frame and read its packet. The caller has read the route. */
RoceFrameVerdict roce_frame_read(const uint8_t *frame, size_t size,
                                 RoceBurst *packet, struct iovec *payload)
{
    size_t ip_bytes = roce_ip_bytes(&packet->route);
    const uint8_t *ip = frame + ETH_HLEN;
    const uint8_t *bth = ip + ip_bytes + UDP_BYTES;
    /* The frame itself may have been padded. */
    size_t udp_bytes = lduw_be_p(ip + ip_bytes + 4);
    size_t inner = udp_bytes - UDP_BYTES - ICRC_BYTES;
    uint32_t icrc, claimed;
    uint32_t padding;
    size_t headers;

    if (udp_bytes < UDP_BYTES + ROCE_BTH_BYTES + ICRC_BYTES ||
        ETH_HLEN + ip_bytes + udp_bytes > size) {
        return ROCE_FRAME_MALFORMED;
    }
    icrc = roce_icrc(ip, ip_bytes, bth + inner - ip);
    claimed = ldl_le_p(bth + inner);
    if (claimed != icrc && claimed != roce_icrc_of_rxe(icrc, bth, inner)) {
        return ROCE_FRAME_BAD_ICRC;
    }
    headers = roce_headers_read(packet, bth, inner, &padding);
    if (!headers || headers + padding > inner) {
        return ROCE_FRAME_MALFORMED;
    }
    packet->route.udp_port = lduw_be_p(ip + ip_bytes);
    packet->packets = 1;
    packet->length = inner - headers - padding;
    packet->iov = payload;
    packet->iov_count = 1;
    *payload = (struct iovec) { (void *)bth + headers, packet->length };
    return ROCE_FRAME_GOOD;
}

/*
 * Write a datagram's 40-byte GRH area, which in RoCEv2 ends with the IP header.
 */
RdmaNetwork roce_grh_write(const RoceBurst *packet, uint8_t *grh)
{
    size_t ip_bytes = roce_ip_bytes(&packet->route);

    memset(grh, 0, RDMA_GRH_BYTES);
    roce_ip_write(&packet->route, roce_udp_bytes(packet),
                  grh + RDMA_GRH_BYTES - ip_bytes);
    return ip_bytes == IP4_BYTES ? RDMA_NETWORK_IPV4 : RDMA_NETWORK_IPV6;
}

/* A group's MAC is a fixed prefix, and the low bits of its IP address. */
MACAddr roce_multicast_mac(const RdmaGid *group)
{
    const uint8_t *low = group->s6_addr + IP4_IN_GID;

    if (IN6_IS_ADDR_V4MAPPED(group)) {
        return (MACAddr){ { 0x01, 0x00, 0x5e, low[1] & 0x7f, low[2], low[3] } };
    }
    return (MACAddr) { { 0x33, 0x33, low[0], low[1], low[2], low[3] } };
}
