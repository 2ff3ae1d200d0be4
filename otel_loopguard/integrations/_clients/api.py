"""The public names of this package."""

from .stops import stop_decision as stop_decision
from .wrap import wrap as wrap
