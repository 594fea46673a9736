"""A real nginx on loopback that serves a folder at once, after 20 ms, or with a slow tail."""

import contextlib
import glob
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

_CONFIG = """
{module}
daemon off;
master_process off;
pid {folder}/nginx.pid;
error_log {folder}/error.log;
events {{ worker_connections 2048; }}
http {{
    access_log off;
    keepalive_requests 1000000;
    open_file_cache max=20000;
    client_body_temp_path {folder}/tmp; proxy_temp_path {folder}/tmp; fastcgi_temp_path {folder}/tmp;
    uwsgi_temp_path {folder}/tmp; scgi_temp_path {folder}/tmp;
    split_clients $request_id $wait {{ 1% 1.0; * 0.02; }}
    server {{
        listen 127.0.0.1:{port} backlog=1024;
        location /now/             {{ alias {folder}/data/; }}
        location ~ ^/slow/(?<f>.*) {{ echo_sleep 0.02;  echo_exec /now/$f; }}
        location ~ ^/tail/(?<f>.*) {{ echo_sleep $wait; echo_exec /now/$f; }}
    }}
}}
"""


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Serves `folder`/data, and gives the server's URL."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        raise SystemExit(
            "the benchmarks need nginx and its echo module: apt install nginx-light libnginx-mod-http-echo"
        )
    modules = glob.glob("/usr/lib*/nginx/modules/ngx_http_echo_module.so")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = folder / "nginx.conf"
    config.write_text(_CONFIG.format(module=f"load_module {modules[0]};" if modules else "", folder=folder, port=port))
    server = subprocess.Popen([program, "-c", str(config), "-e", str(folder / "error.log")])
    try:
        deadline = time.monotonic() + 10
        while not _listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"nginx did not start:\n{(folder / 'error.log').read_text()}")
            time.sleep(0.02)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def _listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
