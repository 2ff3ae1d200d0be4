"""What an agent wrote reaches the next command as text, whatever that command is."""

import sys

import pytest

SAYS = "Next I try `touch ran` $(touch ran) \"; touch ran; \" '; touch ran; '"


@pytest.mark.parametrize("script", ["""'agent "{prompt}"'""", "'agent {prompt}'", '''"agent '{prompt}'"'''])
def test_an_unknown_wrapper_cannot_run_the_agents_words(project, monkeypatch, script):
    project.write("says", SAYS)
    project.write("../bin/agent", "#!/bin/sh\ncat > seen; cat says").chmod(0o755)
    project.write("../bin/wrapper", '#!/bin/sh\neval "$1"').chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder.parent / "bin"), prepend=":")
    command = f"wrapper {script}"
    project.loop(verify="test $I = 2", agent={"command": command}, check={"reviewer_command": command})
    assert project.ending() == ("goal-reached", 2)
    assert not (project.folder / "ran").exists()
    assert project.read("seen") == SAYS
    assert "act.command has {prompt} inside a longer argument" in project.stderr


def test_a_longer_argument_names_a_file_that_holds_the_prompt(project):
    reviewer = project.script("review", 'cp "${1##* }" seen') + " 'Review {prompt}'"
    project.loop("echo my answer", None, check={"reviewer_command": reviewer})
    assert project.ending() == ("goal-reached", 1)
    assert project.read("seen") == "my answer"


@pytest.mark.parametrize(
    ("command", "before"),
    [("SEE {prompt}", ""), ("SEE --text={prompt}", "--text="), ("SEE -m{prompt}", "-m"), ("env A={prompt} SEE", "")],
)
def test_a_whole_value_is_the_text(project, command, before):
    see = project.script("see", 'printf %s "${1-$A}" > seen')
    project.loop(f"cat {project.write('says', SAYS)}", None, check={"reviewer_command": command.replace("SEE", see)})
    assert project.ending() == ("goal-reached", 1)
    assert (project.read("seen"), "warning" in project.stderr) == (before + SAYS, False)


def test_the_status_line_may_be_inside_an_argument(project):
    notify = project.script("notify", 'echo "$1" > told') + " 'Loop: {prompt}'"
    project.loop(verify="true", handback={"notify": notify})
    project.run()
    assert project.read("told").startswith("Loop: loop=job ")


@pytest.mark.parametrize("answer", ["--help", "---\nFixed.", "-x", "@says"])
def test_an_answer_is_never_an_option(project, answer):
    reviewer = project.write(
        "review.py",
        "import argparse; parser = argparse.ArgumentParser(fromfile_prefix_chars='@'); parser.add_argument('answer')\n"
        "open('seen', 'w').write(parser.parse_args().answer)",
    )
    project.write("says", answer)
    project.loop("cat says", None, check={"reviewer_command": f"{sys.executable} {reviewer} {{prompt}}"})
    assert project.ending() == ("goal-reached", 1)
    assert project.read("seen").strip() == answer
