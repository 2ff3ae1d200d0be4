"""The pytest plugin. It is outside the package, so that a project that does not use it imports nothing of ours."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from otel_loopguard._testing import LoopRecorder


@pytest.fixture
def loopguard() -> Iterator[LoopRecorder]:
    """What the guard makes of this test's agents: `loopguard.decisions` and `loopguard.assert_no_loops()`."""
    from otel_loopguard._testing import recording

    with recording() as recorder:
        yield recorder
