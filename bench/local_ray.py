"""A local Ray that talks to nothing beyond loopback."""

import contextlib
import os
import tempfile
from pathlib import Path


@contextlib.contextmanager
def local_ray(cpus):
    """Gives `ray.init`'s options. It changes the environment for good, and must come before `import ray`."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file in its home, Ray asks the clouds' metadata addresses where it is, usage stats or not.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=folder,
            RAY_TMPDIR=folder,
            RAY_ADDRESS="local",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system: use 127.0.0.1, and probe no public address.
        )
        yield {
            "address": "local",
            "num_cpus": cpus,
            "num_gpus": 0,
            "resources": {"TPU": 0},  # A TPU would be looked up at a metadata address.
            "object_store_memory": 256 << 20,
            "include_dashboard": False,
            "logging_level": "ERROR",
            "_node_ip_address": "127.0.0.1",
        }
