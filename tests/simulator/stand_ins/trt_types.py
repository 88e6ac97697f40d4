"""The enumerations and small classes of TensorRT's Python API that the product uses."""

from enum import IntEnum

import numpy as np

DataType = IntEnum("DataType", "FLOAT HALF INT32 UINT8")
TensorFormat = IntEnum("TensorFormat", "LINEAR")
TensorRTPhase = IntEnum("TensorRTPhase", "BUILD RUNTIME")
PluginFieldType = IntEnum("PluginFieldType", "CHAR")
PluginCapabilityType = IntEnum("PluginCapabilityType", "CORE BUILD RUNTIME")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
BuilderFlag = IntEnum("BuilderFlag", "TF32 REQUIRE_USER_ALLOCATION")
MemoryPoolType = IntEnum("MemoryPoolType", "WORKSPACE")
_TARGETS = ("SM75", "SM80", "SM86", "SM89", "SM120", "SM121")
# Unlike TensorRT-RTX, its stand-in runs on Jetsons and data-centre GPUs too.
_OTHER_TARGETS = ("SM87", "SM90", "SM100", "SM103", "SM110")
ComputeCapability = IntEnum("ComputeCapability", ["CURRENT", *_TARGETS, *_OTHER_TARGETS])
ExecutionContextAllocationStrategy = IntEnum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
DynamicShapesKernelSpecializationStrategy = IntEnum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER")

float32, float16, int32, uint8 = DataType
_DATA_TYPES = {"float32": float32, "float16": float16, "int32": int32, "uint8": uint8}


def _data_type(dtype):
    return _DATA_TYPES[np.dtype(dtype).name]


class ILogger:
    ERROR = 1


class IProgressMonitor:
    pass


class ITensor:
    def __init__(self, name, shape):
        self.name, self.shape = name, shape


class ITimingCache:
    def __init__(self, content):
        self._content = content

    def serialize(self):
        return self._content
