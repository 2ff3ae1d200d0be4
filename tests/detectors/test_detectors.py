"""Each detector: the runs that it must stop, and the healthy ones that it must leave alone."""

import contextlib
import itertools
import json
import uuid

import pytest

from otel_loopguard import Policy, ToolPolicy, decision, should_stop
from otel_loopguard.detectors import DEFAULT_DETECTORS, DeadEnd, Finding, SemanticOscillation, ToolRepeat
from tests.detectors.runs import MORE_NAMES, NAMES, repeated, run, step


def replies(*texts, times=6):
    return [step(thought=text) for text in texts] * times


SEARCH = step("search", {"query": "refund"}, "Three pages about shipping, and none about this.")
QUERY = "cancel the annual plan early"
REWORDINGS = [" ".join(words[: 4 + i % 2]) for i, words in enumerate(itertools.permutations(QUERY.split()))][:60]
STUCK = {
    "one call": ("tool_repeat", repeated(SEARCH)),
    "arguments spelled differently": (
        "tool_repeat",
        repeated(*(step("get", text, "same") for text in ('{"a": 1, "b": 2}', '{"b":2.0,"a":1}', "{'a': 1, 'b': 2}"))),
    ),
    "volatile parts": (
        "tool_repeat",
        [
            step(
                "deploy", "{}", f"2030-01-02T10:{i:02}:07.1Z pid={900 + i} {uuid.UUID(int=7**40 * i)} refused in {i}.5s"
            )
            for i in range(1, 20)
        ],
    ),
    "volatile JSON": (
        "tool_repeat",
        [step("get", "{}", json.dumps({"state": "held", "request_id": f"r{i}", "took_ms": i})) for i in range(20)],
    ),
    **{
        f"cycle of {length}": ("tool_repeat", repeated(*(step("read", name, name * 9) for name in NAMES[:length])))
        for length in (2, 3, 4, 5)
    },
    "slow failure": ("tool_repeat", repeated(step("build", "{}", "no rule for target", is_error=True, seconds=90))),
    "endless rate limit": ("tool_repeat", repeated(step("get", "{}", "429 Too Many Requests", is_error=True))),
    "cycle of 7": ("dead_end", repeated(*(step("read", name, name * 9) for name in NAMES[:7]), times=4)),
    "one failure": ("dead_end", [step("fetch", {"retries": i}, "403: key revoked", is_error=True) for i in range(22)]),
    "one failure, unflagged": ("dead_end", [step("run", name, "Error: disk is read-only") for name in MORE_NAMES]),
    "one failure with a clock": (
        "dead_end",
        [
            step("run", name, f"10:00:{10 + i} cannot lock the table", is_error=True)
            for i, name in enumerate(MORE_NAMES)
        ],
    ),
    "one failure that quotes the arguments": (
        "dead_end",
        [
            step("click", {"element": name}, f"Error: {name} is covered by a dialog", is_error=True)
            for name in MORE_NAMES
        ],
    ),
    "a failure with a new port each time": (
        "dead_end",
        [step("serve", "{}", f"cannot bind 127.0.0.1:{40_000 + 7 * i}", is_error=True) for i in range(60)],
    ),
    "the same unfinished arguments": (
        "tool_repeat",
        repeated(
            step("write", '{"path": "notes.txt", "text": "a text that breaks o', "Error: bad JSON", is_error=True)
        ),
    ),
    "rewordings": ("dead_end", [step("search", {"q": query}, f"No results for {query}") for query in REWORDINGS]),
    "rewordings, empty list": ("dead_end", [step("search", {"q": query}, "[]") for query in REWORDINGS]),
    "circling in English": (
        "semantic_oscillation",
        replies(
            "Maybe I should migrate the database first, before I change the schema.",
            "Before changing the schema, migrating the database is probably safer.",
            "Or should the schema change come first, and the database migration after?",
            "I think the database migration should come before the schema changes.",
        ),
    ),
    "circling in Chinese": (
        "semantic_oscillation",
        replies(
            "也许应该先迁移数据库，再修改表结构。",
            "修改表结构之前，应该先迁移数据库。",
            "还是先修改表结构，再迁移数据库？",
        ),
    ),
    "circling in Russian": (
        "semantic_oscillation",
        replies(
            "Сначала нужно перенести базу данных.", "Базу данных нужно переносить сначала.", "Нужно ли перенести базу?"
        ),
    ),
    "circling in Hindi": ("semantic_oscillation", replies("पहले डेटाबेस बदलना चाहिए", "डेटाबेस पहले बदलना चाहिए क्या")),
    "exponential tokens": ("token_velocity", [step("read", f"{i}", f"p{i}", tokens=500 * 2**i) for i in range(12)]),
    "exponential tokens on a base": (
        "token_velocity",
        [step("read", f"{i}", f"p{i}", tokens=3000 + int(100 * 1.7**i)) for i in range(20)],
    ),
}


def edits_and_checks():
    for name in NAMES:
        yield step("edit", {"path": "app.py", "new": name}, "The file app.py has been edited successfully.")
        yield step("test", "{}", "FAILED test_total - AssertionError", is_error=True)


HEALTHY = {
    "polling that changes": [step("status", "{}", f"10:00:{10 + i} running, {i * 3}%") for i in range(30)],
    "polling a countdown": [step("status", "{}", f"running, ETA {90 - i}s") for i in range(30)],
    "a long poll": repeated(step("status", "{}", "running", seconds=30)),
    "sleeping between polls": repeated(step("sleep", "{}", "ok", seconds=30), step("status", "{}", "running")),
    "paging": [step("list", {"page": i}, f"rows {i * 10} to {i * 10 + 9}") for i in range(30)],
    "a cursor kept by the tool": [step("next", "{}", name) for name in NAMES],
    "batch work": [step("move", {"from": f"src/old/{name}.py", "to": f"src/new/{name}.py"}) for name in NAMES],
    "silent batch work": [step("shell", f"chmod 644 src/app/{name}.py", "") for name in NAMES],
    "batch look-ups with one answer": [
        step("licence", {"path": f"vendor/lib/{name}/COPYING"}, "Apache License, Version 2.0") for name in NAMES
    ],
    "edits acknowledged in any words": [
        step("edit", {"path": "app.py", "old": f"total = {a}", "new": f"total = {b}"}, "Die Datei wurde geändert.")
        for a, b in itertools.pairwise(NAMES)
    ],
    "a byte count that looks like a time": [step("status", "{}", f"at {1_600_000_000 + i} bytes") for i in range(20)],
    "a wait that shrinks": [step("status", "{}", f"Ready in {40 - i} minutes") for i in range(20)],
    "a client that backs off": [step("get", "{}", "429 Slow down", is_error=True, seconds=2**i) for i in range(12)],
    "a growing context": [step("read", f"{i}", f"p{i}", tokens=200 + 3000 * i) for i in range(30)],
    "replies that move on": [step(thought=f"Now the {name}: {name[::-1]} {name}wood.") for name in NAMES],
    "numbered replies": [step(thought=f"Translated paragraph {i}, and going on to the next.") for i in range(30)],
    "independent calls with like answers": [
        step(thought="The sentiment is positive.", tokens=100 + i * 37 % 50) for i in range(30)
    ],
    "missing results": repeated(step("search", "{}", None)),
    "redacted content": repeated(step("search", "__REDACTED__", "__REDACTED__")),
    "a change deep in a long result": [step("log", "{}", f"{'a' * 9000}{i}{'z' * 9000}") for i in range(12)],
}
MAY_BE_WARNED = {
    "a list of things that are not there": [step("get_user", name, "404 Not Found", is_error=True) for name in NAMES],
    "numbered things that are not there": [step("search", f"advisory CVE {i}", "No results") for i in range(20)],
    "a given list, all empty": [step("read", "list.txt", " ".join(NAMES))]
    + [step("search", f"recall notices for {name}", "No results") for name in NAMES],
    "look-ups that share an option": [step("advisories", {"package": name, "index": "pypi"}, "[]") for name in NAMES],
    "a check after each change": list(edits_and_checks()),
    "retries of a transient error": [
        each
        for name in NAMES[:4]
        for each in [step("get", name, "503 Service Unavailable", is_error=True)] * 5 + [step("get", name, name * 9)]
    ],
}


@pytest.mark.parametrize("case", STUCK)
def test_a_stuck_run_is_warned_and_then_stopped(rig, case):
    reason, steps = STUCK[case]
    verdict, _ = run(rig, steps)
    assert (verdict.action, verdict.reason) == ("stop", reason)
    warning = next(each for each in rig.decisions if each.action == "warn")
    assert warning.totals.steps < verdict.totals.steps
    assert warning.advice
    assert verdict.evidence


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_is_not_even_warned(rig, case):
    run(rig, HEALTHY[case])
    assert rig.decisions == []


@pytest.mark.parametrize("case", MAY_BE_WARNED)
def test_a_healthy_run_that_looks_stale_is_not_stopped(rig, case):
    assert run(rig, MAY_BE_WARNED[case])[0].action != "stop"


def test_recovery_clears_the_warning(rig):
    assert run(rig, [SEARCH] * 3)[0].action == "warn"
    assert run(rig, [SEARCH] * 4 + [step("ask", "{}", "The policy is 30 days.")])[0].action == "continue"


def test_one_big_read_only_warns(rig):
    verdict, _ = run(rig, [step("read", f"{i}", f"p{i}", tokens=2000 + 90_000 * (i > 5) + i) for i in range(20)])
    assert (verdict.action, [each.action for each in rig.decisions]) == ("continue", ["warn"])


def test_a_huge_result_that_repeats_is_seen(rig):
    assert run(rig, repeated(step("dump", "{}", "x" * 3_000_000), times=6))[0].reason == "tool_repeat"


def test_idle_time_between_repeats_is_patience_but_a_slow_model_is_not(rig):
    with rig.agent():
        for _ in range(9):
            rig.step("status")
            rig.clock += 60 * 10**9
        assert decision().action == "continue"
    with rig.agent():
        for _ in range(5):
            rig.chat(seconds=60)
            rig.tool("status", "{}", "running")
        assert should_stop()


def test_time_between_the_traces_of_a_loop_may_be_a_queue_and_is_no_patience(rig):
    for _ in range(5):
        with rig.span(attributes={"loopguard.id": "queued-job"}):
            rig.step("status")
        rig.clock += 60 * 10**9
    assert should_stop(loop_id="queued-job")


def said(text):
    return {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}])}


@pytest.mark.parametrize(("seconds", "stops"), [(0, True), (60, False)], ids=["a program", "a person"])
@pytest.mark.parametrize("turn", ["a label", "a trace"])
def test_a_turn_that_a_program_began_neither_wipes_the_history_nor_lifts_a_stop(rig, turn, seconds, stops):
    answers = []
    with contextlib.ExitStack() as whole_run:
        if turn == "a label":
            whole_run.enter_context(rig.agent())
        for number in range(20):
            rig.clock += seconds * 10**9
            conversation = {"gen_ai.conversation.id": f"goal-{seconds}"}
            with rig.span("turn", {"loopguard.turn": number} if turn == "a label" else conversation):
                rig.chat("I will look.", **said("Continue"))
                rig.tool("track", "{}", "at the depot")
                rig.chat("It is at the depot.")
                answers.append(should_stop())
    assert answers[-3:] == [stops] * 3


@pytest.mark.parametrize(
    ("seconds", "status", "stopped_in"),
    [(0, "at the depot", 22), (60, "at the depot", None), (0, "parcel {} is at the depot", None)],
    ids=["a program", "a schedule", "other results"],
)
@pytest.mark.parametrize("turn", ["a label", "a trace"])
def test_turns_that_only_repeat_calls_are_stopped_late_though_their_author_is_not_shown(
    rig, turn, seconds, status, stopped_in
):
    stops, loop_id = [], f"{turn} {seconds} {status}"
    with contextlib.ExitStack() as whole_run:
        if turn == "a label":
            whole_run.enter_context(rig.agent())
        for number in range(1, 41):
            rig.clock += seconds * 10**9
            with rig.span("turn", {"loopguard.id": loop_id}):
                rig.chat("I will look.", **{"loopguard.turn": number})
                rig.tool("track", "{}", status.format(number))
                rig.chat("It is at the depot.", **{"loopguard.turn": number})
            stops += [number] if should_stop(loop_id=loop_id) else []
    assert next(iter(stops), None) == stopped_in


def test_turns_of_the_same_talk_alone_are_stopped_late(rig):
    with rig.agent():
        for turn in range(1, 40):
            rig.chat("Do you own the house or rent it?", **{"loopguard.turn": turn})
            if should_stop():
                break
        assert (decision().reason, turn) == ("semantic_oscillation", 23)


@pytest.mark.parametrize("where", ["model span", "span around the turn", "marker span"])
def test_a_new_turn_starts_the_detectors_again_but_not_the_budget(rig, where):
    with rig.agent():
        for turn in range(9):
            mark = {"loopguard.turn": turn}
            if where == "marker span":
                rig.timed("user message", mark)
            with rig.span("turn", mark if where == "span around the turn" else None):
                rig.chat(**(mark if where == "model span" else {}))
                rig.tool("track", "{}", "at the depot")
        assert (rig.decisions, decision().totals.steps) == ([], 9)


@pytest.mark.parametrize(("is_echo", "stops"), [(False, False), (True, True)])
def test_a_users_new_message_is_a_new_turn_but_an_echo_is_not(rig, is_echo, stops):
    reply = "Thank you, it was a pleasure to work with you."
    with rig.agent():
        for name in NAMES:
            request = [{"role": "user", "parts": [{"type": "text", "content": reply if is_echo else name}]}]
            rig.chat(reply, **{"gen_ai.input.messages": json.dumps(request)})
        assert should_stop() == stops


def test_a_tool_can_be_exempt_or_have_its_own_thresholds(make_rig):
    def steps_run(**settings):
        return run(make_rig(Policy(tools={"search": ToolPolicy(**settings)})), repeated(SEARCH, times=30))[1]

    assert [steps_run(exempt=True), steps_run(stop_after=12), steps_run(stop_after=3)] == [30, 12, 3]


@pytest.mark.parametrize("settings", [{"ignore": [r"ticket \d+"]}, {"normalize": lambda text: text[:6]}])
def test_a_tool_can_have_its_own_normaliser(make_rig, settings):
    steps = [step("call", "{}", f"denied, ticket {i}") for i in range(20)]
    assert run(make_rig(), steps)[1] > 5
    assert run(make_rig(Policy(tools={"call": ToolPolicy(**settings)})), steps)[1] == 5


def test_a_more_patient_tool_repeat_is_not_undercut_by_the_others(make_rig):
    detectors = [ToolRepeat(warn_after=15, stop_after=18), *DEFAULT_DETECTORS[1:]]
    assert run(make_rig(Policy(detectors=detectors)), repeated(SEARCH))[1] == 18


def test_dead_end_alone_sees_plain_repeats(make_rig):
    assert run(make_rig(Policy(detectors=[DeadEnd()])), repeated(SEARCH, times=21))[0].reason == "dead_end"


def test_an_embedder_of_your_own(make_rig):
    def one_topic(text):
        return [1.0, len(text) / 100]

    steps = [step(thought=name) for name in MORE_NAMES]
    assert run(make_rig(), steps)[0].action == "continue"
    assert run(make_rig(Policy(detectors=[SemanticOscillation(embedder=one_topic)])), steps)[0].action == "stop"


def test_a_detector_of_your_own_reads_the_text_and_warns_first(make_rig):
    def apologies(history):
        if sum("sorry" in (each.thought or "") for each in history.steps) >= 2:
            return Finding(reason="apologies", message="It keeps apologising.", advice="Get on with it.")
        return None

    rig = make_rig(Policy(detectors=[apologies]))
    verdict, count = run(rig, [step("read", name, name, thought="sorry") for name in NAMES])
    assert (verdict.reason, count, [each.action for each in rig.decisions]) == ("apologies", 3, ["warn", "stop"])


FINDING = "The outage began when the certificate of the payment gateway expired"
ROUNDS = {
    "overlapping findings": ("stop", [{"finding": f"{FINDING} {word}"} for word in NAMES]),
    "level confidence": ("stop", [{"confidence": 0.6 + i / 1000} for i in range(12)]),
    "no progress": ("stop", [{"progress": False}] * 12),
    "new findings, level confidence": ("warn", [{"finding": name, "confidence": 0.6} for name in NAMES]),
    "new findings": ("continue", [{"finding": f"About {name} and {name[::-1]}"} for name in NAMES]),
    "rising confidence": ("continue", [{"confidence": i / 12} for i in range(12)]),
    "progress now and then": ("continue", [{"progress": i % 3 == 2} for i in range(12)]),
    "progress outranks the rest": ("continue", [{"finding": FINDING, "confidence": 0.5, "progress": True}] * 12),
}


@pytest.mark.parametrize("case", ROUNDS)
def test_stagnation(rig, case):
    action, rounds = ROUNDS[case]
    with rig.named("research"):
        for attributes in itertools.takewhile(lambda _: not should_stop(), rounds):
            rig.iteration(**attributes)
        assert (decision().action, decision().reason) == (action, None if action == "continue" else "stagnation")
