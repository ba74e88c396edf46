# SPDX-License-Identifier: GPL-2.0-or-later
"""The benchmark's samples as a table, and as a plot."""

import subprocess
from pathlib import Path
from statistics import median

Samples = dict[str, list[float]]

SIZES = (64, 1024, 16384, 131072, 1048576)
CURVES = {"local": "local link", "stream": "Ethernet", "rxe": "Soft-RoCE"}
LARGE = "write_bw.1048576"

STALLS = {
    "local": "local 1 GiB WRITE",
    "ethernet": "Ethernet 1 GiB WRITE",
    "overrun": "overrun, 500 x 16384",
    "inline": "16384 inline requests",
    "register": "register 1 GiB",
    "pages": "query 40000 MRs by pages",
    "reset": "reset, 4000 PDs, 40000 MRs",
    "adapter.register": "ibverbs, register 1 GiB",
    "adapter.pieces": "the same in 8192 runs",
    "adapter.pin": "ibverbs, pin 1 GiB of RAM",
    "adapter.lookup": "ibverbs, RTR to nobody",
}

# What is shown, its samples, their unit, and the samples that it is set against
ROWS = [
    ("memcpy of 1 MiB", "machine.memcpy", "MB/s"),
    ("bare ring of 64 KiB slots", "machine.ring", "MB/s"),
    ("bare socket, 4 KiB datagrams", "machine.socket", "MB/s"),
    *((f"local: 1 MiB {tool.upper()}", f"local.{tool}_bw.1048576", "MB/s",
       "machine.ring", f"rxe.{tool}_bw.1048576")
      for tool in ("write", "read", "send")),
    ("local: 64-byte WRITE", "local.write_bw.64", "MB/s", "rxe.write_bw.64"),
    ("local: 2-byte SEND", "local.send_lat.2", "us", "rxe.send_lat.2"),
    *(row for netdev in ("stream", "dgram") for row in (
        (f"{netdev}: 1 MiB WRITE", f"{netdev}.{LARGE}", "MB/s",
         "machine.socket", f"rxe.{LARGE}"),
        (f"{netdev}: 2-byte SEND", f"{netdev}.send_lat.2", "us",
         "rxe.send_lat.2"))),
    ("stream, MTU 1500: 1 MiB WRITE", f"stream1500.{LARGE}", "MB/s",
     f"rxe1500.{LARGE}"),
    ("stream, MTU 1500: 2-byte SEND", "stream1500.send_lat.2", "us",
     "rxe1500.send_lat.2"),
    ("rxe: 1 MiB WRITE", f"rxe.{LARGE}", "MB/s"),
    ("rxe: 2-byte SEND", "rxe.send_lat.2", "us"),
    *((f"stream, {rate:.1%} loss: 1 MiB WRITE", f"loss{rate}.{LARGE}", "MB/s",
       f"loss0.{LARGE}") for rate in (0.001, 0.01)),
    *(row for size in (65536, 1048576) for row in (
        (f"ibverbs, nested: {size >> 10} KiB WRITE", f"nested.write_bw.{size}",
         "MB/s", f"host.write_bw.{size}"),
        (f"ibverbs, no guest: {size >> 10} KiB WRITE", f"adapter.write.{size}",
         "MB/s", f"host.write_bw.{size}"))),
    *(row for link in ("local", "ethernet") for row in (
        (f"{link}, no guest: 64-byte WRITE", f"costs.{link}.request", "ns"),
        (f"{link}, no guest: 1 MiB WRITE", f"costs.{link}.bandwidth", "MB/s",
         "machine.memcpy"),
        (f"{link}: 1000 busy QPs", f"scale.{link}.many", "MB/s",
         f"scale.{link}.few"),
        (f"{link}: the slowest of them", f"scale.{link}.many.slowest", "%"),
        (f"{link}: 10 busy among 4000", f"scale.{link}.idle", "MB/s",
         f"scale.{link}.few"))),
    *((f"stall: {what}", f"stall.{name}", "ms", f"whole.{name}")
      for name, what in STALLS.items()),
    *((f"migration, {what}: {measure}", f"migration.{name}.{measure}", unit)
      for name, what in (("none", "no device"), ("few", "10 QPs"),
                         ("many", "1000 QPs"), ("gibibyte", "1 GiB"))
      for measure, unit in (("downtime", "ms"), ("size", "KiB"))),
]


def _digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def _ratio(samples: Samples, name: str, yardstick: str) -> str:
    ratio = median(samples[name]) / median(samples[yardstick])
    label = ("10 QPs" if yardstick.endswith("few") else
             "no loss" if yardstick.startswith("loss") else
             yardstick.removeprefix("machine.").split(".")[0]
             .removesuffix("1500"))
    if yardstick.startswith("whole."):
        whole = _digits(median(samples[yardstick]))
        return f"1/{_digits(1 / ratio)} of its {whole} ms"
    if "_lat" in name:
        return f"1/{_digits(1 / ratio)} of {label}"
    return f"{_digits(ratio)} x {label}"


def table(samples: Samples) -> str:
    lines = [f"{'':36}{'median':>7}{'':6}{'least to most':17}ratio"]
    for title, name, unit, *yardsticks in ROWS:
        if name in samples:
            values = samples[name]
            spread = f"{_digits(min(values))} to {_digits(max(values))}"
            ratios = ", ".join(_ratio(samples, name, yardstick)
                               for yardstick in yardsticks)
            lines.append(f"{title:36}{_digits(median(values)):>7} {unit:5}"
                         f"{spread:17}{ratios}".rstrip())
    return "\n".join(lines)


def plot(samples: Samples, output: Path) -> None:
    script = ["set terminal svg size 900,340 background 'white'",
              "set multiplot layout 1,2; set logscale x 2; set logscale y",
              "set format x '%.0b %BB'; set xtics 64,16; set grid",
              "set key top left; set xlabel 'message size'"]
    for tool, title in (("write_bw", "WRITE bandwidth, MB/s"),
                        ("send_lat", "SEND latency, us")):
        script += [f"set title '{title}'", "plot " + ", ".join(
            f"'-' with linespoints title '{label}'"
            for label in CURVES.values())]
        for name in CURVES:
            script += [f"{size} {median(samples[f'{name}.{tool}.{size}'])}"
                       for size in SIZES] + ["e"]
    output.write_bytes(subprocess.check_output(
        ["gnuplot"], input="\n".join(script).encode()))
