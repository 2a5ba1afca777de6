"""The endpoint's URLs."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from draftline.endpoint.auth import check_key
from draftline.endpoint.completions import Completions, error_response
from draftline.endpoint.intake import Intake
from draftline.openai_format import CHAT_URL, COMPLETIONS_URL, ApiError


def build_routes(
    completions: Completions, intake: Intake, digest: bytes | None, read_metrics: Callable[[], Awaitable[bytes]]
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    model = {
        "id": intake.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "draftline",
        "max_model_len": intake.max_length,
    }

    async def authorize(request: Request) -> None:
        check_key(request.headers.get("authorization", ""), digest)

    for url in (COMPLETIONS_URL, CHAT_URL):
        app.router.add_route(url, completions, methods=["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models", dependencies=[Depends(authorize)])
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}", dependencies=[Depends(authorize)])
    async def retrieve_model(name: str) -> dict[str, Any]:
        intake.check_model(name)
        return model

    @app.get("/health")
    async def health() -> dict[str, str]:
        completions.check_available()
        return {"status": "ok"}

    @app.get("/metrics", dependencies=[Depends(authorize)])
    async def metrics() -> Response:
        return Response(await read_metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        offered = f"POST {COMPLETIONS_URL}, POST {CHAT_URL} and GET /v1/models"
        message = f"{request.method} {request.url.path}: {error.detail}; this server has {offered}"
        return error_response(ApiError(message, status=error.status_code))

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return error_response(ApiError(f"{type(error).__name__} in the server; its log has the details", status=500))

    return app
