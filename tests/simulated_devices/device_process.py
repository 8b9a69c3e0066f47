"""Runs tests in a fork of this pytest process, in which the simulated devices exist.

torch cannot unregister a backend, and autograd counts the devices once, at the first backward. So the fork
is made after collection, before any test has run. It registers the devices when its first test arrives,
runs each test with its fixtures, and sends back the reports.
"""

import os
import signal
import traceback
import warnings
from multiprocessing import Pipe

import pytest
from _pytest.config import parse_warning_filter
from _pytest.runner import runtestprotocol


class DeviceProcess:
    """A process that calls `register_devices` once, and then runs any of `items` on request."""

    def __init__(self, items, register_devices):
        self._connection, theirs = Pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._connection.close()
                _serve(theirs, {item.nodeid: item for item in items}, register_devices)
            except BaseException:
                theirs.send(traceback.format_exc())
            finally:
                os._exit(0)
        theirs.close()

    def run(self, item):
        """Returns the reports of the test's setup, call and teardown."""
        try:
            self._connection.send(item.nodeid)
            answer = self._connection.recv()
        except (EOFError, OSError, pytest.fail.Exception) as error:  # The last is pytest-timeout's.
            self.close()
            answer = (
                f"The process with the simulated devices ended, in this test or an earlier one: {error!r}"
            )
        if isinstance(answer, str):
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", answer, "call")]
        load = item.config.hook.pytest_report_from_serializable
        return [load(config=item.config, data=report) for report in answer]

    def close(self):
        if not self._connection.closed:
            self._connection.close()
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _serve(connection, items, register_devices):
    nodeid = connection.recv()
    register_devices()
    while True:
        item = items[nodeid]
        with warnings.catch_warnings(record=True):
            for mark in item.iter_markers("filterwarnings"):
                for text in mark.args:
                    warnings.filterwarnings(*parse_warning_filter(text, escape=False))
            reports = runtestprotocol(item, log=False)
        dump = item.config.hook.pytest_report_to_serializable
        connection.send([dump(config=item.config, report=report) for report in reports])
        nodeid = connection.recv()
