import os
from unittest import mock

import pytest

from tests.conformance.backends import BACKENDS, CONTEXT, VLLM_ENVIRONMENT, open_llm, oracle_for


@pytest.fixture(scope="session")
def model(tiny):
    return tiny("llama", head_dim=32, max_position_embeddings=CONTEXT)  # vLLM's CPU kernels need heads of 32 or more


@pytest.fixture(scope="session")
def oracle(model):
    return oracle_for(model)


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    with mock.patch.dict(os.environ, VLLM_ENVIRONMENT if request.param == "vllm" else {}):
        yield request.param


@pytest.fixture(scope="session")
def llm(backend, model):
    with open_llm(backend, model, speculation={"method": "off"}) as opened:
        yield opened
