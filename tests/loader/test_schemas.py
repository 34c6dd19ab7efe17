"""The descriptor sets are what the .proto files say, and those agree with TensorFlow's."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from support.protos import PROTOS, ROOT, compile_proto

from varhouse.loader.tensorflow.schema import new, parse
from varhouse.tensor import DType


def own_files(path):
    files = FileDescriptorSet.FromString(path.read_bytes()).file
    return [file for file in files if not file.package.startswith("google.")]


@pytest.mark.parametrize("proto", PROTOS)
def test_a_descriptor_set_is_its_proto_compiled(proto, tmp_path):
    compile_proto(proto, tmp_path / "set")

    shipped = own_files((ROOT / proto).with_suffix(".binpb"))

    assert shipped[-1].name == proto
    assert shipped == own_files(tmp_path / "set"), "run `python tests/support/protos.py`"


def test_fields_have_the_names_numbers_and_types_that_tensorflow_gives_them():
    from tensorflow.core.framework import variable_pb2
    from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2

    pending = [
        (new(theirs.DESCRIPTOR.name).DESCRIPTOR, theirs.DESCRIPTOR)
        for theirs in (
            saved_model_pb2.SavedModel,
            trackable_object_graph_pb2.TrackableObjectGraph,
            variable_pb2.VariableDef,
        )
    ]
    seen = set()
    while pending:
        ours, theirs = pending.pop()
        seen.add(ours.full_name)
        for field in ours.fields:
            original = theirs.fields_by_name[field.name]
            assert (field.number, field.type) == (original.number, original.type), field.full_name
            if field.message_type and field.message_type.full_name not in seen:
                pending.append((field.message_type, original.message_type))
    assert "varhouse.tf.AttrValue.ListValue" in seen


def test_text_may_name_every_dtype():
    for dtype in DType.all():
        for suffix, offset in (("", 0), ("_REF", 100)):
            text = f"dtype: {dtype.spelling('tensorflow')}{suffix}".encode()
            assert parse("TensorProto", text, "it", text=True).dtype == dtype.number + offset


def test_text_may_spell_out_what_an_any_holds():
    text = b"""any_list {
        value { [type.googleapis.com/tensorflow.AssetFileDef] { filename: "words.txt" } }
        value { [type.googleapis.com/some.Other] { size: 3 } }
    }"""

    asset, _ = parse("CollectionDef", text, "it", text=True).any_list.value

    assert parse("AssetFileDef", asset.value, "it").filename == "words.txt"
