"""Imports libraries once, and runs each command that `warm_start.py` sends in a fork of itself."""

import atexit
import contextlib
import fcntl
import gc
import marshal
import os
import posix
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from importlib import import_module

import warm_start

IMPORTS = {
    "mlflow": (
        "perfkit.tracking.writer",
        "perfkit.tracking.delivery",
        "perfkit.tracking.system_metrics",
        "mlflow.store.tracking.sqlalchemy_store",
        "mlflow.store.model_registry.sqlalchemy_store",
        "mlflow.cli",
        "git",
        "IPython",
        "sqlalchemy.dialects.sqlite",
    ),
    # Neither perfkit nor MLflow, so that a test can show that the one loads without the other.
    "torch": (
        "pytorch_lightning",
        "lightning",
        "torch._dynamo",
        "torchvision",
        "transformers.models.gpt2.modeling_gpt2",
        "numba",
    ),
    "all": ("tests.support.preloaded",),
}
BASES = {"all": "torch"}  # That server is itself a fork of this one.
_LARGEST_REQUEST, _MOST_FILES, _FIRST_SPARE_FILE = 2**20, 250, 512


@contextlib.contextmanager
def running():
    """Starts a server of each kind, for this process's descendants. Each imports at its first command."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        os.environ.update({warm_start.SERVERS: folder, warm_start.CONDITIONS: warm_start.conditions()})
        for kind in IMPORTS:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(os.path.join(folder, kind))
                listener.listen()
                code = f"import warm_server; warm_server.serve({kind!r}, {listener.fileno()})"
                server = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", code],
                    stdin=subprocess.PIPE,  # It ends when this has a byte, or closes.
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    env=os.environ | {"OMP_NUM_THREADS": "1"},
                    start_new_session=True,
                )
            servers.callback(server.communicate, b".")  # A byte, as a test's fork may hold the pipe open.
        yield


def wake(kind):
    """Has that server begin its imports before its first command."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(os.path.join(os.environ[warm_start.SERVERS], kind))


def serve(kind, listener):
    if 0 in select.select([0, listener], [], [])[0]:
        return
    if kind in BASES and IMPORTS[BASES[kind]][0] not in sys.modules:
        warm_start.hand_over(BASES[kind])
    sys.path.insert(0, warm_start.REPOSITORY)
    os.register_at_fork(after_in_child=lambda: setattr(os, "getppid", posix.getppid))  # See `_run`.
    gc.disable()
    for name in IMPORTS[kind]:
        with contextlib.suppress(ImportError):  # A command that needs it will say so.
            import_module(name)
    if kind == "mlflow" and "sqlalchemy.orm" in sys.modules:
        sys.modules["sqlalchemy.orm"].configure_mappers()  # as the first query would
        import_module("tests.support.lookup_caches").cache_lookups()
    gc.freeze()
    gc.enable()
    _run(*_fork_for_each_command(socket.socket(fileno=listener)))


def _fork_for_each_command(listener):
    """Returns only in a fork, with its request and its files."""
    woken, waking = socket.socketpair()
    waking.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waking.fileno())
    forks = {}  # by the link to their stand-in
    while True:
        ready = select.select([0, listener, woken, *forks], [], [])[0]
        for link in [link for link in forks if link in ready or 0 in ready]:  # Killed, or the run is over.
            for kill in (os.kill, os.killpg):  # It may not lead its group yet.
                with contextlib.suppress(ProcessLookupError):
                    kill(forks[link], signal.SIGKILL)
            del forks[link]
            link.close()
        if 0 in ready:
            os._exit(0)
        if woken in ready:
            woken.recv(4096)
            _report_ends(forks)
        if listener in ready:
            link = listener.accept()[0]
            request, files, *_ = socket.recv_fds(link, _LARGEST_REQUEST, _MOST_FILES)
            if not request:
                link.close()
                continue
            if (fork := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (listener, woken, waking, link, *forks):
                    each.close()
                return request, files
            for file in files:
                os.close(file)
            forks[link] = fork
            _tell(link, fork)


def _report_ends(forks):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            for link in [link for link in forks if forks[link] == ended[0]]:
                _tell(link, os.waitstatus_to_exitcode(ended[1]))
                del forks[link]
                link.close()


def _tell(link, number):
    with contextlib.suppress(OSError):
        link.send(b"%d" % number)


def _run(request, files):
    """Takes the stand-in's place, runs its command, and exits as Python does, but unloads nothing."""
    sys.orig_argv, variables, folder, sys.path[:], numbers, stand_in = marshal.loads(request)
    os.setsid()
    os.sched_setaffinity(0, os.sched_getaffinity(stand_in))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    _renumber(files, numbers)
    os.getppid = lambda: _parent_of(stand_in)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warm_start.hide_mlflow_if_asked()
    status = 0
    try:
        _execute(*warm_start.split_command(sys.orig_argv[1:]))
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status)


def _renumber(files, numbers):
    spares = [fcntl.fcntl(file, fcntl.F_DUPFD, _FIRST_SPARE_FILE) for file in files]
    for file in files:
        os.close(file)
    for spare, number in zip(spares, numbers, strict=True):
        os.dup2(spare, number)
        os.close(spare)


def _parent_of(process):
    with open(f"/proc/{process}/stat") as file:
        return int(file.read().rpartition(")")[2].split()[1])


def _execute(flags, command):
    first = {"-c": "", "-m": os.getcwd()}.get(command[0], os.path.dirname(os.path.abspath(command[0])))
    if "-P" not in flags:
        sys.path.insert(0, first)
    if command[0] == "-c":
        sys.argv = ["-c", *command[2:]]
        exec(command[1], vars(sys.modules["__main__"]))
    elif command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
