// Stands in for the CUDA calls that a compiled library makes. It runs nothing, and counts the cubins that it holds.

int loads, unloads;

int cuModuleLoadData(void **module, const void *image) {
  *module = (void *)image;
  loads++;
  return 0;
}

int cuModuleUnload(void *module) {
  unloads++;
  return 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
  *function = module;
  return 0;
}

int cudaGetDevice(int *ordinal) { return *ordinal = 0; }

#define SUCCEEDS(name) \
  int name(void) { return 0; }

SUCCEEDS(cudaSetDevice)
SUCCEEDS(cuDeviceGetName)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuGetErrorName)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuTensorMapEncodeTiled)
