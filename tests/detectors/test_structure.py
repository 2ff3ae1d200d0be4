"""Loops and healthy runs that only their structure tells apart. Few are in English, so no word gives them away."""

import itertools
import json
import random

import pytest

from tests.detectors.runs import MORE_NAMES, NAMES, each_time, prose, repeated, run, step, token

HITS = [f"{name.title()} wächst am Hang - https://{name}.example/seite" for name in NAMES[:6]]
FILE = [f"{number} {prose(random.Random(number), 5)}" for number in range(200)]
BLOCKED = "Доступ ограничен. Подтвердите, что вы не робот, и повторите попытку позже. Запрос {}, адрес {}"
PAGE = "Seite Warenkorb\nÜberschrift Ihre Bestellung\nKnopf Weiter [ref=e{}]\nKnopf Zurück [ref=e{}]\n"
PAGE += "Hinweis Bitte Bedingungen lesen und bestätigen"
NOTES = [
    "Den Index nochmals prüfen",
    "Nochmals den Index ansehen",
    "Index sicherheitshalber prüfen",
    "Zur Sicherheit suchen",
]


def board(ticked, box=("[ ]", "[x]")):
    return "\n".join(f"{box[index < ticked]} Aufgabe {name} erledigen" for index, name in enumerate(MORE_NAMES))


def tasks(ticked):
    return json.dumps(
        [{"titel": name, "stand": "fertig" if i < ticked else "offen"} for i, name in enumerate(MORE_NAMES)]
    )


def same_call(result, **options):
    return each_time(lambda i, rng: step("werkzeug", {"ziel": "bericht"}, result(i, rng), **options))


def in_other_words(rng):
    openings = ["The user wants to know", "The user has asked", "They would like to learn", "We were asked"]
    topics = ["how to store the battery", "how the battery is best kept", "where the battery should stay"]
    return f"{rng.choice(openings)} {rng.choice(topics)} {rng.choice(['over winter', 'in the cold months'])}."


def long_run(make):
    return each_time(make, 70)


SURE = {
    "a receipt": same_call(lambda i, rng: f"Gesendet, Beleg {token(rng, 20)}"),
    "a long page with a new id at its end": same_call(
        lambda i, rng: "\n".join(FILE) + f"\nAnfrage {token(rng, 20)} {i**3}ms"
    ),
    "a long page with a time in its middle": same_call(
        lambda i, rng: "\n".join([*FILE[:100], f"Stand 10:{i + 10}:07", *FILE[100:]])
    ),
    "slow work": each_time(
        lambda i, rng: step("bash", "pytest", f"359 grün in {30 + i % 4}.5s", seconds=30 + i % 4 * 3)
    ),
    "a time-out": repeated(
        step("sql", "select 1", "Die Abfrage wurde nach 90 s abgebrochen, ohne Ergebnis", seconds=90)
    ),
    "a remark that changes": each_time(
        lambda i, rng: step("bash", {"command": "git status", "description": prose(rng, 4)}, "nichts zu tun")
    ),
    "long replies in a circle": each_time(lambda i, rng: step(thought=prose(random.Random(i % 4), 400))),
    "empty replies": repeated(step(thought="")),
    "replies that run away": each_time(lambda i, rng: step(thought=prose(rng) + f" {NAMES[i % 12]}," * 900)),
}

LOOPS = {
    "a counter": long_run(lambda i, rng: step("werkzeug", "{}", f"Keine Änderung (Abfrage {i + 1})")),
    "a refusal of every tool": long_run(
        lambda i, rng: step(name := prose(rng, 1), {"id": 7}, f"权限不足，当前角色不能调用 {name}", is_error=True)
    ),
    "guesses": long_run(lambda i, rng: step("read", prose(rng, 1), "404", is_error=True)),
    "thoughts between the repeats": long_run(
        lambda i, rng: [step("suche", "index", HITS[0]), step("think", {"thought": prose(rng, 12)}, "notiert")]
    ),
    "notes to a tool of any name": long_run(
        lambda i, rng: [
            step("suche", "index", "\n".join(HITS)),
            step("denke", {"text": NOTES[i % 4]}, f"Gedanke {i + 1}"),
        ]
    ),
    "a note saved again in other words": long_run(lambda i, rng: step("merke", in_other_words(rng), "ok")),
    "a file overwritten": long_run(
        lambda i, rng: step("write_file", {"path": "a.md", "text": f"{in_other_words(rng)} {prose(rng, 1)}"}, "ok")
    ),
    "a query rewritten that brings the same passages": long_run(
        lambda i, rng: [
            step("rewrite", {"n": i}, query := prose(rng, 5)),
            step("search", query, "\n".join(f"{hit} 0.{rng.randrange(999)}" for hit in rng.sample(HITS, 6))),
        ]
    ),
    "taps between two known screens": long_run(
        lambda i, rng: step("tap", {"x": rng.randrange(9999), "y": 900}, f"{NAMES[i % 2]} {PAGE.format(i, i + 1)}")
    ),
    "taps about on one screen": long_run(
        lambda i, rng: step("computer", {"action": "left_click", "at": [rng.randrange(300, 320), 90]}, PAGE)
    ),
    "a file read again, with a tally": long_run(
        lambda i, rng: step("lies", "a.rs", f"{FILE[0]}\n12/12 Zeilen, zum {i + 1}. Mal gelesen")
    ),
    "windows on a file, in JSON": long_run(
        lambda i, rng: step(
            "lies", {"ab": (n := i % 5), "nr": i}, json.dumps({"text": "\n".join(FILE[n : 20 + i % 7])})
        )
    ),
    "a list saved again in other combinations": long_run(
        lambda i, rng: step("aufgaben", {name: rng.choice(NAMES[:3]) for name in "abc"}, "gespeichert")
    ),
    "a failure whose numbers drift": long_run(
        lambda i, rng: step("start", "{}", f"Versuch {i}, Port {40_000 + i}: Passwort falsch", is_error=True)
    ),
    "one failure despite changes": long_run(
        lambda i, rng: [step("edit", prose(rng), "ok"), step("test", "{}", "rot", is_error=True)]
    ),
    "a command that grows": long_run(lambda i, rng: step("bash", "ls src; " * (i + 1), "a.py b.py\n" * (i + 1))),
    "overlapping windows on one file": long_run(
        lambda i, rng: step("lies", {"ab": (n := rng.randrange(15)), "nr": i}, "\n".join(FILE[n : 30 + i * 7 % 15]))
    ),
    "one edit in ever other spellings": long_run(
        lambda i, rng: step("edit", "=".join(rng.choices(NAMES[:4], k=5 + i % 3)), "1 ersetzt")
    ),
    "failures that differ a little": long_run(
        lambda i, rng: step(
            "lade", prose(rng, 1), f"Der Dienst hat die Anfrage ohne Grund abgelehnt: {prose(rng, 1)}", is_error=True
        )
    ),
    "replies in other words": long_run(lambda i, rng: step(thought=f"{in_other_words(rng)} {'!' * i}")),
}

# Work can look just the same, so these are warned of, and no more.
LOOK_ALIKE = {
    "a handle in words": same_call(
        lambda i, rng: (
            f"Im Hintergrund gestartet als {rng.choice(MORE_NAMES)}-{prose(rng, 1)}, bitte dort weiter verfolgen"
        )
    ),
    "shuffled names": same_call(lambda i, rng: " ".join(rng.sample(NAMES, 12))),
    "a block page for every address": long_run(
        lambda i, rng: step("laden", url := f"https://{prose(rng, 1)}.example", BLOCKED.format(token(rng), url))
    ),
    "pages past the end": long_run(lambda i, rng: step("list_rows", {"page": 40 + i}, "[]")),
}

HEALTHY = {
    "a percentage": same_call(lambda i, rng: f"Läuft: {i + 1} %"),
    "n of N": same_call(lambda i, rng: f"Schritt {i + 1} von 40"),
    "n of N in fields": same_call(lambda i, rng: json.dumps({"fertig": i, "gesamt": 40}, indent=1)),
    "n of N in Chinese": same_call(lambda i, rng: f"正在处理第{i + 1}个，共40个"),
    "a countdown": same_call(lambda i, rng: f"Noch {60 - i} vor Ihnen"),
    "a countdown beside noise": same_call(
        lambda i, rng: f"Rest {900 - 25 * i}, Last {rng.randrange(99)}, {token(rng)}"
    ),
    "an amount that grows": same_call(lambda i, rng: f"Geschrieben: {1500 * i + rng.randrange(900)}"),
    "a date that moves": same_call(lambda i, rng: f"Tag 2030-03-{30 - i:02}: keine Termine"),
    "a log that grows": same_call(lambda i, rng: "\n".join(f"Modul {name} gebaut" for name in MORE_NAMES[: i + 1]))[
        :22
    ],
    "a log of numbered lines": same_call(lambda i, rng: "\n".join(f"Stapel {n} geladen" for n in range(i + 1))),
    "boxes that are ticked": same_call(lambda i, rng: board(i))[:22],
    "records that are finished": same_call(lambda i, rng: tasks(i))[:22],
    "a stream of numbers": same_call(
        lambda i, rng: "\n".join(f"{rng.randrange(9999)},{rng.randrange(999)}" for _ in range(8))
    ),
    "a piece that moves on a board": same_call(
        lambda i, rng: "#" * 32 + f"\n#{'.' * i}@{'.' * (29 - i)}#\n" + "#" * 32
    ),
    "a list that is ticked off": each_time(lambda i, rng: step("aufgaben", tasks(i), "Liste aktualisiert"), 22),
    "e-mails from one template": [
        step(
            "post", {"an": f"{name}@example.org", "text": f"Hallo {name}, Ihre Lieferung kommt am Montag."}, "gesendet"
        )
        for name in MORE_NAMES
    ],
    "e-mails with a wordy receipt": each_time(
        lambda i, rng: step(
            "versenden",
            {"an": f"{MORE_NAMES[i]}@example.org", "text": "Bitte zahlen."},
            f"Die Nachricht wurde angenommen und wird in Kürze an den Empfänger zugestellt. Beleg {token(rng)}",
        ),
        10,
    ),
    "grep that finds none of a list": [step("bash", "cat alt.txt", "\n".join(MORE_NAMES))]
    + [step("bash", f"grep -r {name} src", "Code 1", is_error=True) for name in MORE_NAMES],
    "diff that exits 1": [
        step("bash", f"diff -q a/{name} b/{name}", f"Dateien a/{name} und b/{name} sind verschieden", is_error=True)
        for name in NAMES
    ],
    "a long list, all empty": [step("read", "liste", " ".join(f"firma{i}" for i in range(150)))]
    + [step("search", f"firma{i}", "[]") for i in range(150)],
    "rows inserted one by one": each_time(
        lambda i, rng: step("run_sql", f"INSERT INTO kunden VALUES ('{prose(rng, 1 + i % 3)}')", "INSERT 0 1"), 60
    ),
    "a list that only the prompt holds": each_time(lambda i, rng: step("search", prose(rng, 2), "[]"), 60),
    "a wait with an error flag": repeated(step("wait", {"job": 7}, "läuft noch", is_error=True, seconds=30)),
    "a sleep inside the command": repeated(
        step("bash", "sleep 60; job zeigen", "Auftrag 58 wird derzeit noch bearbeitet", seconds=60)
    ),
    "four children polled in turn": [
        step("kind", {"id": name}, f"{name}: beschäftigt") for _ in range(4) for name in NAMES[:4]
    ],
    "runs that are counted off": each_time(
        lambda i, rng: step("bash", "pytest", "grün", thought=f"Lauf {i + 1} von 12"), 12
    ),
    "runs that are counted down": each_time(
        lambda i, rng: step("sql", "loesche 500", "500 gelöscht", thought=f"Noch {7310 - 500 * i} übrig"), 14
    ),
    "a pause between words that move on": [step("pause", "{}", "ok", thought=name) for name in MORE_NAMES],
    "a pause between replies that move on": [
        each for name in MORE_NAMES for each in (step(thought=f"The next name is {name}."), step("pause", "{}", "ok"))
    ],
    "a board whose cards only move": each_time(
        lambda i, rng: step("board", "{}", "\n".join([*FILE[:i], "# Erledigt", *FILE[i:90]])), 90
    ),
    "a file that grows each time that it is written": each_time(
        lambda i, rng: step("write_file", {"path": "a.md", "text": "\n".join(FILE[: i + 1])}, "ok"), 60
    ),
    "thirty rereads after a compaction": [
        step("read", f"{n}", FILE[n], tokens=tokens) for tokens in (9000, 2000) for n in range(30)
    ],
    "a grid of values in one sentence": [
        step("mail", f"Please tell {who} that the {what} will arrive at {where} soon", "sent")
        for who, what, where in itertools.product(NAMES[:4], NAMES[4:8], MORE_NAMES[8:])
    ],
    "look-ups that all give one long text": each_time(lambda i, rng: step("find_licence", prose(rng, 1), PAGE), 60),
    "look-ups of ids in any order that all give one long text": each_time(
        lambda i, rng: step("pruefe", {"nr": 1000 + i * 67 % 151}, PAGE), 150
    ),
    "clicks down a list on a page that stays": each_time(lambda i, rng: step("click", {"row": i}, PAGE), 150),
    "a debugger that walks a loop": each_time(
        lambda i, rng: step("gdb", "next", f"{40 + i % 4} {FILE[i % 4]}\noff = {8 * (i // 4)}"), 150
    ),
    "data from commands that all exit with an error": each_time(
        lambda i, rng: step("bash", f"grep gap {prose(rng, 1)} | head", f"gap {rng.randrange(999)} eV", is_error=True)
    ),
    "different searches that get one stock answer": each_time(
        lambda i, rng: step("search", f"{prose(rng, 2)} Jahresbericht", PAGE), 100
    ),
    "a search that shows a changing board": each_time(lambda i, rng: step("search", "open tasks", tasks(i)), 23),
    "long records that differ only in their categories": each_time(
        lambda i, rng: step("kunde", f"{i}", json.dumps({name: rng.choice(HITS) for name in NAMES[:8]})), 100
    ),
    "a grid of paths of any length": [
        step("pruefe", f"{name}/{'/'.join(NAMES[: 1 + depth % 3])}/{NAMES[depth]}", "200")
        for name in MORE_NAMES[12:]
        for depth in range(12)
    ],
    "the same keys between items": each_time(
        lambda i, rng: [step("tippe", prose(rng, 1), "ok"), *(step("taste", key, "ok") for key in "abacad")]
    ),
    "a board that changes at every fourth look": each_time(lambda i, rng: step("board", "{}", board(i // 4)), 88),
    "a pause of any name": [step("tick", {"n": 2}, "ok", thought=name, seconds=2) for name in MORE_NAMES],
    "a focus that moves": same_call(
        lambda i, rng: f"Taste gedrückt, Seite unverändert, keine Meldung. Fokus: {MORE_NAMES[i % 22]}"
    )[:22],
    "rereads after each compaction": each_time(
        lambda i, rng: [
            *(step("read", name, "\n".join(FILE[9 * n : 9 * n + 9]), tokens=5000 + n) for n, name in enumerate(NAMES)),
            step("write", {"text": prose(rng)}, "ok", tokens=9000),
        ],
        4,
    ),
    "checks that stay green after each change": each_time(
        lambda i, rng: [
            step("bash", f"echo {prose(rng)} > {prose(rng, 1)}.py", ""),
            step("bash", "pytest", "\n".join(FILE[:5]) + "\n0 failed"),
            step("bash", "lint", "\n".join(FILE[5:9])),
        ]
    ),
    "a queue that hands out ids": each_time(
        lambda i, rng: [
            step("naechster", "{}", json.dumps({"id": (job := token(rng))})),
            step("erledige", {"id": job}, "ok"),
        ]
    ),
    "a list page between items": each_time(
        lambda i, rng: [step("open", "liste", "\n".join(FILE[:9])), step("open", f"artikel {i}", prose(rng))]
    ),
    "prices on a grid": [
        step("preis", {"ort": place, "ware": good}, json.dumps({"preis": hash((len(place), len(good), n)) % 900}))
        for n, (place, good) in enumerate((place, good) for place in NAMES[:6] for good in NAMES[6:])
    ],
    "long replies in one frame": each_time(
        lambda i, rng: step(thought=" ".join([*FILE[:14], prose(rng, 60), *FILE[14:28]]))
    ),
    "long replies in Chinese": each_time(
        lambda i, rng: step(thought="".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(600))), 60
    ),
}


@pytest.mark.parametrize("case", SURE)
def test_sure_evidence_stops_early(rig, case):
    verdict, count = run(rig, SURE[case])
    assert (rig.decisions[0].action, verdict.action) == ("warn", "stop")
    assert count <= 12


@pytest.mark.parametrize("case", LOOPS)
def test_doubtful_evidence_warns_early_and_stops_late(rig, case):
    verdict, count = run(rig, LOOPS[case])
    assert (rig.decisions[0].action, verdict.action) == ("warn", "stop")
    assert rig.decisions[0].totals.steps <= 16
    assert 15 <= count <= 62


@pytest.mark.parametrize("case", LOOK_ALIKE)
def test_what_may_be_work_is_only_warned_of(rig, case):
    run(rig, LOOK_ALIKE[case])
    assert {each.action for each in rig.decisions} - {"continue"} == {"warn"}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_is_not_stopped(rig, case):
    assert run(rig, HEALTHY[case])[0].action != "stop"


@pytest.mark.parametrize("tool", ["create_room", "todoist_create_task", "set_customer_plan", "think", "search", "x"])
@pytest.mark.parametrize("echoes", [True, False])
@pytest.mark.parametrize("lengths", [[3], [2, 3, 4]])
def test_new_requests_that_succeed_are_work_whatever_the_tool_is_called(rig, tool, echoes, lengths):
    def create(index, rng):
        record = {"name": " ".join(rng.sample(MORE_NAMES if lengths[1:] else NAMES, rng.choice(lengths)))}
        return step(tool, record, json.dumps({"id": 5000 + index, **record}) if echoes else "ok")

    assert run(rig, each_time(create, 150))[1] == 150


def test_known_calls_in_any_order_are_stopped_at_a_futile_count_of_8(rig):
    verdict, count = run(rig, [step("read", name, name * 9) for name in "abcacbbacabcbcaacb"])
    assert (verdict.reason, count) == ("dead_end", 11)


@pytest.mark.parametrize(("calls_in_a_turn", "stops"), [(12, True), (2, False)])
def test_futile_steps_count_on_into_a_turn_that_nobody_is_seen_to_begin(rig, calls_in_a_turn, stops):
    with rig.agent():
        for turn in range(8):
            for index in range(calls_in_a_turn):
                rig.chat(**{"loopguard.turn": turn})
                rig.tool("fetch", f"flag {turn} {index}", "403: key revoked", is_error=True)
        assert any(each.action == "stop" for each in rig.decisions) == stops


def test_even_patient_polling_ends(rig):
    verdict, count = run(rig, repeated(step("status", "{}", "running", seconds=30), times=200))
    assert (verdict.reason, verdict.evidence["pattern"], count) == ("dead_end", "long_stall", 121)
