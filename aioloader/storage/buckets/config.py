"""From `storage={...}`, the environment and AWS profiles to an obstore store."""

import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from aioloader.extras import require

BUCKETS = frozenset({"s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl"})
_GROUPS = ("config", "client_options", "retry_config", "credential_provider", "profile")
_CLIENT_KEYS = frozenset({
    "allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type", "default_headers",
    "http1_only", "http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle",
    "http2_only", "pool_idle_timeout", "pool_max_idle_per_host", "proxy_ca_certificate", "proxy_excludes",
    "proxy_url", "randomize_addresses", "read_timeout", "root_certificate", "timeout", "user_agent",
})  # fmt: skip
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
# obstore's timeout includes the body, which a paused consumer may take any time over. Ours are for each read.
_NEVER = timedelta(days=365)
_CREDENTIALS_LAST = timedelta(minutes=10)  # botocore renews a role's this long before they expire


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


def open_bucket(url: str, options: Mapping[str, Any]) -> Any:
    flat = {key: value for key, value in options.items() if key not in _GROUPS and not _is_for_fsspec(key, value)}
    config = {key: value for key, value in flat.items() if key not in _CLIENT_KEYS} | dict(options.get("config", {}))
    provider = options.get("credential_provider")
    if url.lower().startswith("s3") and provider is None and _uses_profile(config, options.get("profile")):
        provider = _from_profile(options.get("profile"), config)
    client = {"timeout": _NEVER, "allow_http": endpoint(config).startswith("http://")}
    client |= {key: value for key, value in flat.items() if key in _CLIENT_KEYS} | options.get("client_options", {})
    return _stores().from_url(
        url,
        config=config,
        client_options=client,
        retry_config=options.get("retry_config", {"max_retries": 0}),  # Ours must not be stacked on its own.
        credential_provider=provider,
    )


def _is_for_fsspec(key: str, value: object) -> bool:
    return isinstance(value, Mapping) and key not in _CLIENT_KEYS


def _uses_profile(config: Mapping[str, Any], profile: str | None) -> bool:
    """obstore finds keys and roles by itself, but reads nothing in ~/.aws."""
    given = {key.lower().removeprefix("aws_") for key, value in config.items() if value not in (False, "false")}
    if profile is not None:
        return True
    if given & {"access_key_id", "skip_signature"} or os.environ.get("AWS_SKIP_SIGNATURE", "").lower() == "true":
        return False
    files = (("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config"))
    return "AWS_ACCESS_KEY_ID" not in os.environ and (
        "AWS_PROFILE" in os.environ or any(Path(os.environ.get(*file)).expanduser().exists() for file in files)
    )


def _from_profile(profile: str | None, config: dict[str, Any]) -> Any:
    """Its credentials. Its region and endpoint go into `config`, unless that or the environment has its own."""
    session = require("boto3", "cloud", "an AWS profile").Session(profile_name=profile)
    if session.region_name and "AWS_REGION" not in os.environ and not any("region" in key.lower() for key in config):
        config["region"] = session.region_name
    if not endpoint(config) and (own := session._session.get_scoped_config().get("endpoint_url")):
        config["endpoint"] = own
    if session.get_credentials() is None:
        return None
    provider = require("obstore.auth.boto3", "cloud", "an AWS profile").Boto3CredentialProvider
    return provider(session, ttl=_CREDENTIALS_LAST).__call__  # without its `config`, which would override ours
