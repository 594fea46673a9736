"""Writes these shards with mosaicml-streaming, and what its own reader gives for them: `make golden-mds`."""

import io
import json
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image

from bench.mosaic import import_streaming

HERE = Path(__file__).parent
COUNT = 12
NUMBERS = [
    f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64) if (kind, bits) != ("float", 8)
]


def picture(n, mode="RGB"):
    return Image.fromarray((np.arange(72).reshape(4, 6, 3) * 3 + n).astype(np.uint8)).convert(mode)


def columns(n):
    """Each column's encoding and value."""
    picture(n).save(jpeg := io.BytesIO(), "JPEG")
    jpegs = [jpeg.getvalue()]
    return {
        "id": ("int", n),
        "negative": ("int", -(2**40) - n),
        "bytes": ("bytes", bytes(range(n))),
        "text": ("str", "żółw " * n),
        "json": ("json", {"n": n, "big": 2**70, "tags": [None, "a", 0.5]}),
        "pickle": ("pkl", {"n": n}),
        "str_int": ("str_int", 10**30 + n),
        "str_float": ("str_float", n / 7),
        "str_decimal": ("str_decimal", Decimal(n) / 8),
        **{name: (name, n + 100) for name in NUMBERS},
        "any_array": ("ndarray", np.arange(2 * n + 2).astype(NUMBERS[n % len(NUMBERS)]).reshape(2, -1)),
        "tokens": ("ndarray:uint16", np.arange(300 if n == 5 else n + 1, dtype=np.uint16)),
        "matrix": ("ndarray:float32:2,3", np.arange(6, dtype=np.float32).reshape(2, 3) / (n + 1)),
        "photo": ("jpeg", picture(n)),
        "drawing": ("png", picture(n)),
        "pixels": ("pil", picture(n, ["RGB", "L", "RGBA", "1"][n % 4])),
        "jpeg_array": ("jpeg_array", jpegs),
        "jpegarray": ("jpegarray", jpegs),
        "photos": ("list[jpeg]", [picture(n)] * (n == 1)),
        "drawings": ("list[png]", [picture(k) for k in range(n % 3)]),
        "pixel_list": ("list[pil]", [picture(k) for k in range(n % 3)]),
    }


def described(value):
    """As JSON data, with its type."""
    if isinstance(value, Image.Image):
        return ["image", value.mode, *value.size, value.tobytes().hex()]
    if isinstance(value, np.ndarray | np.generic):
        return [type(value).__name__, value.dtype.name, value.tolist()]
    return list(map(described, value)) if isinstance(value, list) else repr(value)


def write(name, compression, count, keep=None, size_limit=20_000):
    shutil.rmtree(HERE / name, ignore_errors=True)
    encodings = {column: encoding for column, (encoding, _) in columns(0).items() if not keep or column in keep}
    options = {"columns": encodings, "compression": compression, "size_limit": size_limit}
    with import_streaming().MDSWriter(out=str(HERE / name), **options) as writer:
        for n in range(count):
            writer.write({column: value for column, (_, value) in columns(n).items()})


def main():
    write("plain", None, COUNT)
    write("zstd", "zstd", COUNT)
    write("small", None, 40, ["id", "text", "matrix"], size_limit=4000)
    for compression in ("gz", "bz2", "br", "snappy"):
        write(compression, compression, 3, ["id", "text"])
    dataset = import_streaming().LocalDataset(str(HERE / "plain"))
    lines = [json.dumps({key: described(value) for key, value in dataset[n].items()}) + "\n" for n in range(COUNT)]
    (HERE / "expected.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
