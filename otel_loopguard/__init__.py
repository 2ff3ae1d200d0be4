"""An OpenTelemetry span processor that stops AI-agent loops at the right moment."""

from ._attempt import Attempt
from ._engine.budget import Budget
from ._engine.checks import PolicyError
from ._engine.convergence import Convergence
from ._engine.decision import Action, Decision, Reason, State
from ._engine.policy import Policy, Price
from ._engine.quota import Quota
from ._engine.risk import Risk
from ._engine.tool_policy import ToolPolicy
from ._engine.webhook import Webhook
from ._feedback import feedback
from ._functions import check_call, decision, reset, resume, should_stop, stop
from ._log_processor import LoopGuardLogProcessor
from ._loop import Run, loop
from ._policy_file import load_policy
from ._processor import LoopGuardProcessor
from ._sampler import LoopGuardSampler
from ._sources.call_checks import CallCheck

__all__ = [
    "Action",
    "Attempt",
    "Budget",
    "CallCheck",
    "Convergence",
    "Decision",
    "LoopGuardLogProcessor",
    "LoopGuardProcessor",
    "LoopGuardSampler",
    "Policy",
    "PolicyError",
    "Price",
    "Quota",
    "Reason",
    "Risk",
    "Run",
    "State",
    "ToolPolicy",
    "Webhook",
    "check_call",
    "decision",
    "feedback",
    "load_policy",
    "loop",
    "reset",
    "resume",
    "should_stop",
    "stop",
]
