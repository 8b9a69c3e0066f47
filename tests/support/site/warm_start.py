"""Spares a new Python the seconds that importing torch or MLflow takes, on Linux.

    test ── starts ──> python -m perfkit ...  ── its command ──>  warm_server.py, which has the imports
                       (waits, as a stand-in) <── the status ───  └─ a fork, which runs the command

The fork gets the stand-in's arguments, variables, folder, cores and open files. The stand-in passes signals
on, and ends as the fork does, so its parent can treat it as any other process. Where no server is running, or
the process differs from the server in more than that, it starts in the usual way.

xdist's workers, multiprocessing's fork servers and perfkit's writers start like this. For other commands,
and for a test that is about the start itself, see the fixture `warm_start`.
"""

import contextlib
import os
import sys

SERVERS = "TESTS_WARM_SERVERS"  # The folder of their sockets.
CONDITIONS = "TESTS_WARM_CONDITIONS"
KIND = "TESTS_WARM_KIND"  # A key of `warm_server.IMPORTS`, or COLD.
HIDES_MLFLOW = "TESTS_HIDE_MLFLOW"
COLD = "cold"
REPOSITORY = os.path.normpath(os.path.join(__file__, "../../../.."))


def conditions():
    """What a process must share with the server, because a fork cannot be given it."""
    import resource

    usual = REPOSITORY, sys.prefix, sys.base_prefix
    paths = {
        path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if not path.startswith(usual)
    } - {os.getcwd()}
    limits = [resource.getrlimit(limit) for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_DATA)]
    with open("/proc/self/status") as status:
        rights = [line for line in status if line.startswith("CapEff")]
    return repr((sys.prefix, sorted(paths), limits, rights, os.readlink("/proc/self/ns/net")))


def hide_mlflow_if_asked():
    if HIDES_MLFLOW in os.environ:
        sys.modules["mlflow"] = None


def split_command(arguments):
    """Python's flags, and what it is to run."""
    count = next((at for at, word in enumerate(arguments) if word not in ("-B", "-P", "-u")), 0)
    return arguments[:count], arguments[count:]


def kind_for_this_process():
    _, command = split_command(sys.orig_argv[1:])
    if SERVERS not in os.environ or not command or (command[0][:1] == "-" and command[0] not in ("-c", "-m")):
        return COLD
    code, asked = command[1] if command[0] == "-c" else "", os.environ.get(KIND)
    if "multiprocessing.resource_tracker" in code or "warm_server" in code:
        return COLD
    if "tests.support.preloaded" in code or "exec(eval(sys.stdin.readline()))" in code:
        kind = "all"
    elif "perfkit.tracking.writer" in code and asked != COLD:
        kind = "mlflow"
    else:
        kind = asked or COLD
    return kind if kind != COLD and conditions() == os.environ[CONDITIONS] else COLD


def hand_over(kind):
    """Has that server run this process's command, and ends as it does. It returns if there is no server."""
    import marshal
    import signal
    import socket

    files = [number for number in map(int, os.listdir("/proc/self/fd")) if _is_open(number)]
    request = sys.orig_argv, dict(os.environ), os.getcwd(), sys.path, files, os.getpid()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        try:
            link.connect(os.path.join(os.environ[SERVERS], kind))
            socket.send_fds(link, [marshal.dumps(request)], files)
            fork = int(link.recv(32))
        except (OSError, ValueError):
            return

        def pass_on(number, _):
            with contextlib.suppress(ProcessLookupError):
                os.kill(fork, number)

        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, pass_on)
        for file in files:
            os.close(file)
        status = int(link.recv(32) or -signal.SIGKILL)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _is_open(number):
    try:
        os.fstat(number)
    except OSError:  # The listing's own.
        return False
    return True
