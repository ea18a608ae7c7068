"""A real S3-compatible server on 127.0.0.1, as a fixture that any test folder can import."""

import logging
import threading
import uuid
from dataclasses import dataclass

import pytest

from tests.inputs.web import Traffic

KEY, SECRET = "AKIADUMMYACCESSKEY", "dummy/Secret+Value0123456789"


@dataclass(frozen=True)
class S3:
    endpoint: str
    bucket: str
    traffic: Traffic

    @property
    def options(self):
        """What ``storage_options`` needs. Explicit keys keep the client from looking for others."""
        return {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": self.endpoint,
            "client_kwargs": {"region_name": "us-east-1"},
        }

    @property
    def environment(self):
        """The same for a command that is given no options."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def url(self, name):
        return f"s3://{self.bucket}/{name}"

    def upload(self, path, name):
        """Copy a local file or folder, and return its URL."""
        for file in [path] if path.is_file() else filter(lambda each: each.is_file(), path.rglob("*")):
            key = "" if file == path else f"/{file.relative_to(path).as_posix()}"
            self.fs.pipe_file(self.url(name) + key, file.read_bytes())
        return self.url(name)


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    make_server = pytest.importorskip("werkzeug.serving").make_server
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        store, traffic = moto.DomainDispatcherApplication(moto.create_backend_app), Traffic()

        def application(environ, start_response):
            path = f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}".rstrip("?")
            status = traffic.admit(environ["REQUEST_METHOD"], path, environ.get("HTTP_RANGE"))
            if status is None:
                return store(environ, start_response)
            start_response(f"{status} Refused", [("Content-Length", "0")])
            return []

        server = make_server("127.0.0.1", 0, application, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            s3 = S3(f"http://127.0.0.1:{server.server_port}", f"bucket-{uuid.uuid4().hex[:8]}", traffic)
            s3.fs.call_s3("create_bucket", Bucket=s3.bucket)
            yield s3
        finally:
            server.shutdown()
