"""An OpenTelemetry span processor that stops AI-agent loops at the right moment."""

from ._attempt import Attempt
from ._engine.budget import Budget
from ._engine.checks import PolicyError
from ._engine.convergence import Convergence
from ._engine.decision import Action, Decision, Reason, State
from ._engine.policy import Policy, Price
from ._engine.tool_policy import ToolPolicy
from ._loop import Run, loop
from ._policy_file import load_policy
from ._processor import LoopGuardProcessor, decision, reset, should_stop, stop
from ._sampler import LoopGuardSampler

__all__ = [
    "Action",
    "Attempt",
    "Budget",
    "Convergence",
    "Decision",
    "LoopGuardProcessor",
    "LoopGuardSampler",
    "Policy",
    "PolicyError",
    "Price",
    "Reason",
    "Run",
    "State",
    "ToolPolicy",
    "decision",
    "load_policy",
    "loop",
    "reset",
    "should_stop",
    "stop",
]
