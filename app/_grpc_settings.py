"""The settings of the gRPC server. Where TensorFlow Serving has one, its name is kept."""

from pydantic import Field
from pydantic_settings import BaseSettings

from ._predict_settings import OptionalFile, OptionalPath


class GrpcSettings(BaseSettings):
    grpc_port: int | None = Field(
        None, ge=0, le=65535, description="serve gRPC on this port; 0 picks a free one"
    )
    grpc_socket_path: OptionalPath = Field(None, description="serve gRPC on this Unix socket")
    ssl_config_file: OptionalFile = Field(
        None, description="TensorFlow Serving's TLS file, for gRPC; by default it uses --tls-cert"
    )
    use_alts_credentials: bool = Field(False, description="secure gRPC with Google Cloud's ALTS")
    grpc_channel_arguments: str = Field("", description="gRPC's own options, as KEY=VALUE,...")
    grpc_max_threads: int = Field(
        0, ge=0, description="the most gRPC calls that a worker takes at once; 0 for no limit"
    )
    enable_grpc_healthcheck_service: bool = Field(True, description="serve grpc.health.v1")
    enable_serialization_as_tensor_content: bool = Field(
        False, description="have Predict answer in tensor_content, and not in the typed fields"
    )
