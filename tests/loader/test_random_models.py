"""A short round of the generator in `random_models.py`."""

import pytest
from support.random_models import judge


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_no_name_is_wrong_and_every_push_predicts_as_its_source(seed, tmp_path):
    import keras

    counts, faults = judge(keras, seed, tmp_path)
    assert not faults
    assert counts["names"]
    assert counts["push: pushed, right"]
    assert not counts["saved twice: unpaired"]
