"""Real models answer the same with every variable and table passed as an argument."""

import numpy as np
import pytest
from support import corpus_case, corpus_names

from varhouse import loader
from varhouse.predict._options import Options
from varhouse.predict._session import Session
from varhouse.predict._weights import Asked, Weights


@pytest.mark.parametrize("name", corpus_names(lambda expected: expected.get("predict")))
def test_every_call_gives_tensorflows_answer(name):
    path, expected = corpus_case(name)
    with loader.open(path) as source:
        session = Session(source, Options(), screen=False)
        placement = session.placement
        changed = placement.passable | placement.always_passed
        tables = [t.name for t in source.tables.declared.values() if not (t.unreadable or t.fixed)]
        asked = {Asked(table, is_table=True) for table in tables}
        asked |= {Asked(variable, is_table=False) for variable in placement.growable}
        weights = Weights(source, changed, frozenset(asked), ())
        session.assign({name: np.zeros_like(source[name]) for name in changed})
        for call in expected["predict"]:
            signature = session.signatures[call["signature"]]
            if signature.writes:
                continue
            runner = session.runner(signature, changed | asked, source)

            outputs = runner.run(weights, signature.accept(call["inputs"]))

            for alias, value in call["outputs"].items():
                if outputs[alias].dtype.kind == "f":
                    np.testing.assert_allclose(outputs[alias], value, rtol=1e-5, atol=1e-7)
                else:
                    assert outputs[alias].tolist() == np.asarray(value).tolist()
