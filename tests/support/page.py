"""Finding things on the web page, and running the calls that it shows."""

import json
import re
import subprocess

from support import program


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def run_calls(page, folder):
    """What the view's curl calls answer, and the names that its Python defines."""
    program("curl", "install it with `apt-get install curl`")
    code, names = card(page, "Fetch this").locator("pre"), {}
    button(page, "curl").click()
    answers = [
        json.loads(subprocess.run(line, shell=True, cwd=folder, capture_output=True).stdout)
        for line in code.text_content().split("\n")
    ]
    button(page, "Python").click()
    exec(code.text_content(), names)
    names["client"].close()
    assert [answer for answer in answers if "error" in answer] == []
    return answers, names


def take(complaints, pattern):
    complaints[:] = [text for text in complaints if not re.search(pattern, text)]
