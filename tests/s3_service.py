"""A real S3 server on loopback, whose answers a test can watch or replace."""

import threading

import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from draftline.pipelines.store.locations import Location
from tests.conftest import FAKE_AWS
from tests.processes import free_port


class Service:
    """moto, behind a `quirk` that may answer a request with (status, code) instead."""

    def __init__(self):
        self.port, self.quirk = free_port(), lambda request: None
        self._moto = DomainDispatcherApplication(create_backend_app)

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def __call__(self, environ, start_response):
        request = Request(environ)
        if not (answer := self.quirk(request)):
            return self._moto(environ, start_response)
        request.get_data()
        body = f"<Error><Code>{answer[1]}</Code><Message>{answer[1]}</Message></Error>"
        return Response(body, answer[0], mimetype="application/xml")(environ, start_response)


@pytest.fixture(name="service")
def service_fixture(monkeypatch):
    service = Service()
    for name, value in (FAKE_AWS | {"AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{service.port}"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_REQUEST_CHECKSUM_CALCULATION", raising=False)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # botocore's own pauses take real time
    service.bucket = Location.parse(f"s3://bucket-{service.port}")
    service.start()
    service.bucket.fs.mkdir(service.bucket.path)
    yield service
    service.stop()
