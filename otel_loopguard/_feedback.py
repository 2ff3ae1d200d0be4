"""Says how a run came out, or whether its stop was right."""

import os
import time

from ._core.checks import PolicyError
from ._journal.appending import append_lines
from ._journal.format import feedback_fields, to_line
from ._outputs.journal import newest_journal, writable_journal


def feedback(
    id: str | int,  # noqa: A002 - it is a trace's or a loop's
    *,
    success: bool | None = None,
    right: bool | None = None,
    journal: str | os.PathLike[str] | None = None,
) -> None:
    """Add to the journal how a run came out, for `loopguard report` and `loopguard tune`. The latest feedback wins.

    It appends one line before it returns. It does not read the journal, so it cannot tell that an id is unknown.

    Args:
        id: A loop's id, or a trace's, which stands for all the loops in that trace. An int is a trace id.
        success: Whether the work came out well.
        right: Whether the stop, made or only observed, was right.
        journal: Defaults to that of the newest processor that has one, then to `LOOPGUARD_JOURNAL`.

    Raises:
        PolicyError: An argument is wrong, or the journal cannot be written.
    """
    if type(id) is int and 0 < id < 1 << 128:
        about = f"{id:032x}"
    elif isinstance(id, str) and id.strip():
        about = id
    else:
        raise PolicyError(f"id must be a loop's id or a trace id, not {id!r}")
    for name, answer in (("success", success), ("right", right)):
        if answer not in (None, True, False):
            raise PolicyError(f"{name} must be True or False, not {answer!r}")
    if success is None and right is None:
        raise PolicyError("feedback needs success=True or False for a run, or right=True or False for a stop")
    path = journal or newest_journal() or os.environ.get("LOOPGUARD_JOURNAL")
    if not path:
        raise PolicyError("feedback goes to the journal, and there is none. Give journal=, or set LOOPGUARD_JOURNAL.")
    line = to_line(feedback_fields(about, time.time_ns(), success=success, right=right))
    if error := append_lines(writable_journal(path), [line])[1]:
        raise PolicyError(f"Cannot write the journal {path}: {error.strerror or error}.")
