"""The public names that need no OpenTelemetry. The package loads them when one is first used."""

from .._engine.budget import Budget as Budget
from .._engine.checks import PolicyError as PolicyError
from .._engine.convergence import Convergence as Convergence
from .._engine.decision import Action as Action
from .._engine.decision import Decision as Decision
from .._engine.decision import Reason as Reason
from .._engine.decision import State as State
from .._engine.policy import Policy as Policy
from .._engine.policy import Price as Price
from .._engine.quota import Quota as Quota
from .._engine.risk import Risk as Risk
from .._engine.tool_policy import ToolPolicy as ToolPolicy
from .._engine.webhook import Webhook as Webhook
from .call_checks import CallCheck as CallCheck
from .guard import Guard as Guard
from .policy_file import load_policy as load_policy
