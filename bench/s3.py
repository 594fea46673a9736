"""A real S3 server on loopback: SeaweedFS, with the buckets `data`, which needs keys, and `open`, which does not."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.servers import free_ports, listening, program, running

KEYS = {"access_key_id": "loopback", "secret_access_key": "not-a-secret"}
_IDENTITIES = [
    {
        "name": "owner",
        "credentials": [{"accessKey": KEYS["access_key_id"], "secretKey": KEYS["secret_access_key"]}],
        "actions": ["Admin", "Read", "List", "Write"],
    },
    {"name": "anonymous", "actions": ["Read:open", "List:open"]},
]


def bucket(storage: dict[str, Any], name: str = "data") -> Any:
    from obstore.store import S3Store

    return S3Store(name, config=storage, client_options={"allow_http": True})


def _create_buckets(port: int) -> bool:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    if not listening(port):
        return False
    login = {f"aws_{key}": value for key, value in KEYS.items()}
    with contextlib.closing(
        boto3.Session(**login, region_name="us-east-1").client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    ) as client:
        try:
            for name in ("data", "open"):
                with contextlib.suppress(
                    client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou
                ):
                    client.create_bucket(Bucket=name)
                client.put_object(Bucket=name, Key="ready", Body=bytes(4096))
        except (BotoCoreError, ClientError):
            return False
    return True


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[dict[str, Any]]:
    """Gives the `storage=` that reaches it."""
    services = [f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(services))
    (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    command = [
        *(program("weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0", "-master.peers=none"),
        *(f"-{service}={port}" for service, port in zip(services, ports, strict=True)),
    ]
    with running(command, folder / "s3.log", lambda: _create_buckets(ports[0])):
        yield {"endpoint": f"http://127.0.0.1:{ports[0]}", **KEYS}
