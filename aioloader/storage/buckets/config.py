"""From `storage={...}`, the environment and AWS profiles to an obstore store."""

import os
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from aioloader.extras import require
from aioloader.storage.addresses import redact, scheme_of
from aioloader.storage.buckets.aws import ENDPOINT_VARIABLES, AwsSetup, aws_setup
from aioloader.storage.buckets.credentials import azure_type, check_google, given_in

BUCKETS = frozenset({"s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl"})
_GROUPS = ("config", "client_options", "retry_config", "credential_provider", "profile")
_CLIENT_KEYS = frozenset({
    "allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type", "default_headers",
    "http1_only", "http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle",
    "http2_only", "pool_idle_timeout", "pool_max_idle_per_host", "proxy_ca_certificate", "proxy_excludes",
    "proxy_url", "randomize_addresses", "read_timeout", "root_certificate", "timeout", "user_agent",
})  # fmt: skip
_ENDPOINT_VARIABLES = (*ENDPOINT_VARIABLES, "AZURE_STORAGE_ENDPOINT")
# obstore's timeout includes the body, which a paused consumer may take any time over. Ours are for each read.
_NEVER = timedelta(days=365)


class BucketClient(NamedTuple):
    store: Any  # obstore's
    aws: AwsSetup | None


def _stores() -> Any:
    return require("obstore.store", "cloud", "reading from an object store")


def is_option(key: str) -> bool:
    """Whether obstore knows `key`, for any kind of store."""
    if key in _GROUPS or key in _CLIENT_KEYS:
        return True
    stores = _stores()
    for kind in (stores.S3Store, stores.GCSStore, stores.AzureStore):
        try:
            kind(config={key: ""})  # Without a bucket, it fails before it looks for anything else.
        except Exception as error:
            if type(error).__name__ == "UnknownConfigurationKeyError":
                continue
        return True
    return False


def endpoint(options: Mapping[str, Any]) -> str:
    """The custom endpoint, if there is one."""
    flat = {**options, **options.get("config", {})}
    given = [str(value) for key, value in flat.items() if _is_endpoint(key)]
    return next(filter(None, [*given, *map(os.environ.get, _ENDPOINT_VARIABLES)]), "")


def _is_endpoint(key: str) -> bool:
    return key.lower().endswith(("endpoint", "endpoint_url", "endpoint_url_s3", "base_url")) and not any(
        word in key.lower() for word in ("metadata", "sts", "msi", "identity")
    )


def open_bucket(url: str, options: Mapping[str, Any]) -> BucketClient:
    flat = {key: value for key, value in options.items() if key not in _GROUPS and not _is_for_fsspec(key, value)}
    config = {key: value for key, value in flat.items() if key not in _CLIENT_KEYS} | dict(options.get("config", {}))
    client = {key: value for key, value in flat.items() if key in _CLIENT_KEYS} | options.get("client_options", {})
    provider, aws = options.get("credential_provider"), None
    make = partial(_stores().from_url, url)
    if scheme_of(url).startswith("s3"):
        # `from_url` garbles the name of the option aws_endpoint_url_s3.
        make = partial(_stores().S3Store, None if "bucket" in given_in(config) else bucket_name(url))
        aws = aws_setup(config, options.get("profile"), provider)
        provider, config = aws.provider, _for_aws(config, aws)
        if aws.ca_bundle and "root_certificate" not in client:
            client["root_certificate"] = _certificates(aws.ca_bundle)
    elif provider is None and scheme_of(url) == "gs":
        check_google(given_in(config))
    elif provider is None:
        config |= azure_type(given_in(config))
    store = make(
        config=config,
        client_options={"timeout": _NEVER, "allow_http": endpoint(config).startswith("http://"), **client},
        retry_config=options.get("retry_config", {"max_retries": 0}),  # Ours must not be stacked on its own.
        credential_provider=provider,
    )
    return BucketClient(store, aws)


def bucket_name(url: str) -> str:
    return redact(url).partition("://")[2]


def _for_aws(config: Mapping[str, Any], aws: AwsSetup) -> dict[str, Any]:
    rest = {key: value for key, value in config.items() if not (_is_endpoint(key) or key.lower().endswith("region"))}
    # Under any other name, the endpoint would lose to the environment's AWS_ENDPOINT_URL_S3.
    chosen = {"aws_endpoint_url_s3": aws.endpoint, "region": aws.region}
    return rest | {key: value for key, value in chosen.items() if value}


def _certificates(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"AWS_CA_BUNDLE or the profile's ca_bundle names {path}: {error.strerror}") from None


def _is_for_fsspec(key: str, value: object) -> bool:
    return isinstance(value, Mapping) and key not in _CLIENT_KEYS
