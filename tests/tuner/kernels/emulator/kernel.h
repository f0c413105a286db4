// What generated CUDA needs in order to compile as C++. It includes nothing, so that a kernel compiles in a moment.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t, uchar;
typedef unsigned short uint16_t, ushort;
typedef unsigned int uint32_t, uint;
typedef unsigned long uint64_t;
struct CUtensorMap { uint64_t opaque[16]; };

namespace emulator {

// A register of the running thread.
struct Operand {
  void* at;
  int size;
  uint64_t bits() const { uint64_t value = 0; __builtin_memcpy(&value, at, size); return value; }
  void set(uint64_t value) const { __builtin_memcpy(at, &value, size); }
  float real() const { return *(float*)at; }
  void set_real(float value) const { *(float*)at = value; }
};

struct Instruction;
const Instruction* decode(const char* name);
void execute(const Instruction* instruction, Operand* operands, int count);
uint64_t special_register(const char* name);
[[noreturn]] void fail(const char* format, ...);
void check_global(const void* address, long size, long alignment, bool writes);
uchar* shared_base();
uint shared_address(const void* pointer);

struct Index { uint x; };
extern Index thread_index, block_index;

// A pointer argument. Taking an element's address is free; reading or writing the element is checked.
template <class T> struct Global {
  struct Element {
    T* at;
    operator T() const { check_global(at, sizeof(T), sizeof(T), false); return *at; }
    void operator=(T value) { check_global(at, sizeof(T), sizeof(T), true); *at = value; }
    void operator=(const Element& other) { *this = T(other); }
    T* operator&() const { return at; }
  };
  T* base;
  Element operator[](long index) const { return {base + index}; }
  operator T*() const { return base; }
};

// Registers: bounds are checked, and they start as NaNs.
template <class T, int count> struct Local {
  T values[count];
  Local() { __builtin_memset(values, 0xFF, sizeof values); }
  T& operator[](long index) {
    if (index < 0 || index >= count) fail("index %ld is outside a local array of %d", index, count);
    return values[index];
  }
};

}  // namespace emulator

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define __cvta_generic_to_shared emulator::shared_address
#define __forceinline__ static
#define __device__
#define __global__ static
#define __grid_constant__
#define __launch_bounds__(...)

#define EMULATE_ORDER(T) \
  inline T min(T a, T b) { return b < a || a != a ? b : a; } \
  inline T max(T a, T b) { return b > a || a != a ? b : a; }
#ifdef EMULATED_KERNEL
EMULATE_ORDER(int) EMULATE_ORDER(uint) EMULATE_ORDER(long) EMULATE_ORDER(float)
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define erff __builtin_erff
#define sqrtf __builtin_sqrtf
#define expf __builtin_expf
#define logf __builtin_logf
#define sinf __builtin_sinf
#define cosf __builtin_cosf
#define floorf __builtin_floorf
#define fmodf __builtin_fmodf
#define powf __builtin_powf
#define rsqrtf(x) (1 / __builtin_sqrtf(x))
#endif
