"""Models whose files are links into a cache."""

import os

import pytest

from varhouse import loader
from varhouse.loader.files import contents
from varhouse.tensor import InvalidArgumentError

LAYOUTS = {
    "hub": "cache/blobs/{0}",
    "dvc": "repository/.dvc/cache/files/md5/{0}/rest",
    "annex": "repository/.git/annex/objects/{0}/zz/key-{0}/key-{0}",
}


def link(model, root, layout):
    """A copy of the model at repository/m, with each file a link to a blob."""
    for number, file in enumerate(path for path in model.rglob("*") if path.is_file()):
        blob, made = root / layout.format(number), root / "repository/m" / file.relative_to(model)
        for path in (blob, made):
            path.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(file.read_bytes())
        made.symlink_to(os.path.relpath(blob, made.parent))
    return root / "repository/m"


def attached(path):
    with loader.open(path) as source:
        return {name: contents(file) for name, file in source.attachments.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_assets_in_the_graphs_cache_are_the_models(layout, tf2_model, tmp_path):
    assert attached(link(tf2_model, tmp_path, LAYOUTS[layout])) == attached(tf2_model)


@pytest.mark.parametrize("secret", ["repository/.git/config", "home/a/b/c/d/e/f/key"])
def test_a_linked_model_still_reaches_nothing_else(secret, tf2_model, tmp_path):
    model = link(tf2_model, tmp_path, LAYOUTS["annex"])
    (tmp_path / secret).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / secret).write_text("secret")
    (model / "assets/link").symlink_to(tmp_path / secret)
    with pytest.raises(InvalidArgumentError, match="assets/link is no file inside the model"):
        attached(model)
