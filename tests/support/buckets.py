"""A prefix of a test's own in MinIO's bucket."""

import uuid
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from .backends import minio

__all__ = ["bucket", "minio"]


class Bucket:
    def __init__(self, minio):
        import boto3

        self.prefix, self.endpoint = uuid.uuid4().hex, minio.config["endpoint"]
        self.url, self.port = f"s3://test/{self.prefix}", urlsplit(self.endpoint).port
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": minio.config["access_key_id"],
            "AWS_SECRET_ACCESS_KEY": minio.config["secret_access_key"],
            "AWS_REGION": minio.config["region"],
        }
        self.s3 = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=minio.config["access_key_id"],
            aws_secret_access_key=minio.config["secret_access_key"],
            region_name=minio.config["region"],
        )

    def put(self, key, data):
        self.s3.put_object(Bucket="test", Key=f"{self.prefix}/{key}", Body=data)
        return f"{self.url}/{key}"

    def upload(self, path, key):
        """Copy a file or a folder, and return its URL."""
        path = Path(path)
        if path.is_file():
            return self.put(key, path.read_bytes())
        for inner in path.iterdir():
            self.upload(inner, f"{key}/{inner.name}")
        return f"{self.url}/{key}"

    def remove(self, start):
        found = self.s3.list_objects_v2(Bucket="test", Prefix=f"{self.prefix}/{start}")
        for item in found.get("Contents", ()):
            self.s3.delete_object(Bucket="test", Key=item["Key"])


@pytest.fixture
def bucket(minio, monkeypatch):
    """Its endpoint and keys are in the environment, for this process and those that it starts."""
    made = Bucket(minio)
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    yield made
    made.remove("")
