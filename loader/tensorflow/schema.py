"""The part of TensorFlow's protobuf schema that the loader reads.

Numbers and names are TensorFlow's, since the text format goes by name. The package and the pool
are our own, so TensorFlow can live in the same process. Fields left out are skipped cheaply, which
is what the `...Head` messages are for.
"""

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ...tensor import DataLossError, DType
from ...tensor.buffers import Buffer
from ...tensor.spec import PartialShape

Message = Any

# A field is name=number:type. * is repeated, % a map from strings, and ? a member of the oneof.
_MESSAGES = """
TensorShapeProto      dim=2:*Dim unknown_rank=3:bool
Dim                   size=1:int64 name=2:string
TensorProto           dtype=1:DataType tensor_shape=2:TensorShapeProto tensor_content=4:bytes
                      float_val=5:*float double_val=6:*double int_val=7:*int32 string_val=8:*bytes
                      scomplex_val=9:*float int64_val=10:*int64 bool_val=11:*bool
                      dcomplex_val=12:*double half_val=13:*int32 uint32_val=16:*uint32
                      uint64_val=17:*uint64 float8_val=18:bytes
TensorSliceProto      extent=1:*Extent
Extent                start=1:int64 length=2:?int64

BundleHeaderProto     num_shards=1:int32 endianness=2:int32 version=3:VersionDef
                      varhouse_notes=7668:bytes
VersionDef            producer=1:int32 min_consumer=2:int32
BundleEntryProto      dtype=1:int32 shape=2:bytes shard_id=3:int32 offset=4:int64 size=5:int64
                      crc32c=6:fixed32 slices=7:*TensorSliceProto
CheckpointState       model_checkpoint_path=1:string
SavedTensorSlices     meta=1:SavedTensorSliceMeta data=2:SavedSlice
SavedTensorSliceMeta  tensor=1:*SavedSliceMeta versions=2:VersionDef
SavedSliceMeta        name=1:string shape=2:TensorShapeProto type=3:DataType
                      slice=4:*TensorSliceProto
SavedSlice            name=1:string slice=2:TensorSliceProto data=3:TensorProto

GraphDef              node=1:*NodeDef library=2:FunctionDefLibrary
NodeDef               name=1:string op=2:string input=3:*string attr=5:%AttrValue
AttrValue             s=2:?bytes type=6:?DataType shape=7:?TensorShapeProto tensor=8:?TensorProto
                      func=10:?NameAttrList
NameAttrList          name=1:string
FunctionDefLibrary    function=1:*FunctionDef
FunctionDef           signature=1:OpDef node_def=3:*NodeDef
OpDef                 name=1:string input_arg=2:*ArgDef
ArgDef                name=1:string

SavedModel            meta_graphs=2:*MetaGraphDef
MetaGraphDef          meta_info_def=1:MetaInfoDef graph_def=2:GraphDef saver_def=3:SaverDef
                      collection_def=4:%CollectionDef signature_def=5:%SignatureDef
                      asset_file_def=6:*AssetFileDef object_graph_def=7:SavedObjectGraph
SavedModelHead        meta_graphs=2:*MetaGraphHead
MetaGraphHead         meta_info_def=1:MetaInfoDef signature_def=5:%SignatureDef
                      asset_file_def=6:*AssetFileDef object_graph_def=7:SavedObjectGraph
MetaInfoDef           tags=4:*string
SaverDef              restore_op_name=3:string
CollectionDef         bytes_list=2:BytesList
BytesList             value=1:*bytes
VariableDef           variable_name=1:string
AssetFileDef          filename=2:string
SignatureDef          inputs=1:%TensorInfo outputs=2:%TensorInfo method_name=3:string
TensorInfo            name=1:?string dtype=2:DataType tensor_shape=3:TensorShapeProto
                      coo_sparse=4:?CooSparse composite_tensor=5:?CompositeTensor
CooSparse             values_tensor_name=1:string indices_tensor_name=2:string
                      dense_shape_tensor_name=3:string
CompositeTensor       components=2:*TensorInfo

SavedObjectGraph      nodes=1:*SavedObject concrete_functions=2:%SavedConcreteFunction
SavedConcreteFunction bound_inputs=2:*int32
SavedObject           user_object=4:?SavedUserObject variable=7:?SavedVariable
SavedUserObject       identifier=1:string
SavedVariable         dtype=1:DataType shape=2:TensorShapeProto trainable=3:bool name=6:string
TrackableObjectGraph  nodes=1:*TrackableObject
TrackableObject       children=1:*ObjectReference attributes=2:*SerializedTensor
                      slot_variables=3:*SlotVariableReference
ObjectReference       node_id=1:int32 local_name=2:string
SerializedTensor      name=1:string full_name=2:string checkpoint_key=3:string
SlotVariableReference original_variable_node_id=1:int32 slot_name=2:string
                      slot_variable_node_id=3:int32
"""
_FIELD = re.compile(r"(\w+)=(\d+):([*%?]?)(\w+)")
_PACKAGE = "varhouse.tf"


def new(kind: str, **fields: Any) -> Message:
    return message_class(kind)(**fields)


@cache
def message_class(kind: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"{_PACKAGE}.{kind}"))


def parse(kind: str, data: Buffer, where: str, *, text: bool = False) -> Message:
    """Parse a message in binary or text form. `where` names it in the error."""
    message = new(kind)
    if not text:
        try:
            message.ParseFromString(data)
        except DecodeError:
            raise DataLossError(f"{where} is damaged: it does not parse as a protobuf") from None
        return message
    from google.protobuf import text_format

    try:
        return text_format.Parse(str(data, "utf-8-sig"), message, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise DataLossError(f"{where} is no valid text protobuf: {str(error)[:200]}") from None


def partial_shape(proto: Message) -> PartialShape:
    return None if proto.unknown_rank else tuple(d.size if d.size >= 0 else None for d in proto.dim)


def shape_proto(shape: tuple[int, ...]) -> Message:
    return new("TensorShapeProto", dim=[{"size": size} for size in shape])


@cache
def _pool() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(
        name="varhouse/tf.proto", package=_PACKAGE, syntax="proto3"
    )
    data_type = file.enum_type.add(name="DataType")
    data_type.value.add(name="DT_INVALID", number=0)
    for dtype in DType.all():
        data_type.value.add(name=dtype.spelling("tensorflow"), number=dtype.number)
        data_type.value.add(name=f"{dtype.spelling('tensorflow')}_REF", number=dtype.number + 100)
    for row in re.split(r"\n+(?=\w)", _MESSAGES.strip()):
        message = file.message_type.add(name=row.split()[0])
        for name, number, mark, kind in _FIELD.findall(row):
            _add_field(message, name, int(number), mark, kind)
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _add_field(message: Any, name: str, number: int, mark: str, kind: str) -> None:
    if mark == "%":
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", 1, "", "string")
        _add_field(entry, "value", 2, "", kind)
        mark, kind = "*", f"{message.name}.{entry.name}"
    label = "LABEL_REPEATED" if mark == "*" else "LABEL_OPTIONAL"
    field = message.field.add(name=name, number=number, label=label)
    if kind.islower():
        field.type = getattr(field, f"TYPE_{kind.upper()}")
    else:
        field.type = field.TYPE_ENUM if kind == "DataType" else field.TYPE_MESSAGE
        field.type_name = f".{_PACKAGE}.{kind}"
    if mark == "?":
        if not message.oneof_decl:
            message.oneof_decl.add(name="kind")
        field.oneof_index = 0
