"""A real S3 server, SeaweedFS, in a sandbox. It has one bucket, and checks the keys."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from clusters.sandbox import PATH, PROJECT, Sandbox, Unavailable

BUCKET = "bucket"

_PORT, _FILER_PORT = 8333, 8888
_STORE = (
    *("server", "-ip=127.0.0.1", "-dir=.", "-filer", f"-filer.port={_FILER_PORT}"),
    "-master.telemetry=false",
    "-master.peers=none",  # So there is no election to wait for.
    *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"),
)
_GATEWAY = (
    *("s3", "-ip.bind=127.0.0.1", f"-port={_PORT}", "-port.iceberg=0"),
    *(f"-filer=127.0.0.1:{_FILER_PORT}", "-config=keys.json"),
)

_CLIENT = "import sys, botocore.session; s3 = botocore.session.get_session().create_client('s3')"
_CREATE = f"""
s3.create_bucket(Bucket="{BUCKET}")
s3.put_object(Bucket="{BUCKET}", Key="ready", Body=b"The first write allocates a volume.")
"""
_LIST = f"""
for page in s3.get_paginator("list_objects_v2").paginate(Bucket="{BUCKET}", Prefix=sys.argv[1]):
    for entry in page.get("Contents", []):
        print(entry["Key"].removeprefix(sys.argv[1]))
"""


class S3:
    """Give `env` to the programs that are to use it: no others know the address or the keys."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_PORT}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._admin = self.env | {"AWS_ACCESS_KEY_ID": secrets.token_hex(10)}
        self._install()
        self._start("s3-store", *_STORE)
        sandbox.await_daemon("s3-store", lambda: sandbox.listens(_FILER_PORT))
        self._start("s3-gateway", *_GATEWAY)
        self._await_gateway()
        self._client(_CREATE)

    def folder(self) -> str:
        """A new URL, with nothing below it."""
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def objects(self, url: str) -> list[str]:
        """The keys below `url`, relative to it and sorted."""
        prefix = f"{url.rstrip('/')}/".removeprefix(f"s3://{BUCKET}/")
        return sorted(self._client(_LIST, prefix).splitlines())

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Connections are refused, and open ones are cut. What was stored stays."""
        gateway = self.sandbox.daemons["s3-gateway"]
        gateway.kill()
        gateway.wait(60)
        try:
            yield
        finally:
            self.sandbox.start("s3-gateway")
            self._await_gateway()

    def _install(self) -> None:
        weed = shutil.which("weed", path=f"{PROJECT}/.tools/s3/bin:{PATH}")
        if not weed:
            raise Unavailable("SeaweedFS not installed: run .ci/install-s3")
        # An administrator's write to a bucket that isn't there would create it, unlike on AWS.
        identities = [
            _identity("admin", self._admin, "Admin"),
            _identity("user", self.env, "Read", "Write", "List"),
        ]
        (self.sandbox.root / "keys.json").write_text(json.dumps({"identities": identities}))
        self.sandbox.admin(f"""
            mkdir -p /run/s3/tmp
            mv keys.json /run/s3
            touch /run/s3/weed
            mount --bind '{weed}' /run/s3/weed
        """)

    def _start(self, name: str, *arguments: str) -> None:
        # It puts sockets in /tmp, which would lead from one sandbox's server into another's.
        script = 'cd /run/s3 && mount --bind tmp /tmp && exec ./weed "$@"'
        self.sandbox.start(name, "unshare", "--mount", "sh", "-c", script, name, *arguments)

    def _await_gateway(self) -> None:
        self.sandbox.await_daemon("s3-gateway", lambda: self.sandbox.listens(_PORT))

    def _client(self, code: str, *arguments: str) -> str:
        done = self.sandbox.run("python", "-c", _CLIENT + code, *arguments, env=self._admin)
        if done.returncode:
            raise RuntimeError(f"the S3 client failed:\n{done.stderr}")
        return done.stdout


def _identity(name: str, env: dict[str, str], *actions: str) -> dict[str, object]:
    keys = {"accessKey": env["AWS_ACCESS_KEY_ID"], "secretKey": env["AWS_SECRET_ACCESS_KEY"]}
    return {"name": name, "credentials": [keys], "actions": actions}
