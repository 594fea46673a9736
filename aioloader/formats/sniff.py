"""Telling what a file is when it is not what its name says."""

import re

HEAD_BYTES = 256

_DOWNLOAD = "probably an error page that was saved in its place"
_SIGNS = [
    (rb"\s*(?i:<!doctype html|<(?:html|head|body)[\s>])", f"an HTML page, {_DOWNLOAD}"),
    (rb"\s*(?:<\?xml|<Error>)", f"an XML document, {_DOWNLOAD}"),
    (rb"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"),
    (rb"PK(?:\x03\x04|\x05\x06)", "a zip archive (or an .xlsx workbook): unpack or export it first"),
    (rb"\xd0\xcf\x11\xe0", "an .xls workbook or another Office document: export it first"),
    (rb"PAR1\x15", 'a Parquet file: pass format="parquet"'),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh[1-9]1AY&SY", "compressed data: decompress it first"),
]
_JSON = (rb'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:', f"JSON, {_DOWNLOAD}")


def impostor(head: bytes, *, json: bool = True) -> str | None:
    """What a file that begins with `head` really is, if it is a usual mistake. `json`: JSON counts as one."""
    head = head[:HEAD_BYTES].removeprefix(b"\xef\xbb\xbf")
    signs = [*_SIGNS, _JSON] if json else _SIGNS
    return next((what for sign, what in signs if re.match(sign, head)), None)
