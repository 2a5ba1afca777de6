import pytest
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.testclient import TestClient

from draftline.endpoint.proxy import OpenAiErrors


@pytest.mark.parametrize(("status", "code"), [(429, "queue_full"), (503, "no_replica")])
def test_rays_plain_refusals_get_openais_body_and_a_replicas_own_pass_unchanged(status, code):
    reply = TestClient(OpenAiErrors(PlainTextResponse("dropped", status))).post("/v1/completions")
    assert (reply.status_code, reply.json()["error"]["code"], reply.headers["retry-after"]) == (status, code, "1")
    assert TestClient(OpenAiErrors(JSONResponse({"own": 1}, status))).post("/v1/completions").json() == {"own": 1}
    assert TestClient(OpenAiErrors(PlainTextResponse("draining", status))).get("/-/healthz").text == "draining"
