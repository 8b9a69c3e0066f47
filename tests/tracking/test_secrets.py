"""Made-up passwords and tokens, in each way that a URI can spell them. No test here reaches a server."""

import copy
import multiprocessing.context
import pickle
import traceback
from pathlib import Path

import psutil
import pytest

from perfkit import PerfkitError, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.tracking import store as stores
from perfkit.tracking.redaction import masked, redact, redact_value
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.store import Store
from perfkit.tracking.trouble import diagnose
from tests.support.tracking import perfkit, spooled, spools

pytest.importorskip("mlflow")
URIS = [
    "http://me:MADEUP@{host}",
    "HTTP://me@corp.example:MADEUP@{host}/",
    "http://MADEUP@{host}",
    "http://MADEUPMADEUPMADEUP:x-oauth-basic@{host}",
    "http://me:MADEUP@MADEUP@{host}",
    "http://me:MADEUP%2FMADEUP@{host}",
    "http://me:MADEUP/MADEUP@{host}",
    "http://me:MADEUP?MADEUP#MADEUP@{host}",
    "http://me:MADEUP MADEUP@{host}",
    "http://{host}?access_token=MADEUP",
    "http://{host}/?code=MADEUPMADEUPMADEUP",
    "postgresql://me@srv:MADEUP@{host}/x",
    "postgresql+psycopg2://me:MADEUP/cd+MADEUP@{host}/x",
    "postgresql://{host}/x?user=me@srv&password=MADEUP&MADEUP",
    "postgresql://{host}/x?sslmode=require&PASSWORD=MADEUP@MADEUP",
    "mssql+pyodbc:///?odbc_connect=SERVER%3D{host}%3BPWD%3DMADEUP",
]


@pytest.fixture(params=URIS)
def uri(request, host):
    return request.param.format(host=host)


def leaks(*texts):
    return "madeup" in str(texts).lower()


def test_no_message_traceback_repr_or_pickle_has_the_secret(uri, monkeypatch):
    logger = mlflow_logger("e", tracking_uri=uri, tags={"store": uri})
    store = logger.run.store
    assert not leaks(str(store), store, logger.run.header, vars(logger), pickle.dumps(logger))
    assert copy.deepcopy(logger)._tracking_uri == copy.deepcopy(logger).run.header.tracking_uri == uri

    output, status = perfkit("compare", "x", "--tracking-uri", uri)
    assert status == 2 and "cannot be read" in output and not leaks(output)
    with pytest.raises(PerfkitError) as ours, store.reading() as client:
        client.search_experiments()
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(Exception) as mlflows:
        logger.experiment.search_experiments()
    assert not leaks(traceback.format_exception(ours.value), traceback.format_exception(mlflows.value))


@pytest.mark.parametrize(
    "uri", ["me:MADEUP@host", "MADEUP@host", "htp://me:MADEUP@host", "http:/me:MADEUP@h"]
)
def test_a_mistyped_uri_is_not_printed_either(uri):
    output, status = perfkit("compare", "x", "--tracking-uri", uri)
    assert status == 2 and not leaks(output)


@pytest.mark.parametrize(
    "uri",
    [
        "sqlite:////home/me@corp/key=1;x/mlflow.db?timeout=30",
        "postgresql://me@host/db?sslmode=require",
        "databricks://scope:prefix",
        "arn:aws:sagemaker:nowhere:0:mlflow-tracking-server/team",
        "file:///home/me@corp/mlruns",
    ],
)
def test_a_uri_without_a_secret_is_shown_and_pickled_whole(uri):
    assert masked(uri) == uri and uri.encode() in pickle.dumps(Store(uri))


@pytest.mark.parametrize(
    "text",
    [
        'could not translate host name "second@db"',
        "invalid literal for int() with base 10: 'first'",
        "Invalid header value b'Bearer from-the-environment\\n'",
        "Max retries exceeded with url: /bucket/a.ckpt?X-Amz-Signature=presigned (Caused by",
        "403 for url: https://other:elsewhere@bucket.invalid/a.ckpt",
    ],
)
def test_pieces_of_secrets_in_other_libraries_messages(text, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "from-the-environment\n")
    shown = redact(text, "postgresql://me:first@second@db/x")
    assert not any(word in shown for word in ("first", "second", "environment", "presigned", "elsewhere"))
    assert shown[:15] == text[:15]


def test_a_token_in_the_path_is_shown_nowhere_and_still_reaches_the_store(host, monkeypatch):
    uri = f"http://{host}/team/MADEUPMADEUPMADEUP/"
    logger = mlflow_logger("e", tracking_uri=uri, tags={"store": uri})
    assert str(logger.run.store) == f"http://{host}/team/***/"
    assert pickle.loads(pickle.dumps(logger))._tracking_uri == uri
    output, _ = perfkit("compare", "x", "--tracking-uri", uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(Exception) as mlflows:
        logger.experiment.search_experiments()
    assert "cannot be read" in output
    assert not leaks(output, logger.run.header, vars(logger), traceback.format_exception(mlflows.value))
    assert redact_value(data := "https://data.invalid/a-long-name-of-a-data-set", uri) == data


def test_parameters_lose_only_their_secrets(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "MADEUP-too")
    uri = "https://MADEUP@host"
    for value in (f"--tracking-uri {uri}", "MADEUP-too", "{'data': 'mysql://me:MADEUP/x@db/x'}"):
        assert not leaks(redact_value(value, uri))
    for value in (
        "abfss://data@account/x",
        "hf://datasets/x@main",
        "http://host:80/a@b",
        "a?key=1",
        "me:x@y",
    ):
        assert redact_value(value, uri) == value


def test_a_database_that_refuses_the_login_is_no_outage():
    error = OSError('FATAL: password authentication failed for user "me"')
    assert "The login was refused" in diagnose(error).remedy
    assert not diagnose(OSError("connection refused")).remedy


def test_a_pickle_gets_its_login_from_the_spawning_process_or_the_environment(monkeypatch):
    store = Store("http://me:MADEUP@host")
    kept = pickle.dumps(store)
    with monkeypatch.context() as spawning:
        spawning.setattr(multiprocessing.context._tls, "spawning_popen", object(), raising=False)
        sent = pickle.dumps(store)
    monkeypatch.setattr(stores, "_PICKLED", {})  # as in another process
    assert (pickle.loads(sent), pickle.loads(kept)) == (store, Store("http://host"))
    for named, found in [("http://me:new@host", "http://me:new@host"), ("http://me:x@other", "http://host")]:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", named)
        assert pickle.loads(kept).uri == found


def test_a_login_is_never_lent_to_another_store():
    first, second = (Store(f"mssql+pyodbc:///?odbc_connect=SERVER%3D{name}") for name in "ab")
    assert not first.is_same_as(second) and not Store("http://me:x@a").is_same_as(Store("http://me:x@b"))
    withheld = spooled(first.uri, "e")
    withheld.folder.chmod(0o755)
    withheld.write_header(withheld.read_header())
    assert first.is_same_as(withheld.store())
    with pytest.raises(PerfkitError, match="Set MLFLOW_TRACKING_URI"):
        withheld.store().client()


def test_a_spool_that_others_can_read_gets_no_secret(uri):
    spool = spooled(uri, "e")
    assert spool.store().uri == uri and spool.folder.stat().st_mode & 0o777 == 0o700
    spool.folder.chmod(0o755)  # as on a mount that ignores modes
    spool.write_header(spool.read_header())
    assert not leaks((spool.folder / "header.json").read_text()) and Store(uri).is_same_as(spool.store())


@pytest.mark.slow
def test_a_writer_shows_the_secret_in_no_warning_command_line_or_open_file(host):
    run = TrackedRun("e", store=Store(f"http://me:MADEUP/MADEUP@{host}"))
    run.identity.maker = 0  # as in a spawned trainer, which leaves a note of the run that it continues
    run.continue_run("earlier", None)
    with pytest.warns(PerfkitWarning, match="percent-encode") as caught:
        run.log_metrics({"x": 1})
        command = psutil.Process(run._supervisor.writer._process.pid).cmdline()
        run.close()
    (spool,) = spools()
    outside = [path for path in Path().rglob("*") if spool.folder not in path.parents]
    texts = [path.read_text() for path in outside if path.is_file()]
    assert any("earlier" in text for text in texts)
    assert not leaks(command, texts, [str(warning.message) for warning in caught])
