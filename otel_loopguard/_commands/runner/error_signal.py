"""How wrong the work is: a number from verify's output or from its JUnit reports."""

import contextlib
import glob
import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from .stamps import Stamps, stamps_of, unchanged, written_since

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
_LONGEST_MATCH = 64 << 10
_SUITE_TAGS = ("testsuites", "testsuite")
_XML_ERRORS = (ElementTree.ParseError, ValueError, LookupError)


class NoSignal(Exception):  # noqa: N818 - the loop goes on
    """The message says why the errors could not be counted."""


class PatternCount:
    """The sum of the numbers captured on the last matching line or, with no group, the number of matches."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self._stdout, self._stderr = _Matches(pattern), _Matches(pattern)
        self.readers = self._stdout.read, self._stderr.read

    def count(self, succeeded: bool) -> float:
        matches = self._stdout.count + self._stderr.count
        if not matches and not succeeded:
            raise NoSignal("verify failed, and verify.error_pattern matches nothing in its output")
        if not self._pattern.groups:
            return matches
        return sum(map(_number, (self._stderr if self._stderr.count else self._stdout).last_captured))


class _Matches:
    """In one stream. The end of a block waits for the next, since a match may span lines."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern, self._held, self._position = pattern, "", 0
        self.count = 0
        self.last_captured: list[str] = []

    def read(self, block: str, is_last: bool) -> None:
        text = self._held + block
        limit = max(0, len(text) - _LONGEST_MATCH)
        end = len(text) if is_last else text.rfind("\n", 0, limit) + 1 or limit
        line_end = -1
        for match in self._pattern.finditer(text, self._position):
            if match.start() >= end:
                break
            if not match[0]:
                continue
            if match.start() > line_end:
                self.last_captured = []
                newline = text.find("\n", match.start())
                line_end = newline if newline >= 0 else len(text)
            self.count += 1
            self.last_captured += filter(None, match.groups())
            self._position = match.end()
        self._held, self._position = text[end:], max(0, self._position - end)


def _number(text: str) -> float:
    try:
        number = float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e300:
        raise NoSignal(f"verify.error_pattern captured {text[:40]!r}, which is not a number of 0 or more")
    return number


class JUnitReports:
    """The files that `verify.junit_file` names, over the iterations of one run."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name, self._most_tests = folder, name, 0
        self._latest: Stamps = {}
        self._reports: Stamps = {}

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Put this around verify: a report that it does not write is about other code."""
        before = stamps_of(self._matching())
        try:
            yield
        finally:
            self._latest = written_since(before, self._matching())
            self._reports |= {path: stamp for path, stamp in self._latest.items() if _is_report(path)}

    def written(self) -> set[Path]:
        """The reports that are as verify left them. Other files may match the name too, such as a pom.xml."""
        return unchanged(self._reports)

    def count(self, succeeded: bool) -> int:
        if not self._latest:
            raise NoSignal(f"verify wrote no {self._name} in {self._folder}")
        # If none of the files is a report, reading one says why.
        paths = self._latest.keys() & self._reports.keys() or self._latest
        tests = [each for path in paths for each in read_junit(path)]
        ran, failed = sum(ran for ran, _ in tests), sum(failed for _, failed in tests)
        self._most_tests = max(self._most_tests, ran)
        # A broken import turns a hundred failures into one error, which is no improvement.
        return 0 if succeeded and not failed else failed + self._most_tests - ran

    def _matching(self) -> list[Path]:
        names = {self._name, *glob.glob(self._name, root_dir=self._folder, recursive=True)}  # noqa: PTH207 - may be absolute
        return [self._folder / name for name in names]


def _is_report(path: Path) -> bool:
    """By its first tag, so a report that was cut off is one too, as is one that never got a byte."""
    with contextlib.suppress(OSError, *_XML_ERRORS), path.open("rb") as file:
        return not file.peek() or _tag(next(ElementTree.iterparse(file, ["start"]))[1]) in _SUITE_TAGS
    return False


def read_junit(path: Path) -> list[tuple[int, int]]:
    """How many tests ran and how many failed, for each part of the report."""
    try:
        root = ElementTree.parse(path).getroot()
        if _tag(root) not in _SUITE_TAGS:
            raise ValueError(f"it starts with <{_tag(root)[:40]}>, not <testsuite>")
        return [_counts_in(element) for element in root.iter()]
    except OSError as error:
        raise NoSignal(f"cannot read {path} ({error.strerror})") from None
    except _XML_ERRORS as error:
        raise NoSignal(f"{path} is not a JUnit report: {error}") from None


def _counts_in(element: ElementTree.Element) -> tuple[int, int]:
    inside = {_tag(each) for each in element}
    if _tag(element) == "testcase":
        has_failed = "failure" in inside or "error" in inside
        return has_failed or "skipped" not in inside, has_failed
    # Producers disagree on the totals in attributes, so those serve only in a suite that lists nothing.
    if _tag(element) in _SUITE_TAGS and inside.isdisjoint((*_SUITE_TAGS, "testcase")):
        tests, skipped, failures, errors = (_total(element, key) for key in ("tests", "skipped", "failures", "errors"))
        return max(tests - skipped, failures + errors), failures + errors
    return 0, 0


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _total(suite: ElementTree.Element, key: str) -> int:
    text = suite.get(key, "").strip() or "0"
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise ValueError(f"{key}={text[:40]!r} is not a count")
    return int(text)
