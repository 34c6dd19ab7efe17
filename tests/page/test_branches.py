"""Branches, merges, authors and events on the page."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support.page import button, card, run_calls, take
from support.servers import InProcess


@pytest.fixture
def canary(model):
    model.add_version({name: np.zeros((50, 2), np.float32) for name in ("head", "base")})
    canary = model.branch("canary")
    canary.add("head", 1, indices=[3])
    model.add("base", 2)
    return canary


def test_a_branch_is_read_compared_and_merged(page, model, canary, visit, tmp_path, complaints):
    visit(model)
    page.get_by_role("link", name="canary · branch").click()
    expect(page.locator("#banner")).to_contain_text("This is the branch canary")
    expect(page.locator(".revisions a:has(.tag) b")).to_have_text(["2"])  # Of 3, 2 and 1.
    page.get_by_role("treeitem", name="head").click()
    expect(card(page, "Statistics").locator("dd").nth(2)).to_have_text("1")
    assert run_calls(page, tmp_path)[1]["values"].any()

    page.get_by_role("link", name="Compare and merge").click()
    expect(card(page, "Changes").locator("a.name")).to_have_text(["head"])
    expect(page.locator(".rows .line")).to_have_text(["Row 3[0] 0 → 1[1] 0 → 1"])
    assert [c.name for c in run_calls(page, tmp_path)[1]["changes"].changed] == ["head"]

    button(page, "Merge…").click()
    canary.add("head", 1, indices=[4])  # Nobody has reviewed this.
    button(page, "Merge").click()
    expect(page.get_by_role("dialog", name="Nothing was merged")).to_be_visible()
    assert not model.read("head").any()
    button(page, "Close").click()
    button(page, "Compare again").click()
    expect(page.locator(".rows .line")).to_have_count(2)

    button(page, "Merge…").click()
    model.add("base", 1)  # The main line may go on.
    button(page, "Merge").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Revision 6")
    assert "branch" not in page.url
    assert np.flatnonzero(model.read("head")[:, 0]).tolist() == [3, 4]
    visit(model, branch="canary", view="merge")
    expect(page.locator("#view")).to_contain_text("It has claimed nothing")
    take(complaints, "status of 409")


def test_a_merge_discards_the_main_lines_changes_only_after_naming_them(
    page, model, canary, visit, complaints
):
    visit(model, branch="canary", view="merge")
    button(page, "Merge…").click()
    model.add("head", 5, indices=[9])
    button(page, "Merge").click()
    button(page, "Close").click()
    button(page, "Compare again").click()
    expect(page.get_by_role("note")).to_contain_text("The main line has changed head")
    assert model.read("head")[9].all()

    button(page, "Merge…").click()
    button(page, "Merge and discard").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Revision 5")
    assert np.flatnonzero(model.read("head")[:, 0]).tolist() == [3]
    take(complaints, "status of 409")


def test_a_revert_on_a_branch_leaves_the_main_line_alone(page, model, canary, visit, complaints):
    canary.add("head", 1)
    visit(model, branch="canary", revision=2)
    button(page, "Revert to 2…").click()
    button(page, "Revert").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Revision 5")
    assert (canary.read("head").sum(), model.revisions()[0].revision) == (2, 3)

    model.remove_label("canary")
    expect(page.get_by_role("alert")).to_contain_text("There is no branch canary")
    take(complaints, "status of 404")


def test_a_label_that_pins_a_branchs_commit_leads_to_it(page, model, canary, visit, complaints):
    model.set_label("tried", revision=2)
    visit(model)
    page.get_by_role("link", name="tried · revision 2").click()
    expect(page.locator("#banner")).to_contain_text("This is the branch canary")
    expect(page.locator("#banner")).to_contain_text("This is revision 2")
    take(complaints, "status of 400")


def test_a_branchs_commit_in_between_is_not_taken_for_an_expired_one(page, model, canary, visit):
    visit(model, branch="canary", revision=3, view="diff")
    expect(card(page, "Changes")).to_contain_text("1 variable, against revision 2")
    expect(page.get_by_role("note")).to_have_count(0)


def test_only_a_branch_can_be_compared_with_the_main_line(server, model, canary):
    answer = server.request("GET", f"/v1/models/{model.name}/diff?against=main")
    assert (answer.status, "found the main line" in answer.json()["error"]) == (400, True)


def test_revisions_and_events_name_their_authors(page, tmp_path):
    tokens = tmp_path / "tokens.toml"
    tokens.write_text('[trainer]\ntoken = "a-test-token"\nrole = "admin"\n')
    with tokens.open("a") as file:
        file.write('[tenant]\ntoken = "a-narrow-token"\nrole = "write"\nlabels = ["b"]\n')
    serving = InProcess.serving(tmp_path / "store", tokens_file=tokens, anonymous="read")
    with serving as server, server.client("a-test-token") as client:
        model = client.model("m")
        model.add_version({"x": np.zeros(2)})
        model.add("x", 1)
        page.goto(f"{server.url}/#model=m")
        expect(page.locator(".revisions .author").first).to_have_text("trainer")
        model.set_label("stable", revision=2)
        latest = card(page, "Events").locator("tbody tr").first.locator("td")
        expect(latest).to_contain_text(["trainer", "set the label stable", "revision 2"])
        page.locator(".revisions a").first.click()
        expect(card(page, "Changes")).to_contain_text("trainer")
        page.close()

        model.branch("b")
        path, headers = "/v1/models/m/labels/b/diff", {"authorization": "Bearer a-narrow-token"}
        assert server.request("GET", path, headers=headers).status == 200
        assert server.request("GET", f"{path}?against=main", headers=headers).status == 403
