"""Where coding agents keep their transcripts, and how to tell whose a file is."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from .lines import parse

_LINES_EXAMINED = 20
_GEMINI_START = re.compile(rb'\W*sessionId"\s*:\s*"[^"]*",\s*"projectHash"')
_CLAUDE_START = re.compile(rb'\W*parentUuid"')
_CLAUDE_KEYS = frozenset({"parentUuid", "leafUuid", "isSidechain", "isSnapshotUpdate"})
_CODEX_KINDS = ("session_meta", "response_item", "event_msg", "turn_context")


def usual_folders() -> list[Path]:
    home, variables = Path.home(), os.environ
    claude = Path(variables.get("CLAUDE_CONFIG_DIR") or home / ".claude")
    codex = Path(variables.get("CODEX_HOME") or home / ".codex")
    gemini = Path(variables.get("GEMINI_CLI_HOME") or home) / ".gemini"
    return [claude / "projects", codex / "sessions", codex / "archived_sessions", gemini / "tmp"]


def files_in(folder: Path, warn: Callable[[str], None]) -> Iterator[str]:
    """Those that are named as transcripts are."""
    for parent, _, names in os.walk(
        folder, onerror=lambda error: warn(f"{error.filename}: {error.strerror}. It was skipped")
    ):
        for name in names:
            if name.endswith((".jsonl", ".jsonl.gz")) or (name.startswith("session-") and name.endswith(".json")):
                path = os.path.join(parent, name)  # noqa: PTH118 - a Path interns its parts, and so keeps them
                if os.path.isfile(path):  # noqa: PTH113 - opening a named pipe would wait for ever
                    yield path


def agent_of(head: bytes) -> str | None:
    """Whose transcript begins so, if anyone's."""
    if _GEMINI_START.match(head):
        return "gemini"
    if _CLAUDE_START.match(head):
        return "claude-code"
    for text in islice(io.BytesIO(head), _LINES_EXAMINED):
        with suppress(ValueError, RecursionError, AttributeError, IndexError):
            line = parse(text)[0]
            if (line.get("type") in _CODEX_KINDS and "payload" in line) or line.get("record_type") == "state":
                return "codex"
            if "projectHash" in line or line.get("type") == "gemini":
                return "gemini"
            if _CLAUDE_KEYS & line.keys() or ("sessionId" in line and str(line.get("type")).islower()):
                return "claude-code"
            if line.get("type") in ("user", "assistant") and "message" in line:
                return "claude-code"
    return None


def project_beside(path: str) -> str:
    """Gemini CLI does not name the project in a transcript, but in the folder that has its `chats`."""
    folder = next((each.parent for each in Path(path).parents if each.name == "chats"), Path(path).parent)
    with suppress(OSError, ValueError):
        return (folder / ".project_root").read_text(encoding="utf-8").strip()
    return folder.name
