"""Puts the prompt into a command, so that it stays text.

A prompt holds what an agent wrote. Any program may hand one of its arguments to a shell, so the prompt is only ever a
whole argument or an option's whole value. Anywhere else, {prompt} becomes a few plain words that say where it is.
"""

import itertools
import os
import re
from pathlib import Path

Command = tuple[str, ...]

_PLACEHOLDER = re.compile(r"\{prompt(?:_file)?\}")
_WHOLE_VALUE = re.compile(r"(?:--?\w[\w.-]*=|-[A-Za-z])?\{prompt\}")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)
# Programs take these for an option, a file to read or a command of their own.
_SPECIAL_STARTS = ("-", "+", "@", "/")
_INTERPRETER = re.compile(r"(?:a|ba|c|da|fi|k|tc|z)?sh|su|python[\d.]*|node|perl|ruby")
_SCRIPT_OPTION = re.compile(r"-[a-z]*c[a-z]*|-e|--eval")
_JOINED_SCRIPT = re.compile(r"(?:-[ce]|--eval=)\{prompt\}")


def fill_in(command: Command, prompt: str, prompt_file: Path, *, is_trusted: bool) -> list[str]:
    """`is_trusted` is for a prompt in which no agent had a part."""
    text = f" {prompt}" if prompt.startswith(_SPECIAL_STARTS) else prompt
    pointer = f"the text on standard input, which is also in the file {prompt_file}"

    def filled(index: int) -> str:
        value = text if is_trusted or _takes_text(command, index) else pointer
        return _PLACEHOLDER.sub(lambda found: value if found[0] == "{prompt}" else str(prompt_file), command[index])

    return [filled(index) for index in range(len(command))]


def embeds_prompt(command: Command) -> bool:
    """Whether {prompt} is inside a longer argument."""
    return any("{prompt}" in word and not _takes_text(command, index) for index, word in enumerate(command))


def reads_stdin(command: Command, *, is_trusted: bool) -> bool:
    return not any(map(_PLACEHOLDER.search, command)) or (embeds_prompt(command) and not is_trusted)


def runs_prompt_as_code(command: Command) -> bool:
    """Whether a well-known program would take {prompt} as its script, or as part of it."""
    is_remote = has_interpreter = has_script = False
    for previous, word in itertools.pairwise(command):
        is_remote |= Path(previous).name == "ssh"
        has_interpreter |= bool(_INTERPRETER.fullmatch(Path(previous).name))
        is_script = has_interpreter and bool(_SCRIPT_OPTION.fullmatch(previous) or _JOINED_SCRIPT.fullmatch(word))
        has_script |= is_script
        # Options may come between -c and its script.
        if "{prompt}" in word and (is_remote or is_script or (has_script and " " in word)):
            return True
    return False


def as_argument(text: str) -> bytes:
    """In the locale's encoding or, where that cannot hold the text, in UTF-8."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def _takes_text(command: Command, index: int) -> bool:
    if index == 0:
        return False
    if _WHOLE_VALUE.fullmatch(command[index]):
        return True
    # Only env is known to leave the value of NAME=VALUE alone: make, for one, expands it.
    sets_variable = Path(command[0]).name == "env" and all(map(_ASSIGNMENT.fullmatch, command[1 : index + 1]))
    return sets_variable and command[index].partition("=")[2] == "{prompt}"
