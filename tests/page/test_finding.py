"""The page leads to a NaN, to the rows that changed, and to a variable by its name."""

import ml_dtypes
import numpy as np
from playwright.sync_api import expect
from support.page import button, card


def chosen(page):
    return card(page, "Values").locator("td").first


def test_the_count_and_all_of_the_ring_lead_to_one_nan_among_millions(page, model, visit):
    model.add_version()
    model.create("table", dtype="float16", shape=[500_000, 64])
    model.assign("table", np.nan, slice="313377,41")
    visit(model, variable="table")

    card(page, "Statistics").get_by_role("link", name="1 at [313377, 41]").click()
    expect(chosen(page)).to_have_text("NaN")
    assert page.url.endswith("at=313377,41")

    for x, y in [(9, 9), (1, 9), (9, 17), (15, 3)]:
        visit(model, variable="table", at="0,0")
        expect(chosen(page)).to_have_text("0")
        page.locator(".ring").click(position={"x": x - 2, "y": y - 2})  # Less its border.
        expect(chosen(page)).to_have_text("NaN")
        assert page.url.endswith("at=313377,41")


def test_a_key_goes_round_the_non_finite_values_at_any_rank(page, model, visit):
    value = np.ones((3, 100, 20), ml_dtypes.bfloat16)
    value[0, 0, 0], value[2, 40, 2], value[2, 41, 13] = np.inf, -np.inf, np.nan
    model.add_version({"kernel": value, "fine": np.ones(5)})
    visit(model, variable="kernel")
    expect(card(page, "Statistics")).to_contain_text("3 from [0, 0, 0]")
    # Row 241 of 300 is in row 80 of the cells.
    pixels = "canvas => [...canvas.getContext('2d').getImageData(12, 80, 2, 1).data]"
    assert page.locator("canvas").evaluate(pixels) == [232, 119, 46, 255, 255, 0, 208, 255]

    for keys, at, text in [("n", "0,0,0", "Infinity"), ("nn", "2,41,13", "NaN")]:
        page.keyboard.type(keys)
        page.wait_for_url(f"**at={at}")
        expect(chosen(page)).to_have_text(text)
    button(page, "Next non-finite").click()
    expect(card(page, "Values")).to_contain_text("Back to the first, at [0, 0, 0]")

    page.locator(".ring").last.click()  # Its rows have an earlier one, in another block.
    page.wait_for_url("**at=2,41,13")
    expect(page.locator(".readout")).to_contain_text("Rows 240–242, column 13")  # noqa: RUF001
    for key in ("Shift+ArrowUp", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url("**at=2,10,12")

    visit(model, variable="fine")
    expect(chosen(page)).to_have_text("1")
    button(page, "Next non-finite").click()
    expect(card(page, "Values")).to_contain_text("No value is non-finite.")


def test_a_diff_has_the_rows_as_links_with_old_and_new_values(page, model, visit):
    model.add_version({"table": np.full((1000, 64), 0.5, "f4"), "step": np.int64(2**62)})
    with model.transaction() as transaction:
        transaction.add("table", 0.25, indices=[3])
        transaction.assign("table", np.nan, slice="17,41")
        transaction.add("step", 1)
    visit(model, view="diff")

    expect(page.locator(".rows .line")).to_have_text(
        [
            f"{2**62} → {2**62 + 1}",
            "Row 3[0] 0.5 → 0.75[1] 0.5 → 0.75[2] 0.5 → 0.75and 61 more",
            "Row 17[41] 0.5 → NaN",
        ]
    )
    page.get_by_role("link", name="NaN").click()
    expect(chosen(page)).to_have_text("NaN")
    page.go_back()
    page.get_by_role("link", name="Row 3", exact=True).click()
    expect(page.get_by_label("First row")).to_have_value("3")
    page.go_back()
    page.get_by_role("link", name="0.5", exact=True).last.click()
    page.wait_for_url("**revision=1&variable=table&at=17,41")


def test_many_or_wide_rows_come_a_part_at_a_time(page, model, visit):
    model.add_version({"long": np.zeros(500, "i1"), "wide": np.zeros((2, 3, 20_000), "i1")})
    with model.transaction() as transaction:
        transaction.add("long", 1, slice="::2")
        transaction.add("wide", 1, slice="1,0,5")
    visit(model, view="diff")
    long, wide = page.locator(".rows").first, page.locator(".rows").last
    expect(wide).to_have_text("Row 1[0, 5] 0 → 1in its first 16,384 elements")
    expect(long.locator("code")).to_have_count(10)
    button(page, "Show values").click()
    expect(long.locator("code")).to_have_count(20)
    expect(long).to_contain_text("and 220 more rows")


def test_the_closest_name_comes_first_and_long_ones_are_shown_whole(page, model, visit):
    stem = "encoder/transformer_block/multi_head_self_attention/{}/projection_layer/dense/kernel"
    long = [stem.format(part) for part in ("key", "query")]
    names = ["Adam/dense/kernel/m", "Adam/dense/kernel/v", "dense/kernel", *long]
    model.add_version({name: np.int32(i) for i, name in enumerate(names)})
    visit(model)
    page.get_by_label("Search variables").fill("dense/kernel")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("dense/kernel")

    shown = page.locator(".row .name")
    expect(shown).to_have_text(["dense/kernel", *long, *names[:2]])
    is_whole = "e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight"
    assert all(e.evaluate(is_whole) for e in [*shown.all(), *page.locator(".row").all()])
