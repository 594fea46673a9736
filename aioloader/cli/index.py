"""Write a sidecar of offsets beside each file, for read(indexed=True)."""

import argparse
from contextlib import closing
from dataclasses import replace

from aioloader.cli import records
from aioloader.formats.base import Limits
from aioloader.sources.read.collection import Collection
from aioloader.sources.read.indexed import write_sidecar
from aioloader.sources.read.read import record_options, storage_settings
from aioloader.storage.file import File, temporary_access

add_arguments = records.add_arguments


def run(arguments: argparse.Namespace) -> int:
    settings = storage_settings(arguments.pattern, dict(arguments.storage))
    options = record_options(None, None, arguments.skip_rows, arguments.delimiter, arguments.encoding, Limits())
    options = replace(options, header=arguments.header)
    collection = Collection.of(
        arguments.pattern, arguments.format, options, settings, arguments.split, arguments.config
    )
    with temporary_access(settings) as access:
        for number, format in enumerate(collection.formats):
            with closing(File(access, collection.files[number].location)) as file:
                reader = collection.reader(number, file)
                if (index := reader.index()) is not None:
                    count, remark = len(index), " (it needs no sidecar)"
                else:
                    count, bad = write_sidecar(access, file, format, reader)
                    remark = f" ({bad} of them bad)" if bad else ""
            print(f"{file.name}: {count} records{remark}", flush=True)
    return 0
