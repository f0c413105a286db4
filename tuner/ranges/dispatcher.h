// The part that every range's dispatcher shares: the types of its tables, and the code that reads them.

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>

typedef struct {  // An extent is `fixed` if `step` is 0, and otherwise a ranged size over `step`, rounded up.
  int64_t fixed, step;
  int range;
} Axis;

typedef struct {
  const char* name;
  int rank;
  Axis axes[8];  // A fixed extent of 0 takes any.
} Argument;

typedef struct {
  const char* name;
  int64_t min, max;
  int argument, axis;  // The axis that tells the size.
} Range;

typedef struct {
  TVMFFISafeCallType main;
  TVMFFISafeCallType prepare;  // Null unless it is the first of the binaries that share their packed weights.
  int64_t packed_at, packed_bytes;
  int param_count;
} Binary;

typedef struct {
  int64_t least[2], most[2];
  int binary;
  int (*plan)(const int64_t* sizes, int64_t* params);  // It gives 0 if a guard fails.
  const int32_t* params;                                // For a path of one size, which has no `plan`.
} Path;

typedef struct {
  const Argument* arguments;
  int count, packed;  // `packed` is that argument's place, or -1.
} Function;

typedef struct {
  Function main, prepare;
  const Range* ranges;
  int range_count;
  const Binary* binaries;
  int binary_count;
  const Path* paths;
  int path_count;
} Library;

typedef struct {  // The arguments as a generic binary takes them: flat, and followed by its runtime parameters.
  DLTensor tensors[MOST_ARGUMENTS];
  int64_t counts[MOST_ARGUMENTS];
  TVMFFIAny values[MOST_ARGUMENTS + MOST_PARAMS];
} Call;

static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
static int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a < 0 ? -a : a; }

static int fail(const char* kind, const char* format, ...) {
  char message[256];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

static int read_tensors(const Function* function, const TVMFFIAny* given, int count, Call* call) {
  if (count != function->count) return fail("TypeError", "expected %d tensors, not %d", function->count, count);
  for (int i = 0; i < count; i++) {
    const Argument* argument = &function->arguments[i];
    if (given[i].type_index == kTVMFFITensor) {
      call->tensors[i] = *(const DLTensor*)(given[i].v_obj + 1);
    } else if (given[i].type_index == kTVMFFIDLTensorPtr) {
      call->tensors[i] = *(const DLTensor*)given[i].v_ptr;
    } else {
      return fail("TypeError", "%s must be a tensor", argument->name);
    }
    if (call->tensors[i].ndim != argument->rank) {
      return fail("ValueError", "%s must have %d axes, not %d", argument->name, argument->rank, call->tensors[i].ndim);
    }
  }
  return 0;
}

static int read_sizes(const Library* library, const Call* call, int64_t* sizes) {
  for (int i = 0; i < library->range_count; i++) {
    const Range* range = &library->ranges[i];
    int64_t step = library->main.arguments[range->argument].axes[range->axis].step;
    int64_t extent = call->tensors[range->argument].shape[range->axis];
    sizes[i] = extent == (range->max + step - 1) / step ? range->max : extent * step;
    if (sizes[i] < range->min || sizes[i] > range->max) {
      return fail("ValueError", "%s is %lld, outside the range %lld..%lld that this library was tuned for", range->name,
                  (long long)sizes[i], (long long)range->min, (long long)range->max);
    }
  }
  return 0;
}

// Checks the shapes. The binary checks the types, the device and the alignment.
static int flatten(const Function* function, const int64_t* sizes, Call* call) {
  static int64_t unit_stride = 1;
  for (int i = 0; i < function->count; i++) {
    const Argument* argument = &function->arguments[i];
    DLTensor* tensor = &call->tensors[i];
    call->counts[i] = 1;
    for (int at = argument->rank - 1; at >= 0; at--) {
      Axis axis = argument->axes[at];
      int64_t extent = tensor->shape[at];
      int64_t wanted = axis.step ? (sizes[axis.range] + axis.step - 1) / axis.step : axis.fixed;
      if (wanted && extent != wanted) {
        return fail("ValueError", "axis %d of %s must have the extent %lld, not %lld", at, argument->name,
                    (long long)wanted, (long long)extent);
      }
      if (tensor->strides && extent > 1 && tensor->strides[at] != call->counts[i]) {
        return fail("ValueError", "%s must be contiguous", argument->name);
      }
      call->counts[i] *= extent;
    }
    tensor->ndim = 1;
    tensor->shape = &call->counts[i];
    tensor->strides = &unit_stride;
    call->values[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensor};
  }
  return 0;
}

static void show_packed(const Function* function, const Binary* binary, char* packed, Call* call) {
  call->tensors[function->packed].data = packed + binary->packed_at;
  call->counts[function->packed] = binary->packed_bytes;
}

static int takes(const Path* path, const int64_t* sizes, int64_t* params) {
  if (sizes[0] < path->least[0] || sizes[0] > path->most[0]) return 0;
  if (sizes[1] < path->least[1] || sizes[1] > path->most[1]) return 0;
  return !path->plan || path->plan(sizes, params);
}

static int run_main(const Library* library, const TVMFFIAny* given, int count, TVMFFIAny* result) {
  const Function* function = &library->main;
  Call call;
  int64_t sizes[2] = {0, 0}, params[MOST_PARAMS];
  if (read_tensors(function, given, count, &call) || read_sizes(library, &call, sizes)) return -1;
  if (flatten(function, sizes, &call)) return -1;
  for (const Path* path = library->paths; path < library->paths + library->path_count; path++) {
    if (!takes(path, sizes, params)) continue;
    const Binary* binary = &library->binaries[path->binary];
    for (int i = 0; i < binary->param_count; i++) {
      int64_t value = path->plan ? params[i] : path->params[i];
      call.values[count + i] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value};
    }
    if (function->packed >= 0) show_packed(function, binary, call.tensors[function->packed].data, &call);
    return binary->main(NULL, call.values, count + binary->param_count, result);
  }
  return fail("ValueError", "this library has no kernel for these sizes; tune a narrower range that holds them");
}

static int run_prepare(const Library* library, const TVMFFIAny* given, int count, TVMFFIAny* result) {
  const Function* function = &library->prepare;
  Call call;
  if (read_tensors(function, given, count, &call) || flatten(function, NULL, &call)) return -1;
  char* packed = call.tensors[function->packed].data;
  for (const Binary* binary = library->binaries; binary < library->binaries + library->binary_count; binary++) {
    if (!binary->prepare) continue;
    show_packed(function, binary, packed, &call);
    if (binary->prepare(NULL, call.values, count, result)) return -1;
  }
  return 0;
}
