"""Any other scheme, through fsspec. Its calls block, so they run in threads."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from aioloader.errors import LoaderError
from aioloader.extras import require
from aioloader.storage.addresses import redact, scheme_of
from aioloader.storage.store import PIECE, Body, Entry, Info, Store, Transient, check_size, final, status_error

T = TypeVar("T")

_VERSIONS = ("ETag", "etag", "blob_id", "sha", "checksum", "mtime", "modificationTime", "LastModified", "created")


class FsspecStore(Store):
    async def _call(self, location: str, action: Callable[[Any, str], T]) -> T:
        fsspec = require("fsspec", "cloud", "reading this scheme")

        def run() -> T:
            given = self.settings.store_options
            options = {key: value for key, value in given.items() if not isinstance(value, Mapping)}
            return action(*fsspec.url_to_fs(location, **options | given.get(scheme_of(location), {})))

        return await self._blocking_call(location, run)

    async def _blocking_call(self, location: str, call: Callable[[], T]) -> T:
        try:
            return await self.blocking.run(call, f"reading {redact(location)}")
        except LoaderError:
            raise
        except Exception as error:
            raise _meaning(location, error) from error

    async def stat(self, location: str, known: Info | None = None) -> Info:
        return await self._call(location, _info)

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        def read(system: Any, path: str) -> tuple[bytes, Info]:
            info = _info(system, path)
            check_size(location, info.size, self.settings.max_bytes)
            return system.cat_file(path), info

        return await self._call(location, read)

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        info, file = await self._call(location, lambda system, path: (_info(system, path), system.open(path, "rb")))
        position = start

        def read_piece() -> bytes:
            nonlocal position
            file.seek(position)  # Some file systems hand the same object to every reader.
            piece: bytes = file.read(PIECE if stop is None else min(PIECE, stop - position))
            position += len(piece)
            return piece

        def close_file() -> None:
            with suppress(Exception):
                file.close()

        close = partial(self.blocking.run, close_file, f"closing {redact(location)}")
        return Body(info, start, partial(self._blocking_call, location, read_piece), close)

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        def find(system: Any, path: str) -> list[Entry]:
            root, found = path.strip("/"), []
            for _, _, files in system.walk(path, detail=True):
                on_page()
                for info in files.values():
                    if relative := info["name"].strip("/").removeprefix(root).lstrip("/"):
                        found.append(Entry(folder + relative, info.get("size")))
            return found

        return await self._call(folder, find)

    async def put(self, location: str, data: bytes) -> None:
        await self._call(location, lambda system, path: system.pipe_file(path, data))


def _info(system: Any, path: str) -> Info:
    info = system.info(path)
    if info.get("type") == "directory":
        raise FileNotFoundError("it is a folder")
    return Info(info.get("size"), next((str(info[key]) for key in _VERSIONS if info.get(key)), None))


def _meaning(location: str, error: Exception) -> Exception:
    reason = f"{type(error).__name__}: {error}"
    if isinstance(error, FileNotFoundError):
        return final(location, "there is no such file", 404)
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status_error(location, reason, status)
    lasting = ValueError | TypeError | ImportError | PermissionError | NotImplementedError | LookupError
    return final(location, reason) if isinstance(error, lasting) else Transient(reason)
