"""A real S3-compatible server on 127.0.0.1, as a fixture that any test folder can import."""

import logging
import uuid
from dataclasses import dataclass

import pytest

KEY, SECRET = "AKIADUMMYACCESSKEY", "dummy/Secret+Value0123456789"


@dataclass(frozen=True)
class S3:
    endpoint: str
    bucket: str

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
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = moto.ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
        server.start()
        try:
            s3 = S3("http://{}:{}".format(*server.get_host_and_port()), f"bucket-{uuid.uuid4().hex[:8]}")
            s3.fs.call_s3("create_bucket", Bucket=s3.bucket)
            yield s3
        finally:
            server.stop()
