"""`python -m bench [workload ...]`. A run of everything also rewrites the figures in the docs and the README."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from bench import nginx, qualities, report, s3, scale, training
from bench.balance import balance
from bench.batcher import batcher
from bench.binary_formats import mds, tfrecord
from bench.clips import clips
from bench.columns import columns
from bench.gpu import gpu
from bench.images import imagenet, photos
from bench.later_epochs import later_epochs
from bench.parquet_images import parquet_images
from bench.race import race
from bench.resume import resume
from bench.service import service
from bench.small_files import small_files
from bench.start import start
from bench.tables import tables
from bench.text import text
from bench.tokens import tokens
from bench.workloads import OBJECTS, WORKLOADS, Site, write_files
from bench.written import written

QUALITIES = {
    "step": training.step,
    "trainer-cpu": training.trainer_cpu,
    "skipping": training.skipping,
    "scaling": training.scaling,
    "start": start,
    "imagenet": imagenet,
    "photos": photos,
    "later-epochs": later_epochs,
    "clips": clips,
    "text": text,
    "tokens": tokens,
    "mds": mds,
    "tfrecord": tfrecord,
    "parquet-images": parquet_images,
    "small-files": small_files,
    **qualities.QUALITIES,
    "resident": scale.resident,
    "costs": scale.costs,
    "tables": tables,
    "columns": columns,
    "written": written,
    "resume": resume,
    "service": service,
    "batcher": batcher,
    "balance": balance,
    "gpu": gpu,
}


@contextmanager
def _objects(site: Site) -> Iterator[Site]:
    """The S3 server runs only for its own workload, because it is never quite idle."""
    with tempfile.TemporaryDirectory() as folder, s3.serving(Path(folder)) as storage:
        store = s3.bucket(storage)
        for index in range(OBJECTS):
            store.put(f"{index}.bin", (site.folder / f"{index}.bin").read_bytes())
        yield site._replace(storage=storage)


def main() -> None:
    known = [*WORKLOADS, *QUALITIES]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"of {', '.join(known)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="of two timed epochs each (default: 3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"unknown workload {unknown.pop()!r}")
    races, measured = {}, []
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder) / "data")
        with nginx.serving(Path(folder)) as url:
            server = Site(url, Path(folder) / "data", {})
            for name in arguments.workloads or known:
                if name in WORKLOADS:
                    with _objects(server) if name == "s3" else nullcontext(server) as site:
                        found = races[name] = race(name, site, arguments.rounds)
                    print(f"{name}: {found.ratio:.2f}x {found.peers[0].contender}", file=sys.stderr)
                else:
                    measured += QUALITIES[name](server)
    print(report.figures(races, measured) + report.all_peers(races) + report.targets(races, measured))
    if not arguments.workloads:
        report.write_docs(Path(__file__).parent.parent, races, measured)


if __name__ == "__main__":
    main()
