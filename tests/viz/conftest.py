import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    f"--disable-{what}" for what in ("quic", "background-networking", "component-update", "sync")
]


@pytest.fixture
def show(tmp_path):
    """Opens a page. It must make no request, and log nothing."""
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        page, events = (
            playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(),
            [],
        )
        page.on(
            "request", lambda request: request.url.startswith("file:") or events.append(request)
        )
        for name in ("console", "pageerror", "dialog"):
            page.on(name, lambda event: events.append(str(event)))

        def open_page(text, width=1400):
            page.set_viewport_size({"width": width, "height": 800})
            (tmp_path / "page.html").write_text(text, encoding="utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield open_page
        assert events == []
