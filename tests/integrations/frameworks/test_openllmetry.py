"""The LangChain middleware and the LangGraph router under OpenLLMetry, alone and together with OpenInference."""

import pytest
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.instrumentation.langchain import LangchainInstrumentor

from tests.integrations.frameworks import test_langchain, test_langgraph
from tests.integrations.frameworks.contract import Obeys, instrumented


@pytest.fixture(params=["alone", "before OpenInference", "after OpenInference"], autouse=True, scope="module")
def _instrumentors(request):
    both = [LangchainInstrumentor(), LangChainInstrumentor()]
    chosen = {"alone": both[:1], "before OpenInference": both, "after OpenInference": both[::-1]}[request.param]
    with instrumented(*chosen):
        yield


class TestInvoke(Obeys):
    run = staticmethod(test_langchain.run)


class TestAinvoke(Obeys):
    run = test_langchain.TestAinvoke.run
    run_together = test_langchain.TestAinvoke.run_together


class TestGraphWithAConditionalStart(Obeys):
    run = test_langgraph.TestAConditionalStart.run
