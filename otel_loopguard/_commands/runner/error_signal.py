"""How wrong the work is: a number from verify's output or from its JUnit reports."""

import contextlib
import glob
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from .processes import Finished
from .stamps import Stamps, stamps_of, unchanged, written_since

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
_LONGEST_MATCH = 64 << 10
_SUITE_TAGS = ("testsuites", "testsuite")


class NoSignal(Exception):  # noqa: N818 - the loop goes on
    """The message says why the errors could not be counted."""


class NotJUnitError(NoSignal):
    """A file is of some other kind, as opposed to a report that is broken."""


class PatternCount:
    """The sum of the numbers captured on the last matching line or, with no group, the number of matches."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self._stdout, self._stderr = _Matches(pattern), _Matches(pattern)
        self.readers = self._stdout.read, self._stderr.read

    def count(self, verify: Finished) -> float:
        matches = self._stdout.count + self._stderr.count
        if not matches and not verify.succeeded:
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


class TestCounts(NamedTuple):
    ran: int
    failed: int


class JUnitReports:
    """The files that `verify.junit_file` names, over the iterations of one run."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._most_tests = 0
        self._written: Stamps = {}
        self._latest: list[TestCounts] = []
        self._problem: NoSignal | None = None

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Put this around verify: a report that it does not write is about other code."""
        before = stamps_of(self._matching())
        try:
            yield
        finally:
            self._read(written_since(before, self._matching()))

    def written(self) -> set[Path]:
        """The reports that are as verify left them. Other files may match the name too, such as a pom.xml."""
        return unchanged(self._written)

    def count(self, verify: Finished) -> int:
        if self._problem:
            raise self._problem
        reports = self._latest
        ran, failed = sum(each.ran for each in reports), sum(each.failed for each in reports)
        self._most_tests = max(self._most_tests, ran)
        if verify.succeeded and not failed:
            return 0
        # A broken import turns a hundred failures into one error, which is no improvement.
        return failed + self._most_tests - ran

    def _matching(self) -> list[Path]:
        names = {self._name, *glob.glob(self._name, root_dir=self._folder, recursive=True)}  # noqa: PTH207 - may be absolute
        return [self._folder / name for name in names]

    def _read(self, written: Stamps) -> None:
        self._latest, self._problem = [], None
        nothing = NoSignal(f"verify wrote no {self._name} in {self._folder}")
        for path, stamp in written.items():
            try:
                self._latest += read_junit(path)
                self._written[path] = stamp
            except NotJUnitError as problem:
                nothing = problem
            except NoSignal as problem:
                self._problem = problem
        if not self._latest:
            self._problem = self._problem or nothing


def read_junit(path: Path) -> list[TestCounts]:
    try:
        with path.open("rb") as file:
            elements = (element for _, element in ElementTree.iterparse(file, ["start"]))
            if (tag := _tag(root := next(elements))) not in _SUITE_TAGS:
                raise NotJUnitError(f"{path} is not a JUnit report: it starts with <{tag[:40]}>, not <testsuite>")
            list(elements)  # parses the rest
        return list(_counts_in(root))
    except OSError as error:
        raise NoSignal(f"cannot read {path} ({error.strerror})") from None
    except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
        raise NoSignal(f"{path} is not a JUnit report: {error}") from None


def _counts_in(suite: ElementTree.Element) -> Iterator[TestCounts]:
    """Producers disagree on the totals in attributes, so those serve only in a suite that lists nothing."""
    parts = [each for each in suite if _tag(each) in (*_SUITE_TAGS, "testcase")]
    if not parts:
        tests, skipped, failures, errors = (_total(suite, key) for key in ("tests", "skipped", "failures", "errors"))
        yield TestCounts(ran=max(tests - skipped, failures + errors), failed=failures + errors)
    for part in parts:
        if _tag(part) == "testcase":
            marks = {_tag(each) for each in part}
            has_failed = "failure" in marks or "error" in marks
            yield TestCounts(ran=has_failed or "skipped" not in marks, failed=has_failed)
        else:
            yield from _counts_in(part)


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _total(suite: ElementTree.Element, key: str) -> int:
    text = suite.get(key, "").strip() or "0"
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise ValueError(f"{key}={text[:40]!r} is not a count")
    return int(text)
