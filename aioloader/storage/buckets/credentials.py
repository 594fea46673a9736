"""Keeps credentials to one source. obstore lays `storage` over the environment key by key, which would mix the two."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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
_GOOGLE_RIVALS = {
    "bearer_token": (),
    "service_account": ("GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "service_account_path": ("GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "service_account_key": ("GOOGLE_BEARER_TOKEN", *_GOOGLE_ACCOUNT),
    "application_credentials": ("GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY", *_GOOGLE_ACCOUNT),
}


def given_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, by their short names."""
    given = {}
    for key, value in config.items():
        name = key.lower()
        for prefix in ("aws_", "azure_", "storage_", "google_"):
            name = name.removeprefix(prefix)
        if value not in (False, "false", ""):
            given[name] = value
    return given


def aws_keys(given: Mapping[str, Any]) -> Callable[[], dict[str, Any]] | None:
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


def names_aws_role(given: Mapping[str, Any]) -> bool:
    for at, name in enumerate(_AWS_ROLES):
        if name in given:
            _refuse_rivals(name, [f"AWS_{rival.upper()}" for rival in (_AWS_KEYS[0], *_AWS_ROLES[:at])])
            return True
    return False


def azure_type(given: Mapping[str, Any]) -> dict[str, str]:
    """The option that holds obstore to the kind of credentials that was given."""
    if given.keys() & {"credential_type", "fabric_session_token"}:
        return {}
    return next(({"credential_type": kind} for kind, names in _AZURE_TYPES.items() if given.keys() & names), {})


def check_google(given: Mapping[str, Any]) -> None:
    if name := next((name for name in _GOOGLE_RIVALS if name in given), None):
        _refuse_rivals(name, _GOOGLE_RIVALS[name])


def _refuse_rivals(name: str, variables: Iterable[str]) -> None:
    if rival := next((variable for variable in variables if variable in os.environ), None):
        raise ValueError(f"storage has {name}, but {rival} holds other credentials, which would override it: unset it")
