// What the GPU does for the tuner itself, so that no large tensor has to cross to the host.
// Every parameter is 64 bits wide, which keeps launching them simple.

typedef unsigned long long u64;

#define EACH(i, count) for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

__device__ u64 element(const void* data, u64 item_bytes, u64 i) {
  if (item_bytes == 2) return ((const unsigned short*)data)[i];
  if (item_bytes == 4) return ((const unsigned*)data)[i];
  return item_bytes == 1 ? ((const unsigned char*)data)[i] : ((const u64*)data)[i];
}

extern "C" __global__ void gather(const void* data, u64 item_bytes, const unsigned* indices, u64 count, u64* found) {
  EACH(i, count) found[i] = element(data, item_bytes, indices[i]);
}

// totals[0] counts the elements that have `bits` under `mask`; totals[1] is a checksum that any order of summing gives.
extern "C" __global__ void scan(const void* data, u64 item_bytes, u64 count, u64 mask, u64 bits, u64* totals) {
  u64 matches = 0, checksum = 0;
#pragma unroll 8
  EACH(i, count) {
    u64 value = element(data, item_bytes, i);
    matches += (value & mask) == bits;
    checksum += value * (2 * (unsigned)i + 1);
  }
  for (int lanes = 16; lanes; lanes /= 2) {
    matches += __shfl_xor_sync(~0u, matches, lanes);
    checksum += __shfl_xor_sync(~0u, checksum, lanes);
  }
  if (threadIdx.x % 32 == 0) {
    if (matches) atomicAdd(totals, matches);
    if (checksum) atomicAdd(totals + 1, checksum);
  }
}

// Reading, unlike writing, leaves no dirty lines whose eviction the next kernel would pay for. The buffer holds zeros.
extern "C" __global__ void flush(uint4* zeros, u64 count) {
  unsigned seen = 0;
#pragma unroll 4
  EACH(i, count) {
    uint4 value = zeros[i];
    seen |= value.x | value.y | value.z | value.w;
  }
  if (seen) zeros->x = 0;
}
