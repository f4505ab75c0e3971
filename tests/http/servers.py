"""Real servers on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from os import environ
from pathlib import Path

COMMANDS = {
    "uvicorn": "uvicorn --host 127.0.0.1 --port {port} --workers {workers} --log-level warning --factory {factory}",
    "gunicorn": "gunicorn --bind 127.0.0.1:{port} --workers {workers} --log-level warning {factory}()",
}


@contextmanager
def serving(server, factory, *options, workers=1, **variables):
    """Run the app that `module:function` returns, with these environment variables, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = COMMANDS[server].format(port=port, workers=workers, factory=factory).split()
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-m", *command, *options], cwd=root, env=environ | variables) as process:
        try:
            while not _listens(port):
                assert process.poll() is None, f"{server} did not start"
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
