import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import expect, sync_playwright

from attn_jax.viz import Attention, AttentionMap

TOKENS = ["</script><script>alert(1)", "$x$", "<img src=//a>", "我", "{{script}}"]
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


def random_map(layers, heads, queries, keys):
    logits = 2 * np.random.default_rng(len(keys)).normal(
        size=(layers, heads, len(queries), len(keys))
    )
    return AttentionMap(jax.nn.softmax(logits), queries, keys)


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

        def open_page(text):
            (tmp_path / "page.html").write_text(text, encoding="utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield open_page
        assert events == []


def shown(page, side):
    return page.locator(f"#{side} li").evaluate_all(
        "rows => rows.map(row => Number(row.dataset.weight))"
    )


def test_hovering_tabbing_and_choosing_show_the_arrays(show):
    cross, encoder = random_map(3, 4, ["a", "b"], TOKENS), random_map(2, 4, TOKENS, TOKENS)
    page = show(Attention(cross=cross, encoder=encoder).to_html())
    expect(page.locator("#keys .token")).to_have_text(TOKENS)
    picture = "document.getElementById('lines').toDataURL()"
    before = page.evaluate(picture)
    page.locator("#queries li").nth(1).hover()
    assert_allclose(shown(page, "keys"), cross.weights[0, :, 1].mean(0), atol=1e-4)
    assert page.evaluate(picture) != before

    page.select_option("#layer", "2")
    page.locator("#heads button").nth(0).click()
    page.locator("#queries li").nth(1).focus()
    page.keyboard.press("Tab")
    assert_allclose(shown(page, "queries"), cross.weights[2, 1:, :, 0].mean(0), atol=1e-4)

    page.select_option("#kind", "encoder")
    page.get_by_label("layer 0, head 3").click()
    page.locator("#queries li").nth(4).hover()
    expect(page.locator("#keys .weight")).to_have_text(
        [f"{weight:.3f}" for weight in encoder.weights[0, 3, 4]]
    )

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.click("#theme")
    assert page.evaluate(background) != light


def test_a_large_page_is_small_and_works_inside_a_notebooks_frame(show):
    tokens = [f"t{n}" for n in range(128)]
    found = Attention(encoder=random_map(12, 12, tokens, tokens))
    assert len(found.to_html().encode()) < 8e6
    frame = show(found._repr_html_()).frame_locator("iframe")
    frame.locator("#queries li").nth(7).hover()
    assert_allclose(shown(frame, "keys"), found.encoder.weights[0, :, 7].mean(0), atol=1e-4)
