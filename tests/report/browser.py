"""Headless Chromium that reaches one server on loopback, and nothing else."""

import contextlib
import shutil
import subprocess
from importlib.util import find_spec

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def why_no_browser():
    if not CHROMIUM:
        return "needs chromium on PATH"
    if subprocess.run([CHROMIUM, "--version"], capture_output=True).returncode:
        return f"{CHROMIUM} does not start"
    return None if find_spec("playwright") else "needs the Python package playwright"


@contextlib.contextmanager
def browser_page(address, width=1440, height=1000):
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        context = browser.new_context(
            base_url=address, viewport={"width": width, "height": height}, service_workers="block"
        )
        context.route(lambda url: not url.startswith((f"{address}/", "blob:")), lambda route: route.abort())
        context.route("**/mlflow/assistant/**", lambda route: route.abort())
        # As for a user who has closed MLflow's assistant, whose panel takes a quarter of the window.
        context.add_init_script(
            "if (top === self) localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = 'true'"
        )
        context.set_default_timeout(90_000)
        yield context.new_page()
