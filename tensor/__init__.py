"""Data types, specs, selections, operations and errors: the vocabulary of varhouse. No I/O."""

from ._check import check
from ._diff import Diff, Difference, diff
from ._dlpack import from_dlpack, to_dlpack
from ._errors import (
    AlreadyExistsError,
    ConflictError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    StaleVariableError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    VarhouseError,
)
from ._heat_map import HeatMap, heat_map
from ._statistics import Histogram, Statistics, statistics
from .buffers import from_buffer
from .dtypes import DType
from .graph import GraphDifference
from .notices import VarhouseWarning
from .operations import Operation
from .replacing import Problem
from .source import Attachment, Source
from .spec import Signature, TensorSpec
from .tables.info import TableInfo
from .tables.pairing import TableDifference
from .variables import Quantization, VariableInfo

__all__ = [
    "AlreadyExistsError",
    "Attachment",
    "ConflictError",
    "DType",
    "DataLossError",
    "DeadlineExceededError",
    "Diff",
    "Difference",
    "FailedPreconditionError",
    "GraphDifference",
    "HeatMap",
    "Histogram",
    "InvalidArgumentError",
    "MismatchError",
    "NotFoundError",
    "Operation",
    "OutOfRangeError",
    "PermissionDeniedError",
    "Problem",
    "Quantization",
    "ResourceExhaustedError",
    "Signature",
    "Source",
    "StaleVariableError",
    "Statistics",
    "TableDifference",
    "TableInfo",
    "TensorSpec",
    "TooLargeError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "VarhouseError",
    "VarhouseWarning",
    "VariableInfo",
    "check",
    "diff",
    "from_buffer",
    "from_dlpack",
    "heat_map",
    "statistics",
    "to_dlpack",
]
