import atexit
import contextlib
import functools
import http.client
import http.server
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
from pytorch_lightning.strategies import DDPStrategy

from perfkit.tracking.spool import ROOT_NAME, Spool, SpoolHeader, now_ms
from perfkit.tracking.store import Store
from perfkit.trainer.spawning import unshare_weights
from tests.support.ranks import forking_server
from tests.support.servers import REPOSITORY as REPOSITORY
from tests.support.servers import WARM
from tests.support.servers import answers as answers
from tests.support.servers import free_port as free_port
from tests.support.servers import wait_until as wait_until


@functools.cache
def _empty_database():
    pytest.importorskip("mlflow")
    if not (folder := os.environ.get("TESTS_WARM_SERVERS")):  # All processes of a run share that one.
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    store = Store.at(f"sqlite:///{folder}/mlflow.db")
    store.create()
    return store.database


def ready_store(folder="mlruns"):
    """A copy of one empty database, because creating each anew takes seconds."""
    Path(folder).mkdir(exist_ok=True)
    shutil.copy(_empty_database(), Path(folder, "mlflow.db"))
    return Store.at(f"sqlite:///{folder}/mlflow.db")


def runs_in(client, experiment):
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id]) if found else []


def only_run(client, experiment):
    (run,) = runs_in(client, experiment)
    return run


def steps_of(client, run, key):
    return sorted(point.step for point in client.get_metric_history(run.info.run_id, key))


def spools():
    return Spool.all_under(Path("mlruns", ROOT_NAME))


def deliver(spool):
    """What `perfkit sync` has a writer do, without the cost of a process. It gives the notices."""
    from perfkit.tracking.delivery import Delivery  # Tests that need no MLflow import this module too.

    reports = []
    delivery = Delivery(spool, spool.store(), lambda *report: reports.append(report))
    with delivery.store.in_use():
        while delivery.send_some():
            pass
        delivery.end_abandoned_run()
    return [text for kind, text in reports if kind == "notice"]


class WriterInProcess:
    """Stands in for `WriterProcess`, whose start takes seconds. It sends when it is hurried or finished."""

    def __init__(self, spool, store, *, live):
        from perfkit.tracking.delivery import Delivery

        self.run_id = self.experiment_id = self.trouble = None
        self.uploading, self.notices = False, []
        self._delivery = Delivery(spool, store, self._hear, live=live)

    def _hear(self, kind, value):
        if kind == "run":
            self.run_id, self.experiment_id = value
        else:
            self.notices.append(value)

    def listen(self):
        return True

    def abandon(self):
        pass

    def hurry(self):
        with self._delivery.store.in_use():
            while self._delivery.send_some():
                pass

    def finish(self):
        self.hurry()
        self._delivery.end_abandoned_run()
        return True


def artifacts_of(run):
    """The content of each file in a run of the default store."""
    root = Path("mlruns/artifacts", run.info.run_id, "artifacts")
    return {
        file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()
    }


class _OwnWeights(DDPStrategy):
    def setup_environment(self):
        unshare_weights(self.lightning_module, "forkserver")
        super().setup_environment()


@contextlib.contextmanager
def spawning():
    """`ddp_spawn`, which pickles the trainer just the same for ranks that the forking server starts."""
    forking_server()
    with mock.patch.dict(os.environ):  # Lightning leaves its port there.
        yield _OwnWeights(start_method="forkserver")


def perfkit(*arguments):
    """A command's output and exit status. It runs in this process, which has MLflow loaded."""
    from perfkit.cli import main

    with (
        mock.patch.object(sys, "argv", ["perfkit", *map(str, arguments)]),
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return " ".join(output.getvalue().split()), ended.value.code


def spooled(uri, experiment, *records, **header):
    """A spool such as a run leaves behind, made without starting a writer."""
    spool = Spool.create(Path("mlruns", ROOT_NAME).absolute())
    header = {"run_key": os.urandom(16).hex(), "created_ms": now_ms()} | header
    spool.write_header(SpoolHeader(tracking_uri=uri, experiment=experiment, **header))
    spool.append(*([kind, now_ms(), *rest] for kind, *rest in records))
    return spool


def python(*arguments, **options):
    paths = filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **options)


@contextlib.contextmanager
def serving(port, *arguments, **options):
    with mock.patch.dict(os.environ, WARM):
        process = python(*arguments, start_new_session=True, **options)
    try:
        wait_until(lambda: process.poll() is not None or answers(port))
        assert process.poll() is None, "the server did not start"
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Gateway(http.server.ThreadingHTTPServer):
    """Stands before a real server.

    `fault(path)` gives None, a status, "refuse", "hang" or "lose the answer".
    """

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.uri = server_port, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.calls, self.stopped = lambda path: None, [], threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *args):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class _Forward(http.server.BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append(self.path)
        fault = self.server.fault(self.path)
        if fault == "hang":
            self.server.stopped.wait()
        if fault in ("refuse", "hang"):
            return
        if isinstance(fault, int):
            self.send_error(fault)
            return
        headers = {name: self.headers.get(name, "") for name in ("Content-Type", "Authorization")}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as link:
            link.request(self.command, self.path, body, headers)
            response = link.getresponse()
            content = response.read()
        if fault is None:
            self.send_response(response.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = forward

    def log_message(self, *args):
        pass
