"""The public names that need the OpenTelemetry SDK. The package loads them when one is first used."""

from ._attempt import Attempt as Attempt
from ._feedback import feedback as feedback
from ._functions import check_call as check_call
from ._functions import decision as decision
from ._functions import reset as reset
from ._functions import resume as resume
from ._functions import should_stop as should_stop
from ._functions import stop as stop
from ._log_processor import LoopGuardLogProcessor as LoopGuardLogProcessor
from ._loop import Run as Run
from ._loop import loop as loop
from ._processor import LoopGuardProcessor as LoopGuardProcessor
from ._sampler import LoopGuardSampler as LoopGuardSampler
