"""A real nginx on loopback that serves a folder at once, after 20 ms, or with a slow tail."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

from bench.servers import free_ports, listening, program, running

_CONFIG = """
{module}
daemon off;
master_process off;
pid {folder}/nginx.pid;
error_log stderr;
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
        {delays}
    }}
}}
"""
_DELAYS = """
        location ~ ^/slow/(?<f>.*) { echo_sleep 0.02;  echo_exec /now/$f; }
        location ~ ^/tail/(?<f>.*) { echo_sleep $wait; echo_exec /now/$f; }
"""


@contextlib.contextmanager
def serving(folder: Path, *, delays: bool = True) -> Iterator[str]:
    """Serves `folder`/data, and gives the server's URL. `delays` needs the echo module."""
    modules = glob.glob("/usr/lib*/nginx/modules/ngx_http_echo_module.so") if delays else []
    (port,) = free_ports(1)
    module, config = f"load_module {modules[0]};" if modules else "", folder / "nginx.conf"
    config.write_text(_CONFIG.format(module=module, folder=folder, port=port, delays=_DELAYS * delays))
    command = [program("nginx"), "-c", str(config), "-e", "stderr"]
    with running(command, folder / "nginx.log", lambda: listening(port)):
        yield f"http://127.0.0.1:{port}"
