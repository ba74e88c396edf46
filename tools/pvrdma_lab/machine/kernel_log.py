# SPDX-License-Identifier: GPL-2.0-or-later
"""Finds the reports of a guest's kernel that something is wrong with it."""

from __future__ import annotations

import re
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ..host import LabError

# A kernel may name the caller after the time.
STAMP = re.compile(r"\[ *(\d+\.\d+)\](?:\[ *[CT]\d+\])? ")
# The kernel lives on after a warning, and so as a rule does the command.
WARNING = r"WARNING: |UBSAN: |INFO: trying to register non-static key"
FAULT = (r"(watchdog: )?BUG: |BUG \S+ \(.*\): |kernel BUG at |Unable to handle "
         r"|INFO: task .* (blocked|can't die) for more than ")
# An oops has such a line, after one that gives its cause or else by itself.
OOPS = r".*: [0-9a-f]{4,16} \[#\d+\]"
CAUSE = r"BUG: (kernel NULL|unable to handle)|kernel BUG at |Unable to handle "
PANIC = r"Kernel panic - not syncing"
CUT = r"-+\[ cut here \]-+|={20,}$"
END = r"---\[ end (trace|Kernel panic)"
# Lockdep and the detector of hung tasks mark no end.
QUIET_SECONDS = 1
MAX_LINES = 2000
MAX_REPORTS = 10


class KernelFailure(LabError):
    """A guest's kernel has warned, oopsed or panicked."""


@dataclass
class _Report:
    lines: list[str]
    seconds: float
    is_warning: bool
    awaits_oops: bool
    is_panic: bool
    is_open: bool = True


def patterns(texts: Sequence[str]) -> list[re.Pattern[str]]:
    if isinstance(texts, str):
        raise LabError("the kernel's warnings that are allowed are a sequence "
                       "of patterns")
    for text in texts:
        try:
            if re.search(text, ""):
                raise LabError(f"the pattern '{text}' would allow every report")
        except re.error as error:
            raise LabError(f"'{text}' is no regular expression: {error}")
    return [re.compile(text) for text in texts]


class KernelLog:
    """Any thread may use the log, which outlasts restarts and migrations."""

    def __init__(self, allowed: Sequence[re.Pattern[str]] = ()) -> None:
        self._allowed = allowed
        self._reports: list[_Report] = []
        self._left_out = 0
        self._before: deque[str] = deque(maxlen=5)
        self._lock = threading.Lock()

    def _is_allowed(self, report: _Report) -> bool:
        text = "\n".join(report.lines)
        return not report.is_panic and any(pattern.search(text)
                                           for pattern in self._allowed)

    def _lead(self) -> list[str]:
        """A warning's own message lies between a cut and its first line."""
        lines = list(self._before)
        cuts = [index for index, line in enumerate(lines)
                if re.match(CUT, STAMP.sub("", line))]
        return lines[cuts[-1]:] if cuts else []

    def _begin(self, text: str, seconds: float) -> _Report:
        self._reports = [report for report in self._reports
                         if not self._is_allowed(report)]
        if len(self._reports) == MAX_REPORTS:
            self._reports.pop()
            self._left_out += 1
        self._reports.append(_Report(
            self._lead(), seconds, is_warning=bool(re.match(WARNING, text)),
            awaits_oops=bool(re.match(CAUSE, text)),
            is_panic=bool(re.match(PANIC, text))))
        self._before.clear()
        return self._reports[-1]

    def _report_of(self, text: str, seconds: float) -> _Report | None:
        report = self._reports[-1] if self._reports else None
        # The words of the next report must not make this one an allowed one.
        if report and (not report.is_open or re.match(CUT, text)
                       or not 0 <= seconds - report.seconds < QUIET_SECONDS):
            report.is_open, report = False, None
        is_oops = re.match(OOPS, text)
        if report and is_oops and report.awaits_oops:
            report.awaits_oops = False
        elif is_oops or re.match(f"{WARNING}|{FAULT}|{PANIC}", text):
            return self._begin(text, seconds)
        return report

    def take_line(self, line: str) -> None:
        stamp = STAMP.search(line)
        if not stamp:
            return
        text, seconds = line[stamp.end():], float(stamp[1])
        with self._lock:
            if report := self._report_of(text, seconds):
                report.seconds = seconds
                report.is_open = not re.match(END, text)
                if len(report.lines) < MAX_LINES:
                    report.lines.append(line[stamp.start():])
            self._before.append(line[stamp.start():])

    def has_fault(self) -> bool:
        """Whether there is a report after which a command may never end."""
        with self._lock:
            return any(not report.is_warning and not self._is_allowed(report)
                       for report in self._reports)

    def take_reports(self) -> str:
        """Return the reports that are neither allowed nor taken yet."""
        with self._lock:
            reports, self._reports = self._reports, []
            left_out, self._left_out = self._left_out, 0
        lines = [line for report in reports if not self._is_allowed(report)
                 for line in report.lines]
        if left_out:
            lines.append(f"({left_out} more reports are only in the log)")
        return "\n".join(lines)
