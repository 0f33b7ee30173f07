"""An nginx that serves one upstream under a path prefix, as an ingress does."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.ports import allocate_port
from tests.support.server import wait_until

NGINX = shutil.which("nginx", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ return 404; }}
        location {root_path}/ {{
            proxy_pass {upstream_url}/;
            proxy_redirect off;
            proxy_set_header Host $http_host;
        }}
    }}
}}
"""


@contextmanager
def run_nginx(directory, upstream_url, root_path):
    """Yield the URL, with `root_path`, at which nginx serves `upstream_url`."""
    port = allocate_port()
    config = _CONFIG.format(port=port, root_path=root_path, upstream_url=upstream_url)
    (directory / "nginx.conf").write_text(config)
    url = f"http://127.0.0.1:{port}{root_path}"
    process = subprocess.Popen([NGINX, "-p", directory, "-c", "nginx.conf", "-e", "stderr"])

    def is_ready():
        assert process.poll() is None, "nginx has exited"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz", trust_env=False).is_success

    try:
        wait_until(is_ready)
        yield url
    finally:
        process.terminate()
        process.wait()
