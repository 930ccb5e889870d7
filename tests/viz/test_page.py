import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import expect

import attn_jax as aj
from attn_jax.viz import Attention, AttentionMap

TOKENS = ["</script><script>alert(1)", "$x$", "<img src=//a>", "我", "{{script}}"]
PARAGRAPH = [f"w{n}" for n in range(130)]
COMPOUND = "Rindfleischetikettierungsüberwachungsaufgabenübertragungsgesetz"


def random_map(layers, heads, queries, keys):
    logits = 2 * np.random.default_rng(len(keys)).normal(
        size=(layers, heads, len(queries), len(keys))
    )
    return AttentionMap(jax.nn.softmax(logits), queries, keys)


def shown(page, side):
    return page.locator(f"#{side} li").evaluate_all(
        "rows => rows.map(row => Number(row.dataset.weight))"
    )


def chosen(page):
    expect(page.locator("#queries li").first).to_be_visible()
    heads = page.locator("#heads [aria-pressed=true]").all_inner_texts()
    return page.input_value("#kind"), int(page.input_value("#layer")), list(map(int, heads))


def is_uncovered(element):
    return element.evaluate("""element => {
        const { x, y, width, height } = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


@pytest.fixture(scope="module")
def paragraph():
    output = [f"o{n}" for n in range(100)]
    return Attention(
        cross=random_map(2, 4, output, PARAGRAPH),
        encoder=random_map(3, 4, PARAGRAPH, PARAGRAPH),
        decoder=random_map(2, 4, output, ["<s>", *output[:-1]]),
    )


def test_hovering_tabbing_and_choosing_show_the_arrays(show):
    cross, encoder = random_map(3, 4, ["a", "b"], TOKENS), random_map(2, 4, TOKENS, TOKENS)
    page = show(Attention(cross=cross, encoder=encoder).to_html())
    expect(page.locator("#keys .token")).to_have_text(TOKENS)
    picture = "document.getElementById('lines').innerHTML"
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


@pytest.mark.long
def test_a_large_page_is_small_and_works_inside_a_notebooks_frame(show):
    tokens = [f"t{n}" for n in range(128)]
    found = Attention(encoder=random_map(12, 12, tokens, tokens))
    assert len(found.to_html().encode()) < 8e6
    frame = show(found._repr_html_()).frame_locator("iframe")
    frame.locator("#queries li").nth(7).hover()
    assert_allclose(shown(frame, "keys"), found.encoder.weights[0, :, 7].mean(0), atol=1e-4)


@pytest.mark.parametrize("width", [400, 1400])
def test_a_pinned_token_outlasts_scrolling_and_leads_to_its_strongest_link(show, paragraph, width):
    page, expected = show(paragraph.to_html(), width), paragraph.cross.weights[0, :, 3].mean(0)
    page.locator("#queries li").nth(3).click()
    page.locator("#keys li").last.hover()
    assert_allclose(shown(page, "keys"), expected, atol=1e-4)
    assert all(is_uncovered(page.locator(part)) for part in ("#layer", "#keys-heading", "#unpin"))

    own, strongest, *_ = page.locator("#strongest button").all()
    strongest.click()
    expect(key := page.locator("#keys li").nth(int(expected.argmax()))).to_be_focused()
    assert is_uncovered(key)
    own.click()
    assert is_uncovered(page.locator("#queries li").nth(3))
    page.click("#unpin")
    page.locator("#queries li").nth(5).hover()
    assert_allclose(shown(page, "keys"), paragraph.cross.weights[0, :, 5].mean(0), atol=1e-4)


def test_pointing_never_draws_the_whole_picture_again(show, paragraph):
    page = show(paragraph.to_html())
    expect(page.locator("#resting line").first).to_be_attached()
    starts = page.locator("#resting line").evaluate_all("all => all.map(l => l.y1.baseVal.value)")
    assert len(starts) <= 600
    assert len(set(starts)) == 100  # no query is crowded out
    page.evaluate("""() => {
        window.changes = 0;
        new MutationObserver((found) => (window.changes += found.length))
            .observe(document.getElementById("resting"), { childList: true });
    }""")
    for row in range(3):
        page.locator("#queries li").nth(row).hover()
        weights = paragraph.cross.weights[0, :, row]
        assert page.locator("#active line").count() == pytest.approx((weights >= 0.01).sum(), abs=1)
        page.locator("h1").hover()
    assert page.evaluate("window.changes") == 0


@pytest.mark.parametrize("width", [320, 400, 1400])
def test_long_words_are_whole_and_their_lines_meet_them_at_any_width(show, width):
    tokens = ["Das", COMPOUND, "gilt"]
    found = Attention(encoder=AttentionMap(np.tile(np.eye(3), (2, 16, 1, 1)), tokens, tokens))
    page = show(found.to_html(), 700)
    page.locator("#queries li").nth(2).click()
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, .token").evaluate_all(overflowing) == 0
    row, line = (page.locator(part).last.bounding_box() for part in ("#keys li", "#active line"))
    assert line["y"] + line["height"] / 2 == pytest.approx(row["y"] + row["height"] / 2, abs=1.5)
    if width < 1400:
        page.click("summary")
    page.get_by_label("layer 1, head 15").click()
    assert chosen(page) == ("encoder", 1, [15])
    assert page.locator("html").evaluate_all(overflowing) == 0


def test_the_page_names_its_model_texts_and_columns_as_text(show):
    cross, encoder = random_map(1, 1, ["a"], ["b", "\n"]), random_map(1, 1, TOKENS, TOKENS)
    found = Attention(
        cross=cross,
        encoder=encoder,
        text=(TOKENS[0], TOKENS[4]),
        output="&lt;",
        model_name=TOKENS[2],
    )
    page = show(found.to_html())
    expect(page.locator("h1")).to_have_text(f"Attention in {TOKENS[2]}")
    expect(page.locator("dd")).to_have_text([TOKENS[0], TOKENS[4], "&lt;"])
    assert TOKENS[2] in page.title()
    expect(page.locator("#keys .token")).to_have_text(["b", r"\n"])
    expect(page.locator("h2")).to_have_text(["Queries output tokens", "Keys input tokens"])
    page.select_option("#kind", "encoder")
    expect(page.locator("h2")).to_have_text(["Queries input tokens", "Keys input tokens"])
    page.locator("#queries li").nth(2).click()
    expect(page.locator("#strongest button").first).to_have_text(TOKENS[2])


def test_another_kind_keeps_the_layer_the_heads_and_the_pin(show, paragraph):
    page = show(paragraph.to_html())
    page.select_option("#kind", "encoder")
    page.get_by_label("layer 2, head 1").click()
    page.locator("#queries li").nth(7).click()
    page.select_option("#kind", "cross")
    assert chosen(page) == ("cross", 1, [1])
    assert_allclose(shown(page, "queries"), paragraph.cross.weights[1, 1, :, 7], atol=1e-4)
    page.select_option("#kind", "decoder")  # which does not have that token
    expect(page.locator("[aria-selected=true]")).to_have_count(0)
    page.select_option("#kind", "encoder")
    assert chosen(page) == ("encoder", 2, [1])


def test_the_keyboard_reaches_everything_in_a_few_stops(show, paragraph):
    page = show(paragraph.to_html())
    expect(page.locator("#overview canvas")).to_have_count(8)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press(*["Tab"] * 6, "Shift+Enter")
    assert chosen(page) == ("cross", 0, [2])
    press(*["Tab"] * 6, "ArrowDown", "ArrowRight", "ArrowRight", "Enter")
    assert chosen(page) == ("cross", 1, [1])
    press("Tab", "End", "PageUp", "PageUp", "PageUp", "ArrowUp", "Enter", "ArrowRight", "ArrowDown")
    expect(page.locator("#keys li").nth(54)).to_be_focused()
    assert is_uncovered(page.locator("#keys li").nth(54))
    assert_allclose(shown(page, "keys"), paragraph.cross.weights[1, 1, 53], atol=1e-4)
    press("Tab")
    expect(page.locator("#unpin")).to_be_focused()
    press("Escape")
    expect(page.locator("#queries li").nth(53)).to_be_focused()
    expect(page.locator("[aria-selected=true]")).to_have_count(0)


def test_with_no_head_chosen_the_page_says_so(show):
    page = show(Attention(encoder=random_map(1, 1, TOKENS, TOKENS)).to_html())
    page.click("#heads button")
    page.locator("#queries li").first.hover()
    expect(page.locator("#strongest")).to_contain_text("choose a head")
    expect(page.locator("#lines line")).to_have_count(0)


def test_the_command_opens_the_page_on_the_given_head(show, command, tiny_run, tmp_path):
    out = tmp_path / "out.html"
    arguments = ["attention", tiny_run, "A dog sleeps.", "--target", "Ein Hund.", "--out", out]
    assert "no layer 5" in command(*arguments, "--layer", 5, status=2)[1]
    command(*arguments, "--words", "--kind", "decoder", "--head", 1)
    page = show(text := out.read_text(encoding="utf-8"))
    assert chosen(page) == ("decoder", 0, [1])
    expect(page.locator("h1")).to_have_text("Attention in tiny-run")
    expect(page.locator("dd")).to_have_text(["A dog sleeps.", "Ein Hund."])
    assert str(tiny_run.parent) not in text


def test_the_page_opens_on_what_a_plot_would_show(show, paragraph):
    assert chosen(show(paragraph.to_html(kind="encoder", layer=-1))) == ("encoder", 2, [0, 1, 2, 3])
    with pytest.raises(aj.UserError, match="no cross attention"):
        Attention(encoder=paragraph.encoder).to_html(kind="cross")


def captions(page):
    return page.locator("#overview small").all_inner_texts()


def test_heads_can_be_ranked_and_the_first_token_left_out_and_a_pair_is_marked(show):
    sunk = [[[1, 0, 0]] * 2 + [last] for last in ([0.9, 0.1, 0], [0.3, 0.1, 0.6], [0.2, 0.8, 0])]
    scores = {"induction": np.array([[0.1, 0.9, 0.5]])}
    found = AttentionMap([sunk], TOKENS[:3], TOKENS[:3], second_text=(2, 1), scores=scores)
    page = show(Attention(decoder=found, segments=("<i>asked", "context")).to_html(head=0))
    expect(page.locator("#queries li").nth(2)).to_have_attribute("data-segment", "context")
    marks = page.locator("#keys li").evaluate_all("rows => rows.map(row => row.dataset.segment)")
    assert marks == ["<i>asked", "context", None]

    page.select_option("#order", "induction")
    assert captions(page) == ["0.1: 0.90", "0.2: 0.50", "0.0: 0.10"]
    page.select_option("#order", "the pinned token")
    page.locator("#queries li").nth(2).click()
    assert captions(page)[0] == f"0.0: 0.90\n{TOKENS[0]}"
    share = "row => row.style.getPropertyValue('--share')"
    assert page.locator("#keys li").nth(1).evaluate(share) == "10.0%"

    page.check("#without-first")
    assert captions(page) == [
        f"0.2: 0.80\n{TOKENS[1]}",
        f"0.0: 0.10\n{TOKENS[1]}",
        f"0.1: 0.60\n{TOKENS[2]}",
    ]
    assert page.locator("#keys li").nth(1).evaluate(share) == "100.0%"
    assert_allclose(shown(page, "keys"), [0.9, 0.1, 0], atol=1e-4)
    page.locator("#overview button").nth(0).click()
    assert chosen(page) == ("decoder", 0, [2])


def test_negative_weights_keep_their_sign_and_dependence_is_named(show):
    found = AttentionMap([[[[1.5, -0.5]]], [[[0.5, 0.5]]]], ["a"], ["b", "c"], dependence=[1])
    page = show(Attention(encoder=found).to_html())
    page.locator("#queries li").hover()
    assert_allclose(shown(page, "keys"), [1.5, -0.5], atol=1e-4)
    assert page.locator("#active [style*=negative]").count() == 1
    assert page.inner_text("#about") == "Negative weights are red."
    page.select_option("#layer", "1")
    assert "how much each output depends on each input" in page.inner_text("#about")
    assert found.plot(layer=1, head=0).axes[1].get_ylabel() == "dependence on the input"
