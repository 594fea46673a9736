"""What AWS's own tools take from profiles and the environment, and obstore does not."""

import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from aioloader.extras import require
from aioloader.storage.buckets.credentials import aws_keys, given_in, names_aws_role

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_FILES = (("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config"))
_CREDENTIALS_LAST = timedelta(minutes=10)  # botocore renews a role's this long before they expire


class AwsSetup(NamedTuple):
    provider: Any  # of credentials; None leaves them to obstore
    endpoint: str | None
    region: str | None
    ca_bundle: str | None
    anonymous: bool


def aws_setup(config: Mapping[str, Any], profile: str | None, provider: Any) -> AwsSetup:
    """Each setting is from `storage`, or else the environment, or else the profile."""
    given = given_in(config)
    anonymous = "skip_signature" in given or os.environ.get("AWS_SKIP_SIGNATURE", "").lower() == "true"
    provider = provider or (None if anonymous else aws_keys(given))
    settled = provider is not None or anonymous or names_aws_role(given)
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
    endpoints = [*map(given.get, ("endpoint_url_s3", "endpoint", "endpoint_url")), *map(os.getenv, ENDPOINT_VARIABLES)]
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
