"""Headless Chromium: the one that CHROMIUM names, or the one on the path, or else Playwright's own."""

import os
import shutil

import pytest

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


@pytest.fixture(scope="session")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="run `make test-browser`")
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a drawing, or some HTML, from a file. Any console message, error, dialog or request fails the test."""
    problems, contexts = [], []

    def show(drawing, phone=False, **options):
        path = tmp_path / f"page{len(contexts)}.html"
        if isinstance(drawing, str):
            path.write_text(drawing, encoding="utf-8")
        else:
            drawing.save(path)
        contexts.append(browser.new_context(viewport=PHONE if phone else DESKTOP, offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(10_000)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda x: x.url == path.as_uri() or x.url.startswith("data:") or problems.append(x.url))
        page.goto(path.as_uri())
        return page

    yield show
    for context in contexts:
        context.close()
    assert not problems
