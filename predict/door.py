"""All that the service uses of predictions. Importing it does not import TensorFlow.

A request goes like this:

    engine = await predictor.engine(head)
    signature = engine.signature(name)
    inputs = signature.accept(values)
    revision, outputs = await predictor.run(engine, signature, inputs)

A signature that `writes` goes to `run_and_commit` instead. After a StaleEngineError nothing was
applied, and a second try gets a new engine. For classify and regress, `serialize` and
`example_inputs` make the inputs, and `classification` and `regression` check the outputs.

`new_message` makes a message of serving.proto, such as a ModelServerConfig.
"""

from ._engine import Engine, StaleEngineError
from ._examples import classification, example_inputs, regression, serialize, serialize_input
from ._options import Batching, Options
from ._predictor import Predictor
from ._schema import MODEL_TYPES, new_message
from ._signature import DEFAULT_SIGNATURE, LoadedSignature, Tensors

__all__ = [
    "DEFAULT_SIGNATURE",
    "MODEL_TYPES",
    "Batching",
    "Engine",
    "LoadedSignature",
    "Options",
    "Predictor",
    "StaleEngineError",
    "Tensors",
    "classification",
    "example_inputs",
    "new_message",
    "regression",
    "serialize",
    "serialize_input",
]
