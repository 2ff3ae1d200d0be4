"""The ways in which versions of each agent write one thing twice, or write what only looks like a prompt."""

import json
from itertools import count, pairwise

import msgspec
import pytest

from otel_loopguard._sources.transcripts.codex import without_noise
from otel_loopguard._sources.transcripts.entries import Reply
from otel_loopguard._sources.transcripts.lines import Position, read_on
from tests.replay.recordings import command, json_of
from tests.scan.test_scan import RUNS, home  # noqa: F401 - the fixture gives each test a home of its own

numbers = count()
TIME = {"timestamp": "2026-05-01T10:00:00.000Z"}


@pytest.fixture
def counts(tmp_path):
    """For each turn of some files: its steps, calls, input and output tokens, and action."""

    def replay(*files):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(files))]
        for path, lines in zip(paths, files, strict=True):
            path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
        keys = "steps", "tool_calls", "input_tokens", "output_tokens", "action"
        return [tuple(trace[key] for key in keys) for trace in json_of(command("replay", "--json", *paths))]

    return replay


def user(content, **more):
    return {"parentUuid": None, "type": "user", "uuid": f"u{next(numbers)}", "message": {"content": content}, **more}


def assistant(reply, *blocks, output=5, model="claude-sonnet-4-5", **more):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 9}
    message = {"id": reply, "model": model, "content": blocks, "usage": {**usage, "output_tokens": output}}
    return {"type": "assistant", "uuid": f"u{next(numbers)}", "requestId": reply, "message": message, **TIME, **more}


def use(call):
    return {"type": "tool_use", "id": call, "name": "Bash", "input": {"command": "make"}}


def result(call, content="Done", **more):
    return user([{"type": "tool_result", "tool_use_id": call, "content": content, **more}])


def repeats(times):
    calls = [f"c{next(numbers)}" for _ in range(times)]
    return [line for call in calls for line in (assistant(call, use(call)), result(call))]


def test_a_reply_of_claude_over_several_lines_is_one_step(counts):
    first = assistant("a", {"type": "thinking", "thinking": "Hm."}, output=1)
    two_objects = json.dumps(assistant("a", use("x"), output=1)) + json.dumps(result("x"))
    rest = assistant("a", use("unanswered"), output=70), result("unasked"), assistant("b", model="<synthetic>")
    assert counts([user("Go."), first, two_objects, *rest]) == [(1, 2, 100, 70, "continue")]


def queued(mode):
    return {"type": "attachment", "attachment": {"type": "queued_command", "commandMode": mode, "prompt": "Also this."}}


@pytest.mark.parametrize(
    ("line", "is_prompt"),
    [
        (user("A caveat.", isMeta=True), False),
        (user("A summary.", isCompactSummary=True), False),
        (user("<task-notification>done</task-notification>"), False),
        (user([{"type": "text", "text": "[Request interrupted by user]"}]), False),
        (user("<local-command-stdout>ok</local-command-stdout>"), False),
        (user("<command-name>/model</command-name>"), False),
        (queued("task-notification"), False),
        (queued("prompt"), True),
        (user("<command-message>review</command-message><command-name>/review</command-name>"), True),
        (user("Implement the following plan: ..."), True),
        (user([{"type": "text", "text": "<system-reminder>x</system-reminder>"}, {"type": "image"}]), True),
    ],
)
def test_only_a_prompt_begins_a_turn_of_claude(counts, line, is_prompt):
    turns = counts([user("Go."), *repeats(4), line, *repeats(4)])
    assert [(turn[0], turn[-1]) for turn in turns] == ([(4, "warn")] * 2 if is_prompt else [(8, "stop")])


def test_a_resumed_file_adds_only_what_is_new(counts):
    history = [user("Go."), *repeats(2)]
    resumed = [*({**line, "sessionId": "new"} for line in history), user("More."), *repeats(1)]
    assert [turn[0] for turn in counts(history, resumed)] == [2, 1]


def test_a_sub_agent_counts_once_wherever_it_is_written(counts):
    lines = [user("Look."), *repeats(2)]
    own = [{**line, "isSidechain": True, "agentId": "a1"} for line in lines]
    embedded = [{"type": "progress", "data": {"type": "agent_progress", "agentId": "a1", "message": m}} for m in lines]
    parent = [user("Go."), assistant("task", use("task")), *embedded, result("task")]
    assert sorted(turn[0] for turn in counts(parent)) == sorted(turn[0] for turn in counts(own, parent)) == [1, 2]


def test_sub_agents_without_ids_are_told_apart_by_their_parents(counts):
    chains = [[user("Look.", isSidechain=True), *repeats(1)] for _ in range(6)]
    for chain in chains:
        for before, line in pairwise(chain):
            line.update(isSidechain=True, parentUuid=before["uuid"])
    assert counts([line for lines in zip(*chains, strict=True) for line in lines]) == [(1, 1, 100, 5, "continue")] * 6


def test_different_pictures_are_different_results(counts):
    steps = [(assistant(name, use(name)), result(name, [{"type": "image", "data": name}])) for name in "abcdefgh"]
    assert counts([user("Go."), *(line for step in steps for line in step)])[0][-1] == "continue"


def codex(kind, wrapper="response_item", **payload):
    return {**TIME, "type": wrapper, "payload": {"type": kind, **payload}}


def session(name, **more):
    return {**TIME, "type": "session_meta", "payload": {"id": name, **more}}


def tokens(calls):
    total, last = ({"input_tokens": 100 * n, "cached_input_tokens": 50 * n, "output_tokens": 5 * n} for n in (calls, 1))
    return codex("token_count", "event_msg", info={"total_token_usage": total, "last_token_usage": last})


def call_and_output(number):
    output = (
        f"Chunk ID: {'abcdefgh'[number] * 6}\nWall time: 0.{number} seconds\nProcess exited with code 1\nOutput:\nno"
    )
    call = codex("function_call", call_id=number, name="exec_command", arguments='{"cmd": "make"}')
    return call, codex("function_call_output", call_id=number, output=output)


PROMPT = codex("user_message", "event_msg", message="Go.")


@pytest.mark.parametrize("place", [0, 1, 2])
def test_codex_counts_usage_once_wherever_it_comes(counts, place):
    lines = [session("s"), PROMPT, codex("token_count", "event_msg", info=None)]
    for number in range(1, 7):
        step = list(call_and_output(number))
        step.insert(place, tokens(number))
        lines += [*step, tokens(number), codex("message", role="user", content=[{"text": "<turn_aborted>"}])]
    lines.append({"type": "compacted", "payload": {"replacement_history": [PROMPT]}})
    assert counts(lines) == [(6, 6, 600, 30, "stop")]


def test_a_fork_of_codex_adds_only_what_is_new(counts):
    parent_id, first_turn, fork_id, second_turn = (f"019e7584-000{n}-7000-8000-000000000000" for n in range(4))
    history = [codex("task_started", "event_msg", turn_id=first_turn), PROMPT, *call_and_output(1), tokens(1)]
    new = [codex("task_started", "event_msg", turn_id=second_turn), PROMPT, tokens(1), *call_and_output(2), tokens(2)]
    start, one_step = [session(fork_id, forked_from_id=parent_id), session(parent_id)], (1, 1, 100, 5, "continue")
    assert counts([*start, *history, *new]) == [one_step]
    assert counts([session(parent_id), *history[1:]], [*start, *history[1:], *new[1:]]) == [one_step] * 2


def test_the_bare_items_of_early_codex(counts):
    prompt = {"type": "message", "role": "user", "content": [{"text": "Go."}]}
    items = [line["payload"] for number in range(5) for line in call_and_output(number)]
    assert counts([{"id": "s", "instructions": "", **TIME}, {"record_type": "state"}, prompt, *items]) == [
        (5, 5, 0, 0, "stop")
    ]


@pytest.mark.parametrize(
    "output",
    [
        '{"output":"no","metadata":{"exit_code":1,"duration_seconds":N}}',
        "Exit code: 1\nWall time: N seconds\nOutput:\nno",
        'Script completed\nWall time N seconds\nOutput:\n{"chunk_id":"aNb","wall_time_seconds":N,"output":"no"}',
    ],
)
def test_the_noise_of_codex_is_taken_out(output):
    first, second = (without_noise(output.replace("N", number)) for number in "12")
    assert (first == second, "no" in first) == (True, True)


def gemini(name, kind="gemini", **more):
    used = {"tokens": {"input": 100, "cached": 50, "output": 5, "thoughts": 20}, "model": "gemini-2.5-pro"}
    return {"id": name, **TIME, "type": kind, **(used if kind == "gemini" else {}), **more}


def test_gemini_counts_each_reply_once_in_either_format(counts):
    header, call = {"sessionId": "s", "projectHash": "p"}, {"id": "c", "name": "glob", "args": {}}
    messages = [
        gemini("p", "user", content="Go."),
        gemini("a", toolCalls=[call]),
        gemini("r", "user", content=[{"functionResponse": {}}]),
        gemini("n", "user", content=[{"text": "System: Please continue."}]),
        gemini("summary", "user", content=[{"text": "<state_snapshot></state_snapshot>"}]),
        gemini("kept", "user", content=[{"text": "Go."}]),
        gemini("made up", content=[{"text": "Got it."}], tokens=None, model=None),
        gemini("b", content="Done."),
    ]
    lines = [header, messages[0], gemini("a"), *messages[1:], {"$set": {"messages": messages}}, {"$rewindTo": "a"}]
    document = json.dumps({**header, "messages": messages}, indent=2)
    assert counts(lines) == counts([document]) == [(2, 1, 200, 50, "continue")]


@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini"])
def test_reading_on_from_a_saved_position_gives_all_usage_once(tmp_path, agent):
    whole, path = (RUNS / f"{agent}-stuck.jsonl").read_bytes(), tmp_path / "growing.jsonl"
    saved, used = msgspec.json.encode(Position.start(agent)), 0
    for end in range(0, len(whole) + 700, 700):
        path.write_bytes(whole[:end])
        position = msgspec.json.decode(saved, type=Position)
        used += sum(each.usage.tokens for each in read_on(path, position) if isinstance(each, Reply) and each.usage)
        saved = msgspec.json.encode(position)
    assert (used, b"invoice" in saved) == (9 * 940, False)


@pytest.mark.parametrize("name", ["aside_question-c5e5", "acompact-767e"])
def test_a_side_file_of_claude_adds_only_its_own_reply(tmp_path, name):
    calls = [f"msg_{number:024}" for number in range(6)]
    history = [user("Go."), *(line for call in calls for line in (assistant(call, use(call)), result(call)))]
    side = [*history, user("By the way?"), assistant("answer")]
    files = {
        "session": history,
        f"agent-{name}": [{**line, "isSidechain": True, "agentId": name, "requestId": "other"} for line in side],
    }
    for stem, lines in files.items():
        (tmp_path / f"{stem}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (found,) = json_of(command("scan", "--json", tmp_path))
    assert (found["steps"], [loop["is_sub_agent"] for loop in found["loops"]]) == (7, [False])


@pytest.mark.parametrize("old_turn", ["019e7584-0001-7000-8000-000000000000", "external-import-turn-1"])
def test_a_sub_agent_of_codex_does_not_count_the_turns_that_it_was_given(counts, old_turn):
    own_id, own_turn = (f"019e7584-000{n}-7000-8000-000000000000" for n in (2, 3))
    lines = [session(own_id, source={"subagent": {"thread_spawn": {"parent_thread_id": "p"}}})]
    for number, turn in enumerate((old_turn, own_turn), 1):
        lines += [codex("task_started", "event_msg", turn_id=turn), PROMPT, *call_and_output(number), tokens(number)]
    assert counts(lines) == [(1, 1, 100, 5, "continue")]
