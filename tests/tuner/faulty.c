// A float32 matmul that goes wrong in the way that -D names.
#include <stdlib.h>
#include <sys/stat.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#define TENSOR(i) ((DLTensor*)((char*)args[i].v_obj + sizeof(TVMFFIObject)))

static long elements(DLTensor* tensor) { return tensor->shape[0] * (tensor->ndim > 1 ? tensor->shape[1] : 1); }

int __tvm_ffi_main(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  float *a = TENSOR(0)->data, *b = TENSOR(1)->data, *out = TENSOR(2)->data, *workspace = TENSOR(3)->data;
  // A generic binary gets flat tensors, so the sizes come from the counts of their elements.
  int outputs = elements(TENSOR(2)), k = 1;
  while (k * k * outputs < elements(TENSOR(0)) * elements(TENSOR(1))) k++;
  int n = elements(TENSOR(1)) / k, terms = k;
  static int calls;
#if defined(CRASH)
  *(volatile int*)0 = 0;
#elif defined(HANG)
  for (;;) sleep(1);
#elif defined(SKIPS_LAST_OUTPUT)
  outputs--;
#elif defined(DROPS_A_TERM)
  terms--;
#elif defined(OVERRUNS_OUT)
  out[outputs] = 0;
#elif defined(OVERRUNS_WORKSPACE)
  workspace[TENSOR(3)->shape[0] / 4] = 0;
#elif defined(SPOILS_INPUT)
  a[0] += 1;
#elif defined(SLOW)
  usleep(20000);
#elif defined(ALONE)
  if (mkdir(ALONE, 0700)) abort();
  usleep(1000);
  rmdir(ALONE);
#endif
  for (int i = 0; i < outputs; i++) {
    out[i] = 0;
#ifdef READS_WORKSPACE
    out[i] *= workspace[0];
#endif
    for (int j = 0; j < terms; j++) out[i] += a[i / n * k + j] * b[j * n + i % n];
  }
#ifdef UNSTEADY
  *(int*)out ^= calls++ > 0;
#endif
  return 0;
}
