"""The part of TensorFlow Serving's protobuf schema that we read, in the loader's notation.

Its configuration is text, which goes by name, so every field that may be written is listed.
"""

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from ..loader.tensorflow import schema as base

_MESSAGES = """
Example               features=1:Features
Features              feature=1:%Feature
Feature               bytes_list=1:?BytesList float_list=2:?FloatList int64_list=3:?Int64List
FloatList             value=1:*float
Int64List             value=1:*int64

PredictionLog         classify_log=2:?ExampleLog regress_log=3:?ExampleLog
                      multi_inference_log=4:?MultiInferenceLog predict_log=6:?PredictLog
PredictLog            request=1:PredictRequest
PredictRequest        model_spec=1:ModelSpec inputs=2:%TensorProto
ModelSpec             signature_name=3:string
ExampleLog            request=1:ExampleRequest
ExampleRequest        model_spec=1:ModelSpec input=2:Input
MultiInferenceLog     request=1:MultiInferenceRequest
MultiInferenceRequest tasks=1:*ExampleRequest input=2:Input
Input                 example_list=1:?ExampleList example_list_with_context=2:?ExampleList
ExampleList           examples=1:*bytes context=2:bytes

ModelServerConfig     model_config_list=1:ModelConfigList
ModelConfigList       config=1:*ModelConfig
ModelConfig           name=1:string base_path=2:string model_type=3:ModelType
                      model_platform=4:string logging_config=6:LoggingConfig
                      model_version_policy=7:VersionPolicy version_labels=8:%int64
VersionPolicy         latest=100:?Latest all=101:?All specific=102:?Specific
Latest                num_versions=1:uint32
All
Specific              versions=1:*int64
LoggingConfig         log_collector_config=1:LogCollectorConfig sampling_config=2:SamplingConfig
LogCollectorConfig    type=1:string filename_prefix=2:string
SamplingConfig        sampling_rate=1:double

BatchingParameters    max_batch_size=1:Int64Value batch_timeout_micros=2:Int64Value
                      max_enqueued_batches=3:Int64Value num_batch_threads=4:Int64Value
                      thread_pool_name=5:StringValue allowed_batch_sizes=6:*int64
                      pad_variable_length_inputs=7:bool enable_large_batch_splitting=8:BoolValue
                      max_execution_batch_size=9:Int64Value
Int64Value            value=1:int64
BoolValue             value=1:bool
StringValue           value=1:string
"""
MODEL_TYPES = ("MODEL_TYPE_UNSPECIFIED", "TENSORFLOW", "OTHER")


def new(kind: str, **fields: Any) -> Any:
    return _classes()[kind](**fields)


@cache
def _classes() -> dict[str, Any]:
    shared = base.message_class("TensorProto").DESCRIPTOR.file
    file: Any = descriptor_pb2.FileDescriptorProto(
        name="varhouse/serving.proto",
        package=shared.package,
        dependency=[shared.name],
        syntax="proto3",
    )
    values = [{"name": name, "number": number} for number, name in enumerate(MODEL_TYPES)]
    file.enum_type.add(name="ModelType", value=values)
    for row in re.split(r"\n+(?=\w)", _MESSAGES.strip()):
        message = file.message_type.add(name=row.split()[0])
        for name, number, mark, kind in base._FIELD.findall(row):  # pyright: ignore[reportPrivateUsage]
            base._add_field(message, name, int(number), mark, kind)  # pyright: ignore[reportPrivateUsage]
            if kind == "ModelType":
                message.field[-1].type = message.field[-1].TYPE_ENUM
    shared.pool.Add(file)
    found = shared.pool.FindFileByName(file.name).message_types_by_name
    return {name: message_factory.GetMessageClass(kind) for name, kind in found.items()}
