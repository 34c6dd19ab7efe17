// An op library, on TensorFlow's C interface, whose headers compile in a second.
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void Compute(void*, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* input;
  TF_GetInput(context, 0, &input, status);
  const int64_t size = TF_TensorElementCount(input);
  TF_Tensor* output =
      TF_AllocateOutput(context, 0, TF_FLOAT, &size, 1, size * sizeof(float), status);
  for (int64_t i = 0; i < size; ++i) {
    static_cast<float*>(TF_TensorData(output))[i] = -static_cast<float*>(TF_TensorData(input))[i];
  }
  TF_DeleteTensor(input);
  TF_DeleteTensor(output);
  TF_DeleteStatus(status);
}

static const bool registered = [] {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("TestNegate");
  TF_OpDefinitionBuilderAddInput(op, "x: float");
  TF_OpDefinitionBuilderAddOutput(op, "y: float");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder(
      "TestNegate", TF_NewKernelBuilder("TestNegate", "CPU", nullptr, Compute, nullptr), status);
  TF_DeleteStatus(status);
  return true;
}();
