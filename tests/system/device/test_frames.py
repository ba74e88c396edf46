# SPDX-License-Identifier: GPL-2.0-or-later
"""Every frame that the device can send, as others' decoders see it."""

import zlib

import pytest
from pvrdma_lab.host import run
from rig.build import QTEST
from rig.suites import qtest_environment
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.utils import RawPcapReader

RC = {*range(0x15), 0x16, 0x17}
UC = set(range(0x20, 0x2c))
UD, CNP = {0x64, 0x65}, 0x81


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    path = tmp_path_factory.mktemp("frames") / "all.pcap"
    run([QTEST, "-p", "/pvrdma/frames/every-kind"],
        env={**qtest_environment(), "PVRDMA_CAPTURE": str(path)})
    return path


def test_tshark_decodes_them(capture):
    fields = ["ip.version", "infiniband.bth.opcode", "infiniband.bth.m",
              "_ws.expert.message", "_ws.malformed"]
    # RoCEv2 has its ICRC in place of UDP's checksum, over IPv6 too. The
    # payloads are not RPC, though tshark would guess that.
    lines = run(["tshark", "-r", capture, "-Y", "eth.type != 0x88b5",
                 "-o", "ip.check_checksum:TRUE",
                 "-o", "udp.ignore_ipv6_zero_checksum:TRUE",
                 "--disable-protocol", "rpcordma", "-T", "fields",
                 *(f"-e{field}" for field in fields)]).splitlines()
    seen = {"4": set(), "6": set()}
    for line in lines:
        version, opcode, migrated, complaints, malformed = line.split("\t")
        seen[version].add(int(opcode))
        assert (migrated in ("1", "True")) == (int(opcode) != CNP), line
        assert not complaints and not malformed, line
    assert seen["4"] == seen["6"] == {*RC, *UC, *UD, CNP}


def icrc_over_ipv6(frame):
    """scapy knows only IPv4's, so mask what the specification lets vary."""
    packet = frame[IPv6].copy()
    packet.tc, packet.fl, packet.hlim = 0xff, 0xfffff, 0xff
    packet[UDP].chksum = 0xffff
    packet[BTH].fecn = packet[BTH].becn = 1
    packet[BTH].resv6 = 0x3f
    return BTH.pack_icrc(zlib.crc32(b"\xff" * 8 + bytes(packet)[:-4]))


def test_scapy_finds_the_same_icrc(capture):
    seen = {4: set(), 6: set()}
    for sent, _ in RawPcapReader(str(capture)):
        frame = Ether(sent)
        if IP in frame:
            version, icrc = 4, frame[BTH].compute_icrc(None)
        elif IPv6 in frame:
            version, icrc = 6, icrc_over_ipv6(frame)
        else:
            continue
        seen[version].add(frame[BTH].opcode)
        assert icrc == sent[-4:], frame.summary()
    assert seen[4] == seen[6] == {*RC, *UC, *UD, CNP}
