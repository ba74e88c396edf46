/*
 * The test as another host on the host link, by TCP
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PVRDMA_TEST_FAR_HOST_H
#define PVRDMA_TEST_FAR_HOST_H

#include "wire.h"

/* The device dials FAR_NUMBER. This peer has a lower GID, and so dials it. */
#define FAR_DIALER      0

#define DEVICE_IP       "127.77.9.1"
#define FAR_IP          "127.77.9.2"
#define OTHER_IP        "127.77.9.3"
#define FORBIDDEN_IP    "127.77.9.4"
#define HOST_LINK ",host-link=tcp:" DEVICE_IP ",host-link-allow=127.77.9.0/30"

typedef struct FarHost {
    Wire *w;
    int number;
    int listener;
    RoceAdvert advert;  /* ours, with no echo */
    RoceAdvert theirs;  /* the device's last answer */
    bool non_ip;
    int routers;        /* that our advertisements have passed */
    int mac_of;         /* if not 0, we send from that other device's MAC */
} FarHost;

FarHost far_host_start(Wire *w, int number, const char *ip);
/* Stops the wire too. */
void far_host_stop(FarHost *far);

/* Send these bytes as an advertisement. */
void far_host_send(FarHost *far, const void *advert, size_t size);
/* Advertise, and wait for the device's answer. */
void far_host_ask(FarHost *far);
/* Answer that, with the device's token as the echo. */
void far_host_confirm(FarHost *far);

/* These return a socket. Accepting gives -1 if the device has not dialed. */
int far_host_accept(FarHost *far);
int far_host_dial(FarHost *far, const char *from_ip);
/* Advertise and confirm, and accept the connection that this causes. */
int far_host_await_dial(FarHost *far);
/* Do all that it takes to have a path, as the dialer or the acceptor. */
int far_host_connect(FarHost *far);

RoceGreeting far_greeting(const RoceSecret *token, const char *role);

/* Give the record the CRC of itself and of that much payload. */
void record_seal(RoceRecord *record, uint32_t length);
void socket_write(int fd, const void *bytes, size_t size);
void socket_write_record(int fd, Wire *w, const Packet *packet);
void socket_await(int fd, Wire *w, void *bytes, size_t size);
bool socket_was_closed(int fd);

#endif
