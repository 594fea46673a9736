"""The secret that a server and its clients share, and how each shows that it has it without sending it."""

import hmac
import os
import secrets
from pathlib import Path
from typing import Literal

from filelock import FileLock

from aioloader.errors import LoaderError

NONCE_BYTES = 32
_LONGEST_TOKEN = 2048


def given_token(token: str | None) -> bytes | None:
    """The one given, or else AIOLOADER_TOKEN's."""
    if token is None:
        token = os.environ.get("AIOLOADER_TOKEN") or None
    if token is not None and not (isinstance(token, str) and 0 < len(token.strip().encode()) <= _LONGEST_TOKEN):
        raise ValueError(f"a token must be text of 1 to {_LONGEST_TOKEN} bytes")
    return None if token is None else token.strip().encode()


def _own_file() -> Path:
    """One for all of a user's servers, so that it outlasts a restart and is found behind a forwarded port."""
    return Path(os.path.expanduser("~"), ".aioloader", "token")


def found_token() -> bytes | None:
    """The one that a server of this user's has made."""
    try:
        return _own_file().read_bytes().strip() or None
    except OSError:
        return None


def own_token() -> bytes:
    """For a server that was given none."""
    file = _own_file()
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")), open(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as opened:
            if os.name == "posix" and os.fstat(opened.fileno()).st_mode & 0o077:
                raise LoaderError(f"other users may have read the token in {file}: delete it, and a new one is made")
            if not (token := opened.read().strip()):
                opened.write(token := secrets.token_hex(32).encode())
    except OSError as error:
        raise LoaderError(
            f"cannot keep a token in {file} ({error.strerror}): give the server one, with --token-file, "
            "AIOLOADER_TOKEN or token="
        ) from error
    return token


def proof(token: bytes, side: Literal["client", "server"], client_nonce: bytes, server_nonce: bytes) -> bytes:
    return hmac.digest(token, side.encode() + client_nonce + server_nonce, "sha256")
