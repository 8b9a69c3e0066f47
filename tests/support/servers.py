"""A real MLflow server with logins, on loopback. It needs neither pytest nor torch.

with login_server(folder) as server:
    subprocess.run(command, env=os.environ | server.environment())
"""

import contextlib
import hashlib
import http.client
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock

REPOSITORY = Path(__file__).parents[2]
ADMIN = ("admin", "made-up-admin-password")
MEMBER = ("member@corp.example", "made-up-member-password")  # No admin.
WARM = {"TESTS_WARM_KIND": "mlflow"}  # A server's Python begins with MLflow loaded: see site/warm_start.py.
_CONFIG = f"""[mlflow]
default_permission = READ
database_uri = sqlite:///logins.db
admin_username = {ADMIN[0]}
admin_password = {ADMIN[1]}
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 600
"""


class NotInstallable(Exception):
    pass


@dataclass(frozen=True)
class LoginServer:
    port: int

    @property
    def uri(self):
        return f"http://127.0.0.1:{self.port}"

    def environment(self, user=MEMBER):
        """The variables with which MLflow and perfkit use this server."""
        names = ("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
        return dict(zip(names, (self.uri, *user), strict=True))

    def as_admin(self, path, version=2, **fields):
        import requests

        answer = requests.post(
            f"{self.uri}/api/{version}.0/mlflow/{path}", json=fields, auth=ADMIN, timeout=60
        )
        answer.raise_for_status()
        return answer.json()

    def let_member_edit(self, experiment_id):
        grant = {"username": MEMBER[0], "permission": "EDIT"}
        try:
            self.as_admin(
                "users/permissions/grant", 3, resource_type="experiment", resource_id=experiment_id, **grant
            )
        except OSError:  # Older servers have another call.
            self.as_admin("experiments/permissions/create", experiment_id=experiment_id, **grant)


@contextlib.contextmanager
def login_server(folder, python=sys.executable):
    """Serves from `folder`, which is new or empty, with the MLflow and Flask-WTF that `python` has."""
    folder, server = Path(folder).absolute(), LoginServer(free_port())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "logins.ini").write_text(_CONFIG)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")} | {
        "PATH": os.pathsep.join([os.path.dirname(python), *os.get_exec_path()]),
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "logins.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "made-up",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        **WARM,
    }
    command = [python, "-m", "mlflow", "server", "--app-name", "basic-auth", "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(server.port), "--backend-store-uri", "sqlite:///runs.db"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_until(lambda: process.poll() is not None or answers(server.port), 300)
        assert process.poll() is None, (folder / "server.log").read_text()[-3000:]
        server.as_admin("users/create", username=MEMBER[0], password=MEMBER[1])
        _hash_cheaply(folder / "logins.db")
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _hash_cheaply(database):
    """A server hashes the password of every request, which by default takes a fifth of a second."""
    from werkzeug.security import generate_password_hash

    rows = [(generate_password_hash(password, "pbkdf2:sha256:1"), name) for name, password in (ADMIN, MEMBER)]
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.executemany("UPDATE users SET password_hash = ? WHERE username = ?", rows)


def python_with(release):
    """The interpreter of an environment with the MLflow of `mlflow-<release>.txt`, kept under .venv."""
    pins = Path(__file__).with_name(f"mlflow-{release}.txt")
    digest = hashlib.sha256(pins.read_bytes() + sys.version.encode()).hexdigest()[:8]
    home = REPOSITORY / ".venv" / "servers" / f"mlflow-{release}-{digest}"
    python, installed = home / "bin" / "python", home / "installed"
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        if not (installed.exists() and python.exists()):
            shutil.rmtree(home, ignore_errors=True)
            _uv(release, "venv", "--python", sys.executable, home)
            _uv(release, "pip", "install", "--python", python, "--no-deps", "-r", pins)
            # MLflow 2 imports this one name of Databricks' SDK as it starts.
            errors = next(home.glob("lib/*/site-packages")) / "databricks/sdk/errors"
            errors.mkdir(parents=True)
            (errors / "platform.py").write_text("class NotFound(Exception): ...\n")
            installed.touch()
    return str(python)


def _uv(release, *arguments):
    program = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    done = program and subprocess.run(
        [program, "--quiet", *map(str, arguments)], capture_output=True, text=True
    )
    if not done or done.returncode:
        cause = done.stderr.strip()[-300:] if done else "uv is missing"
        raise NotInstallable(f"MLflow {release} cannot be installed ({cause})")


def shared(folder, release, owner):
    """The server in `folder`. The first caller starts it, and it ends with the process `owner`."""
    port, errors = folder / "port", Path(f"{folder}.log")
    with FileLock(f"{folder}.lock"):
        if not port.exists():
            python = sys.executable if release == "installed" else python_with(release)
            with errors.open("w") as log:
                keeper = subprocess.Popen(
                    [sys.executable, "-P", __file__, folder, python, str(owner)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            wait_until(lambda: keeper.poll() is not None or (port.exists() and port.read_text()), 400)
            assert keeper.poll() is None, errors.read_text()
            keeper.returncode = 0  # It outlives this object, which would warn of that.
    return LoginServer(int(port.read_text()))


def _keep(folder, python, owner):
    process = psutil.Process(int(owner))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with login_server(folder, python) as server, contextlib.suppress(psutil.NoSuchProcess):
        Path(folder, "port").write_text(str(server.port))
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def answers(port, path="/health"):
    with (
        contextlib.suppress(OSError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        link.request("GET", path)
        response = link.getresponse()
        return response.read() if response.status == 200 else None


if __name__ == "__main__":
    _keep(*sys.argv[1:])
