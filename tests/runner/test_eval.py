import json
import sys

import pytest

SAMPLE = """\
id,predicted,actual,prob,stake,odds,result
a,Zürich,ZÜRICH,0.7,1200.50,2.5,win
b,draw,away,0.4,4,3,loss
c,home,home,0.9,5,1.5,push
d,away,,0.6,9,2,
e,home,home,,2,1.25,
"""
SCORES = {
    "predictions": 5,
    "resolved": 4,
    "pending": 1,
    "scored": 4,
    "correct": 3,
    "accuracy": 0.75,
    "brier": 0.087,  # (0.09 + 0.16 + 0.01) / 3
    "staked": 1211.5,
    "profit": 1797.25,  # 1800.75 - 4 + 0 + 0.5
    "roi": pytest.approx(1797.25 / 1211.5),
    "min_accuracy": None,
    "passed": True,
}
GERMAN = SAMPLE.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "plain": SAMPLE.encode(),
    "Excel's UTF-8": SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": SAMPLE.replace(",", "\t").encode("utf-16"),
    "an old Mac": SAMPLE.replace("\n", "\r").encode(),
    "German": GERMAN.replace("1200,50", "1.200,50 €").encode("utf-8-sig"),
    "Excel's plain CSV": f"Wetten für März\n{GERMAN}".replace("ZÜRICH", "zürich").encode("cp1252"),
    "French": f"sep=;\n{GERMAN}".replace("1200,50", "1\u202f200,50").encode(),
    "formatted": SAMPLE.replace("0.7", "70%").replace("1200.50", '"$1,200.50"').encode(),
    "titled": f"My bets,,\n\n{SAMPLE.replace('predicted', ' Predicted ')},,,\n\n".encode(),
    "typed": SAMPLE.replace(",", ", ").replace("away, , ", "away, N/A, ").replace("win", "W").encode(),
    "decomposed": SAMPLE.replace("ü", "u\u0308").encode(),
    "with totals": f"{SAMPLE}Total,,,2.6,1220.5,,\n".encode(),
    "full width": SAMPLE.replace("0.7", "\uff10.\uff17").replace("home,0.9", "\uff48ome,0.9").encode(),
}


def evaluate(project, text, *options):
    (project.folder / "p.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return project.cli("eval", "p.csv", *options)


@pytest.mark.parametrize("data", SAVED_AS.values(), ids=SAVED_AS)
def test_the_scores_however_the_file_was_saved(project, data):
    assert json.loads(evaluate(project, data, "--json").stdout) == SCORES


def test_the_scores_for_people(project):
    assert evaluate(project, SAMPLE, "--min-accuracy", 0.8).stdout.splitlines() == [
        "Predictions: 5 (4 resolved, 1 pending)",
        "Accuracy: 75.0% (3 of 4)",
        "Brier score: 0.087 (lower is better)",
        "Profit: +1,797.25 on 1,211.50 staked, a return of +148.3%",
        "The accuracy, 0.75, is under the bar of 0.8.",
    ]


@pytest.mark.parametrize(
    ("text", "bar", "status"),
    [
        (SAMPLE, 0.75, 0),
        (SAMPLE, 0.751, 1),
        (SAMPLE, 75, 2),
        (SAMPLE, "nan", 2),
        ("id,predicted\n", 1, 0),
        ("id,predicted,actual\n1,a,\n", 1, 0),
        ("id,predicted,actual\n1,1,1.0\n", 1, 0),
        ("id,predicted,actual\n1,pending,done\n2,done,pending\n3,done,done", 0.5, 1),
        ("id,predicted,result\n1,a,loss\n2,a,win\n3,a,push", 0.5, 0),
        ("id,predicted,result\n1,a,loss\n", 0.5, 1),
    ],
)
def test_the_gate(project, text, bar, status):
    assert evaluate(project, text, "--min-accuracy", bar).exit_code == status


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.4", "40", "row 3 (id b): prob must be from 0 to 1"),
        ("0.4", "inf", "row 3 (id b): prob 'inf' is not a number"),
        ("0.4", "0,4", "row 3 has more cells"),
        ("0.6", "likely", "row 5 (id d): prob 'likely' is not a number"),
        (",4,", ",-4,", "row 3 (id b): stake must be"),
        ("2.5", "+150", "row 2 (id a): odds must be decimal"),
        ("2.5", "5/2", "row 2 (id a): odds '5/2' is not a number"),
        ("2.5", "", "row 2 (id a): odds is empty"),
        ("push", "maybe", "row 4 (id c): result must be win, loss or push"),
        ("draw", "", "row 3 (id b): predicted is empty"),
        ("draw", "#REF!", "row 3 (id b): predicted is #REF!"),
        ("draw", '"draw', "row 3 is not valid CSV"),
        ("predicted", "guess", "no column is named predicted"),
        ("prob", "actual", "actual is there twice"),
        (SAMPLE, "id;predicted;stake\n1;a;1,200", "row 2 (id 1): stake '1,200' could be thousands or a decimal"),
        (SAMPLE, "PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_value_that_cannot_be_used_is_reported_with_its_row(project, old, new, message):
    result = evaluate(project, SAMPLE.replace(old, new))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("row", ["Zürich;ZÜRICH;5", "home;home;5 €"])
def test_a_cell_whose_meaning_depends_on_the_code_page_gets_the_cure(project, row):
    result = evaluate(project, f"predicted;actual;stake\n{row}\n".encode("cp1252"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "row 2: " in result.stderr
    assert "Save the file as CSV UTF-8" in result.stderr


def test_it_gates_a_loop(project):
    project.write("p.csv", "id,predicted,actual\n0,up,down\n")
    gate = {"command": f"{sys.executable} -m otel_loopguard eval p.csv --min-accuracy 0.6"}
    project.loop("echo $I,up,up >> p.csv", "true", eval=gate)
    assert project.ending() == ("goal-reached", 2)
