import pytest

from otel_loopguard import Policy, decision, should_stop
from otel_loopguard.detectors import SemanticOscillation, SentenceTransformerEmbedder

CIRCLING = [
    "The login fails, so the password check must be broken.",
    "Sign-in is not working; probably a bug in how passwords get verified.",
    "Users cannot log in because password validation seems faulty.",
    "Authentication errors out, likely due to wrong password verification.",
    "I suspect the routine that validates passwords, since logging in does not succeed.",
    "Something in password checking stops people from signing in.",
    "A defect in verifying the password would explain the failed logins.",
    "Login is rejected; my guess is an error in password comparison.",
    "Maybe the password is validated incorrectly, and so sign-in fails.",
    "The failure to authenticate points to a faulty password test.",
    "Incorrect password verification could be why nobody can log on.",
    "Logins break, I think, at the point where the password is checked.",
]
MOVING_ON = [
    "The login fails, so the password check must be broken.",
    "The hashes in the database were made with an older algorithm.",
    "A migration can rehash them the next time each user signs in.",
    "Until then both formats have to be accepted.",
    "Sessions that are already open will not be affected.",
    "The mobile client caches a token, which expires after a week.",
    "Support should get a note about possible questions.",
    "A feature flag lets us roll this out to one region first.",
    "The dashboard needs a panel for the share of accounts converted.",
    "Once that reaches all active users, the old code can go.",
    "Dormant accounts will be sent a reset link instead.",
    "That completes the plan, so I will write it up.",
]


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformerEmbedder()


def verdict(rig, thoughts):
    with rig.agent():
        for thought in thoughts:
            rig.chat(thought)
            if should_stop():
                break
        return decision()


def test_paraphrases_are_warned_of_and_at_last_stopped(make_rig, embedder):
    rig = make_rig(Policy(detectors=[SemanticOscillation(embedder=embedder, warn_after=2, stop_after=3)]))
    found = verdict(rig, [*CIRCLING, *(f"Indeed. {each}" for each in CIRCLING[:4])])
    assert (rig.decisions[0].action, found.action, found.reason) == ("warn", "stop", "semantic_oscillation")


def test_reasoning_that_moves_on_is_left_alone(make_rig, embedder):
    rig = make_rig(Policy(detectors=[SemanticOscillation(embedder=embedder)]))
    assert verdict(rig, MOVING_ON).action == "continue"
    assert rig.decisions == []
