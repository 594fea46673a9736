"""From `storage={...}`, the environment and AWS profiles to an obstore store.

Credentials come from one source. obstore lays `storage` over the environment key by key, which would mix the two.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from aioloader.checks import require
from aioloader.storage.addresses import redact, scheme_of

_AWS_KEYS = ("access_key_id", "secret_access_key", "session_token", "token")
_AWS_ROLES = ("web_identity_token_file", "container_credentials_relative_uri", "container_credentials_full_uri")
# In the order in which obstore prefers them.
_AZURE_TYPES = {
    "bearer_token": ("token", "bearer_token"),
    "access_key": ("account_key", "access_key", "master_key"),
    "workload_identity": ("federated_token_file",),
    "client_secret": ("client_secret",),
    "sas_token": ("sas_key", "sas_token"),
    "azure_cli": ("use_azure_cli",),
    "managed_identity": ("object_id", "msi_resource_id"),
}
_GOOGLE_ACCOUNT = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT")
# The variables that obstore would prefer to each key, or refuse beside it.
_GOOGLE_OVERRIDES = {
    "bearer_token": (),
    "service_account": ("GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "service_account_path": ("GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "service_account_key": ("GOOGLE_BEARER_TOKEN", *_GOOGLE_ACCOUNT),
    "application_credentials": ("GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY", *_GOOGLE_ACCOUNT),
}
_AWS_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_FILES = (("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config"))
_CREDENTIALS_LAST = timedelta(minutes=10)  # botocore renews a role's this long before they expire
_GROUPS = ("config", "client_options", "retry_config", "credential_provider", "profile")
_CLIENT_KEYS = frozenset({
    "allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type", "default_headers",
    "http1_only", "http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle",
    "http2_only", "pool_idle_timeout", "pool_max_idle_per_host", "proxy_ca_certificate", "proxy_excludes",
    "proxy_url", "randomize_addresses", "read_timeout", "root_certificate", "timeout", "user_agent",
})  # fmt: skip
_ENDPOINT_VARIABLES = (*_AWS_ENDPOINTS, "AZURE_STORAGE_ENDPOINT")
# obstore's timeout includes the body, which a paused consumer may take any time over. Ours are for each read.
_NEVER = timedelta(days=365)


def _options_set(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, by their short names."""
    given = {}
    for key, value in config.items():
        name = key.lower()
        for prefix in ("aws_", "azure_", "storage_", "google_"):
            name = name.removeprefix(prefix)
        if value not in (False, "false", ""):
            given[name] = value
    return given


def _aws_keys(given: Mapping[str, Any]) -> Callable[[], dict[str, Any]] | None:
    """A provider of exactly the keys that were given, if any were."""
    if not given.keys() & _AWS_KEYS:
        return None
    if missing := [name for name in _AWS_KEYS[:2] if name not in given]:
        raise ValueError(
            f"storage has part of an AWS key, but no {missing[0]}, and the rest is never taken from the environment: "
            "give all of it in one place"
        )
    keys = {name: given[name] for name in _AWS_KEYS[:2]}
    return lambda: {**keys, "token": given.get("session_token") or given.get("token"), "expires_at": None}


def _names_aws_role(given: Mapping[str, Any]) -> bool:
    for at, name in enumerate(_AWS_ROLES):
        if name in given:
            _refuse_overrides(name, [f"AWS_{other.upper()}" for other in (_AWS_KEYS[0], *_AWS_ROLES[:at])])
            return True
    return False


def _azure_type(given: Mapping[str, Any]) -> dict[str, str]:
    """The option that holds obstore to the kind of credentials that was given."""
    if given.keys() & {"credential_type", "fabric_session_token"}:
        return {}
    return next(({"credential_type": kind} for kind, names in _AZURE_TYPES.items() if given.keys() & names), {})


def _check_google(given: Mapping[str, Any]) -> None:
    if name := next((name for name in _GOOGLE_OVERRIDES if name in given), None):
        _refuse_overrides(name, _GOOGLE_OVERRIDES[name])


def _refuse_overrides(name: str, variables: Iterable[str]) -> None:
    if other := next((variable for variable in variables if variable in os.environ), None):
        raise ValueError(f"storage has {name}, but {other} holds other credentials, which would override it: unset it")


class AwsSetup(NamedTuple):
    provider: Any  # of credentials; None leaves them to obstore
    endpoint: str | None
    region: str | None
    ca_bundle: str | None
    anonymous: bool


def _aws_setup(config: Mapping[str, Any], profile: str | None, provider: Any) -> AwsSetup:
    """Each setting is from `storage`, or else the environment, or else the profile, which obstore does not read."""
    given = _options_set(config)
    anonymous = "skip_signature" in given or os.environ.get("AWS_SKIP_SIGNATURE", "").lower() == "true"
    provider = provider or (None if anonymous else _aws_keys(given))
    settled = provider is not None or anonymous or _names_aws_role(given)
    own: dict[str, Any] = {}
    if profile is not None or (not settled and _has_profile()):
        if profile is None and "AWS_ACCESS_KEY_ID" in os.environ:
            with suppress(Exception):  # These keys work without boto3, and without a profile that can be read.
                own = _settings_of(_session(None))
        else:
            own = _settings_of(session := _session(profile))
            if not settled and session.get_credentials() is not None:
                made = require("obstore.auth.boto3", "cloud", "an AWS profile").Boto3CredentialProvider
                provider = made(session, ttl=_CREDENTIALS_LAST).__call__  # without its `config`, which overrides ours
    endpoints = [*map(given.get, ("endpoint_url_s3", "endpoint", "endpoint_url")), *map(os.getenv, _AWS_ENDPOINTS)]
    regions = [given.get("region"), os.getenv("AWS_REGION"), given.get("default_region")]
    return AwsSetup(
        provider,
        next(filter(None, endpoints), own.get("endpoint_url")),
        next(filter(None, [*regions, os.getenv("AWS_DEFAULT_REGION")]), own.get("region")),
        os.getenv("AWS_CA_BUNDLE") or own.get("ca_bundle"),
        anonymous,
    )


def _has_profile() -> bool:
    return "AWS_PROFILE" in os.environ or any(Path(os.environ.get(*file)).expanduser().exists() for file in _FILES)


def _session(profile: str | None) -> Any:
    return require("boto3", "cloud", "an AWS profile").Session(profile_name=profile)


def _settings_of(session: Any) -> dict[str, Any]:
    """The profile's own, with S3's endpoint from its `services` section."""
    own = dict(session._session.get_scoped_config())
    if name := own.get("services"):
        services = session._session.full_config.get("services", {})
        if name not in services:
            raise ValueError(f"the AWS profile names [services {name}], which its config file does not have")
        own["endpoint_url"] = services[name].get("s3", {}).get("endpoint_url") or own.get("endpoint_url")
    if session._session.get_config_variable("ignore_configured_endpoint_urls"):
        own.pop("endpoint_url", None)
    return own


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
        make = partial(_stores().S3Store, None if "bucket" in _options_set(config) else bucket_name(url))
        aws = _aws_setup(config, options.get("profile"), provider)
        provider, config = aws.provider, _for_aws(config, aws)
        if aws.ca_bundle and "root_certificate" not in client:
            client["root_certificate"] = _certificates(aws.ca_bundle)
    elif provider is None and scheme_of(url) == "gs":
        _check_google(_options_set(config))
    elif provider is None:
        config |= _azure_type(_options_set(config))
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
