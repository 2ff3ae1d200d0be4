"""The public names that need no OpenTelemetry. The package loads them when one is first used."""

from .._core.budget import Budget as Budget
from .._core.checks import PolicyError as PolicyError
from .._core.convergence import Convergence as Convergence
from .._core.decision import Action as Action
from .._core.decision import Decision as Decision
from .._core.decision import LoopStopped as LoopStopped
from .._core.decision import Reason as Reason
from .._core.decision import State as State
from .._core.judge.settings import Judge as Judge
from .._core.policy import Policy as Policy
from .._core.policy import Price as Price
from .._core.quota import Quota as Quota
from .._core.risk import Risk as Risk
from .._core.tool_policy import ToolPolicy as ToolPolicy
from .._core.webhook import Webhook as Webhook
from .call_checks import CallCheck as CallCheck
from .guard import Guard as Guard
from .policy_file import load_policy as load_policy
