"""Tell what a file is from its first bytes, whatever it is called."""

import re
from typing import Literal

from ..tensor import InvalidArgumentError
from .files import File
from .tensorflow.graph_def import is_graph
from .tensorflow.table import is_table

Kind = Literal["hdf5", "tflite", "zip", "tar", "safetensors", "table", "shards", "saved", "graph"]

PYTORCH = (
    "is a PyTorch file, a pickle that could run code; load it with torch and save its "
    "state_dict with safetensors.torch.save_file"
)

_HEAD_BYTES = 8192
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SAVED_MODEL = re.compile(rb"\x08\x01\x12|\s*(saved_model_schema_version|meta_graphs)\b")
_FOREIGN = {
    rb"\x80[\2-\5]\x8a\nl\xfc\x9cF": PYTORCH,
    rb"\x80[\2-\5]": "is a Python or PyTorch pickle, which could run code; save it as safetensors",
    rb"\x93NUMPY": "is one numpy array without a name; save it with numpy.savez",
    rb"GGUF": "is a GGUF model; convert it to safetensors",
    rb"\x08[\3-\x10][\x12\x3a]": "looks like an ONNX model; use the model that it was made from",
    rb"(?i)\s*<(!doctype html|html)": "is a web page; download the raw file that it links to",
    rb"\Z": "is empty; copy it again",
}


def recognise(file: File) -> Kind | None:
    head = file.head(_HEAD_BYTES)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head[257:262] == b"ustar" or head.startswith((b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\0")):
        return "tar"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    if any(head.startswith(_HDF5, at) for at in (0, 512, 1024, 2048, 4096)):
        return "hdf5"
    if head[4:8] == b"TFL3":
        return "tflite"
    if is_table(file):
        return "table"
    if re.match(rb"(\xef\xbb\xbf)?\s*\{", head) and b'"weight_map"' in head:
        return "shards"
    if _SAVED_MODEL.match(head):
        return "saved"
    return "graph" if is_graph(head) else None


def refuse_foreign(file: File) -> None:
    """Say what a file is, if it is something that people mistake for a model that we read."""
    file.refuse_pointer()
    head = file.head(_HEAD_BYTES)
    for pattern, what in _FOREIGN.items():
        if re.match(pattern, head):
            raise InvalidArgumentError(f"{file.name} {what}")
