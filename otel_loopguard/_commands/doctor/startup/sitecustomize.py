"""Python imports this as it starts, because `loopguard doctor` has put this folder on PYTHONPATH."""

import importlib
import json
import os
import sys
from pathlib import Path


def _start_probe() -> None:
    try:
        from otel_loopguard._commands.doctor.probe import Probe
    except (ImportError, SyntaxError):
        survey = json.dumps({"without_package": {sys.executable: 1}})
        (Path(os.environ["LOOPGUARD_DOCTOR_FOLDER"]) / f"{os.getpid()}.survey").write_text(survey)
    else:
        Probe().start()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).parent]
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


# First, because opentelemetry-instrument makes its provider in a sitecustomize of its own.
_start_probe()
_run_the_hidden_sitecustomize()
