import pytest

PASS, FAIL, SKIP = (f"<testcase>{inside}</testcase>" for inside in ("", "<failure/>", "<skipped/>"))


def suite(*cases):
    return f"<testsuite>{''.join(cases)}</testsuite>"


def signals(project):
    project.run()
    return [entry["error_signal"] for entry in project.trace()]


@pytest.mark.parametrize(
    ("pattern", "output", "count"),
    [
        (r"(\d+) failed", "log: 7 failed logins\n3 failed, 9 passed", 3),
        (r"(\d+) (?:failed|errors?)", "2 failed, 1 passed, 4 errors", 6),
        (r"Failures: (\d+), Errors: (\d+)", "Failures: 1, Errors: 2", 3),
        (r"(\d+) failed$", "\x1b[31m12\x1b[0m failed\r\n", 12),
        (r"([\d,]+) problems", "1,234 problems", 1234),
        (r"([\d,]+) problems", "1,5 problems", None),
        (r"loss (\S+)", "loss 2.5e-2", 0.025),
        (r"loss (\S+)", "loss nan", None),
        (r"loss (\S+)", "loss -1", None),
        (r"^error:", "error: a\nno error: b\nerror: c", 2),
        (r"(\d*)", "none", None),
    ],
)
def test_a_pattern(project, pattern, output, count):
    project.loop(verify=f"cat {project.write('out', output)}; exit 1", iterations=1, check={"error_pattern": pattern})
    assert signals(project) == [count]


@pytest.mark.parametrize(
    ("report", "count"),
    [
        (suite(PASS, FAIL, SKIP, "<testcase><failure/><error/></testcase>"), 2),
        (f'<testsuites failures="9"><testsuite failures="9">{suite(FAIL)}{FAIL}</testsuite></testsuites>', 2),
        (f'<testsuite xmlns="urn:x">{FAIL}<testcase><flakyFailure/></testcase></testsuite>', 1),
        (f'<testsuites><testsuite tests="9" failures="2" errors="1"/>{suite(FAIL)}</testsuites>', 4),
        (suite(FAIL, "<system-out><![CDATA[<testcase><failure/></testcase>]]></system-out>"), 1),
        (suite(FAIL).encode("utf-16"), 1),
        (suite(FAIL).encode("utf-8-sig"), 1),
        (b'<?xml version="1.0" encoding="cp1252"?><testsuite name="\xe9">' + FAIL.encode() + b"</testsuite>", 1),
        ("", None),
        (suite(FAIL)[:-4], None),
        ("<html/>", None),
        ('<testsuite failures="many"/>', None),
        ('<!DOCTYPE x [<!ENTITY a SYSTEM "other.xml">]>' + suite(FAIL, "&a;"), None),
        ('<?xml version="1.0" encoding="no-such"?>' + suite(FAIL), None),
        ('<?xml version="1.0" encoding="shift_jis"?>' + suite(FAIL), None),
    ],
)
def test_a_junit_report(project, report, count):
    (project.folder / "sample").write_bytes(report if isinstance(report, bytes) else report.encode())
    project.loop(verify="cp sample $I.xml; exit 1", iterations=1, check={"junit_file": "*.xml"})
    assert signals(project) == [count]
    assert ("has no score" in project.stderr) == (count is None)


def test_a_report_from_earlier_is_not_this_iterations(project):
    project.write("junit.xml", suite(FAIL))
    project.loop(iterations=1, check={"junit_file": "junit.xml"})
    assert signals(project) == [None]
    assert "verify wrote no junit.xml" in project.stderr


def test_tests_that_vanish_are_no_improvement(project):
    reports = [suite(FAIL * 3, PASS * 2), suite("<testcase><error/></testcase>"), suite(FAIL, SKIP * 2, PASS * 2)]
    for number, report in enumerate(reports):
        project.write(f"sample{number}", report)
    project.loop(verify="cp sample$I junit.xml; exit 1", iterations=2, check={"junit_file": "junit.xml"})
    assert signals(project) == [5, 3]


def test_the_reports_of_a_glob_add_up(project):
    verify = f"mkdir -p a/b; echo '{suite(FAIL)}' | tee a/$I.xml a/b/$I.xml; exit 1"
    project.loop(verify=verify, iterations=1, check={"junit_file": "**/*.xml"})
    assert signals(project) == [2]


@pytest.mark.parametrize(("other", "count"), [("echo words > out/b.txt", 1), ("true > out/b.xml", None)])
def test_other_files_of_a_glob_are_left_out_unless_they_may_be_a_report(project, other, count):
    verify = f"rm -rf out; mkdir out; echo '{suite(FAIL)}' > out/$I.xml; {other}; exit 1"
    project.loop(verify=verify, iterations=1, check={"junit_file": "out/*"})
    assert signals(project) == [count]
