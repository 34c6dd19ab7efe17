"""The page in Chromium. Any console error or breach of the security policy fails a test."""

import os
import re

import numpy as np
import pytest
from playwright.sync_api import expect
from support import assert_same
from support.page import button, card, run_calls, take
from support.proxies import nginx
from support.servers import RECOMMENDER, Server

MARKUP = "<img src=x onerror=alert(1)></script>"
NAMES = [MARKUP, 'it\'s "$(touch ran)" `a` \\ %2F ?x=1&y#z+{1,2}', "..", "a/../b//", "two\nlines\n"]
NAMES += ["\u202egnp.exe 😀", "__proto__"]


def test_from_the_models_to_a_variable_with_nothing_from_outside(page, server, tmp_path):
    with server.client() as client:
        model = client.model("recommender")
        model.set_label("stable", revision=1)
        table = model.read("embedding")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(server.url)
    assert "recommender" in [model.name for model in run_calls(page, tmp_path)[1]["models"]]

    page.get_by_role("link", name="recommender").click()
    expect(card(page, "Versions")).to_contain_text("stable · revision 1")
    expect(card(page, "Signatures")).to_contain_text("item int64[?]")
    assert "serving_default" in run_calls(page, tmp_path)[1]["snapshot"].signatures

    row = page.get_by_role("treeitem", name="embedding")
    expect(row.locator("span")).to_have_text(
        ["embedding", "62.5 KiB", "float32[1000, 16]", "weight"]
    )
    row.click()
    shown = card(page, "Statistics").locator("dd")
    expect(shown.nth(3)).to_have_text("16,000")
    figures = [float(text.replace("…", "")) for text in shown.all_text_contents()[:3]]
    assert figures == pytest.approx([table.min(), table.mean(), table.max()], rel=1e-3)

    button(page, "Next row page").click()
    expect(page.get_by_label("First row")).to_have_value("12")
    page.reload()
    expect(page.get_by_label("First row")).to_have_value("12")
    cells = card(page, "Values").locator("td").evaluate_all("all => all.map(td => td.title)")
    assert_same(np.float32(cells).reshape(12, 8), table[12:24, :8])
    (values, summary, grid), names = run_calls(page, tmp_path)
    assert_same(np.float32(values["value"]), names["values"])
    assert_same(names["values"], table[12:24, :8])
    assert (summary["mean"], grid["max"]) == (names["summary"].mean, names["grid"].max.tolist())
    assert page.locator(".bin").count() == len(summary["histogram"]["counts"])

    page.go_back()
    expect(card(page, "Signatures")).to_be_visible()
    assert [url for url in asked if not url.startswith(server.url)] == []


def test_the_policy_stops_markup_and_inline_scripts(page, server, complaints):
    page.goto(server.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("markup => { document.body.innerHTML = markup }", MARKUP)
    with pytest.raises(Exception, match="TrustedScript"):
        page.add_script_tag(content="alert(1)")
    page.wait_for_load_state()
    assert any("Trusted" in text for text in complaints)
    take(complaints, "Trusted")
    assert server.request("GET", "/static/..%2F_app.py").status == 404


def test_odd_names_and_messages_stay_text_and_their_calls_run(page, model, visit, tmp_path):
    model.add_version({name: np.full(3, i, np.int32) for i, name in enumerate(NAMES)})
    with model.transaction(message=MARKUP) as transaction:
        for name in NAMES:
            transaction.add(name, 10, slice="2:")
    visit(model, view="diff")
    expect(page.locator(".lead")).to_have_text(MARKUP)
    expect(page.locator(".revisions .message").first).to_have_text(MARKUP)
    links = card(page, "Changes").locator("a.name")
    expect(links).to_contain_text([MARKUP, r"two\u{a}lines\u{a}", r"\u{202e}gnp.exe"])
    addresses = dict(zip(sorted(NAMES), links.evaluate_all("a => a.map(a => a.href)"), strict=True))
    assert len(run_calls(page, tmp_path)[1]["changes"].changed) == len(NAMES)

    for i, name in enumerate(NAMES):
        page.goto(addresses[name])
        expect(card(page, "Values").locator("td")).to_have_text([str(i), str(i), str(i + 10)])
        expect(card(page, "Statistics").locator("dd").nth(2)).to_have_text(str(i + 10))
        answers, names = run_calls(page, tmp_path)
        assert [answer.get("variables", [answer])[0]["name"] for answer in answers] == [name] * 3
        assert names["values"].tolist() == [i, i, i + 10]
        expect(page.locator("img")).to_have_count(1)  # The logo.
    assert not os.listdir(tmp_path)


def test_values_of_every_kind_are_shown_exactly(page, model, visit):
    cases = {
        "step": (np.int64(2**62 + 1), ["4611686018427387905"]),
        "wide": (np.uint64([2**64 - 1, 0]), ["18446744073709551615", "0"]),
        "flags": (np.array([True, False]), ["true", "false"]),
        "waves": (np.complex64([1 + 2j, 3 - 0.5j]), ["1+2j", "3-0.5j"]),
        "large": (np.float32([123456792, 123456.79]), ["123456792", "123456.79"]),
        "near": (np.float32([1, 1.000011, 1.000012]), ["1", "1.000011", "1.000012"]),
        "cut": (np.float32([2 / 3, -2e-9 / 3]), ["0.66666…", "-6.6666…e-10"]),
        "tiny": (np.array([-0.0, 1e-300, 1.5e300]), ["-0", "1e-300", "1.5e+300"]),
        "words": (np.array([MARKUP.encode(), b"\xff"], object), [f'"{MARKUP}"', "base64 /w=="]),
        "lost": (np.float16([np.nan, -np.inf]), ["NaN", "-Infinity"]),
        "empty": (np.zeros((0, 2, 3), np.float32), ["It has no elements."]),
    }
    model.add_version({name: value for name, (value, _) in cases.items()})
    for name, (_, texts) in cases.items():
        visit(model, variable=name)
        expect(card(page, "Values").locator("td, p")).to_have_text(texts)
        expect(page.locator(".pending, .problem")).to_have_count(0)


def test_close_values_and_magnitudes_are_not_misread(page, model, visit):
    near = np.float32([1, 1.00001, 1.00002])
    model.add_version({"near": near, "waves": np.complex64([3 + 4j, 1])})
    visit(model, variable="near")
    shown = card(page, "Statistics").locator("dd")
    expect(shown).to_have_text(["1", "1.00001", "1.00002", "3", "0"])
    assert len(set(page.locator(".axis span").all_text_contents())) == 5
    visit(model, variable="waves")
    expect(card(page, "Statistics")).to_contain_text("Maximum magnitude5")
    expect(card(page, "Heat map")).to_contain_text("magnitudes")


def test_long_values_can_be_read_whole(page, model, visit):
    long = "start " + "x" * 3000 + " end"
    model.add_version({"words": np.array([long.encode()], object), "third": np.float64([1 / 3])})
    visit(model, variable="words")
    cell = card(page, "Values").locator("td")
    expect(cell).to_have_text(re.compile('^"start x+…x+ end"$'))
    button(page, "Full").click()
    expect(cell).to_have_text(f'"{long}"')
    assert cell.evaluate("td => td.scrollWidth <= td.clientWidth")
    visit(model, variable="third")
    expect(cell).to_have_text(repr(1 / 3))


def test_a_phone_shows_the_models_name_and_does_not_scroll_sideways(page, model, visit):
    model.add_version({"table": np.full((20, 20), 1 / 3, np.float32)})
    model.add("table", 1, indices=[3])
    page.set_viewport_size({"width": 360, "height": 700})
    for fields, last in [({"variable": "table"}, "canvas"), ({"view": "diff"}, ".rows code")]:
        visit(model, **fields)
        expect(page.locator(last).first).to_be_visible()
        expect(page.get_by_role("link", name=model.name)).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_20_000_variables_by_keyboard_with_few_elements(page, model, visit):
    model.add_version({f"block_{i // 100}/w_{i % 100}": np.int32(i) for i in range(20_000)})
    visit(model)
    rows, cursor = page.get_by_role("treeitem"), page.locator(".row.cursor .name")
    expect(rows.nth(2)).to_contain_text("block_2/")

    page.keyboard.press("/")
    page.keyboard.type("w_")
    expect(page.locator("#variables .bar")).to_contain_text("20,000 of 20,000")
    for key in ("ArrowDown", "End", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".scalar")).to_have_text("19998")
    assert rows.count() < 50

    page.keyboard.press("/")
    page.keyboard.type("W_42 block_77/ int32\n")
    expect(page.locator(".scalar")).to_have_text("7742")

    for key in ("/", "Backspace", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(cursor).to_have_text("w_0")
    for key in ("ArrowLeft", "ArrowLeft", "ArrowDown"):
        page.keyboard.press(key)
    expect(cursor).to_have_text("block_2/")

    page.get_by_role("link", name="import").press("Enter")
    button(page, "Show more").press("Enter")
    expect(card(page, "Changes").get_by_role("link")).to_have_count(200)


def test_a_commit_shows_live_and_leaves_the_typing_alone(page, model, visit):
    model.add_version({"table": np.zeros((100, 2), np.float32)})
    visit(model, variable="table")
    page.get_by_label("First row").fill("5")

    with model.transaction(message="warmer") as transaction:
        transaction.assign("table", 7, indices=[0, 50])
        transaction.create("fresh", np.int8(1))

    expect(page.locator(".revisions .message")).to_have_text(["warmer", "import"])
    expect(page.get_by_role("treeitem", name="fresh")).to_be_visible()
    expect(card(page, "Statistics").locator("dd").nth(2)).to_have_text("7")
    expect(card(page, "Values").locator("td").first).to_have_text("7")
    page.keyboard.type("0\n")
    expect(card(page, "Values").get_by_role("rowheader").first).to_have_text("50")

    model.destroy("table")
    expect(page.get_by_role("alert")).to_have_text("Revision 3 has no variable named table.")


def test_older_history_comes_on_request(page, model, visit):
    model.add_version()
    for _ in range(60):
        model.commit([])
    visit(model)
    expect(page.locator(".revisions a")).to_have_count(50)
    button(page, "Show older").click()
    expect(page.locator(".revisions a")).to_have_count(61)
    expect(button(page, "Show older")).to_have_count(0)


def test_a_large_variable_is_never_downloaded_and_is_reduced_anew_on_request(page, model, visit):
    model.add_version()
    model.create("table", dtype="int8", shape=[1 << 15, 1 << 10])
    answers = []
    page.on("response", lambda response: answers.append(response))
    visit(model, variable="table")
    largest = card(page, "Statistics").locator("dd").nth(2)
    expect(largest).to_have_text("0")
    expect(page.locator("canvas")).to_be_visible()
    assert sum(int(answer.headers["content-length"]) for answer in answers) < 1 << 20

    model.assign("table", 9, indices=[0])
    expect(card(page, "Values").locator("td").first).to_have_text("9")
    assert sum("/statistics/" in answer.url for answer in answers) == 1
    button(page, "Refresh").click()
    expect(largest).to_have_text("9")


def test_it_asks_for_a_token_and_outlives_its_server(page, complaints, tmp_path, monkeypatch):
    env = {"VARHOUSE_READ_TOKEN": "reader", "VARHOUSE_WRITE_TOKEN": "writer"}

    def answer(prompt, token):
        expect(page.get_by_role("dialog", name="Access token")).to_contain_text(prompt)
        page.keyboard.type(f"{token}\n")

    with Server(tmp_path, f"m={RECOMMENDER}", env=env) as server, server.client("writer") as client:
        client.model("m").add("head/bias", 1)
        page.goto(f"{server.url}/#model=m&revision=1")
        button(page, "Cancel").click()
        expect(page.get_by_role("alert")).to_contain_text("needs the read role")
        button(page, "Token").click()
        answer("until this tab closes", "mistyped")
        answer("the token is unknown", "reader")
        expect(card(page, "Signatures")).to_be_visible()
        page.reload()
        monkeypatch.setenv("VARHOUSE_TOKEN", "reader")
        assert run_calls(page, tmp_path)[1]["snapshot"].revision == 1
        assert "reader" not in page.content() + page.url

        button(page, "Revert to 1…").click()
        button(page, "Revert").click()
        answer("needs the write role", "wrier")
        expect(page.get_by_role("dialog", name="Access token")).to_contain_text("is unknown")
        page.keyboard.press("Escape")
        client.model("m").add("head/bias", 1)
        expect(page.locator(".revisions li")).to_have_count(3)  # It still reads, with no prompt.
        button(page, "Revert").click()
        answer("needs the write role", "writer")
        button(page, "Revert anyway").click()
        expect(page.locator(".lead")).to_have_text("revert to revision 1")

        server.kill()
        expect(page.get_by_role("status")).to_have_text("Reconnecting")
        server.start()
        client.model("m").add("head/bias", 1)
        expect(page.locator(".revisions li")).to_have_count(5)
        expect(page.get_by_role("status")).to_have_text("Live")
    page.close()
    take(complaints, "status of 40[139]|ERR_(CONNECTION|EMPTY)")


def test_a_wrong_address_says_what_is_wrong(page, model, visit, complaints):
    visit(model)
    expect(page.get_by_role("alert")).to_have_text(f"There is no model named {model.name}.")
    model.add_version({"x": np.float32(1)})
    expect(card(page, "Signatures")).to_contain_text("none")
    visit(model, version=9)
    expect(page.get_by_role("alert")).to_contain_text("no version 9")
    visit(model, revision=9)
    expect(page.get_by_role("alert")).to_contain_text("has no revision 9")
    page.get_by_role("link", name="Go to the newest revision").click()
    expect(card(page, "Summary")).to_be_visible()
    take(complaints, "status of 400")


def test_the_theme_is_the_systems_until_one_is_chosen(page, server):
    light, dark, body = "rgb(245, 246, 248)", "rgb(16, 19, 24)", page.locator("body")
    page.goto(server.url)
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    button(page, "Light").click()
    page.reload()
    expect(body).to_have_css("background-color", light)


def test_the_page_and_the_manual_work_under_a_proxys_prefix(page, server, model, tmp_path):
    model.add_version({"a/b": np.int32([111]), "a//b": np.int32([222])})
    directives = (
        f"location /house/ {{ proxy_pass {server.url}/; proxy_set_header Host $http_host; }}"
    )
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with nginx(tmp_path, directives) as url:
        page.goto(f"{url}/house/#model={model.name}&variable=a%2F%2Fb")
        expect(page.get_by_role("cell", name="222").first).to_be_visible()
        expect(page.get_by_text("111", exact=True)).to_have_count(0)

        page.get_by_role("link", name="API", exact=True).click()
        page.get_by_text("Whether the process answers").first.click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/house/**/live") as answer:
            page.get_by_role("button", name="Execute").click()
        assert answer.value.json() == {"live": True}
    assert all(address.startswith((f"{url}/house/", "data:")) for address in asked)
