// Loads, stores, barriers, shuffles and arithmetic.
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

float real(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }

uint32_t rounded(float value, const std::string& type) {
  uint32_t bits = 0;
  if (type == "f16") { _Float16 half = value; memcpy(&bits, &half, 2); return bits; }
  memcpy(&bits, &value, 4);
  if (type == "tf32") return (bits + 0x1000) & ~0x1FFFu;
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float fp8(uchar bits) {
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  float size = (bits & 0x7F) == 0x7F ? NAN : exponent ? std::ldexp(8 + fraction, exponent - 10) : std::ldexp(fraction, -9);
  return bits & 0x80 ? -size : size;
}

int type_bytes(const Instruction& i) { return std::stoi(i.name.substr(i.name.rfind('.') + 2)) / 8; }

// The memory that a load, store or atomic instruction names.
auto accessor(const Instruction& i, bool writes) {
  bool remote = i.has("shared::cluster"), local = i.has("shared") || i.has("shared::cta");
  return [=](const Operand& address, long size) {
    if (!remote && !local) return check_global((void*)address.bits(), size, size, writes), (uchar*)address.bits();
    if (local && &owner(address.bits()) != self->block) fail("shared access out of bounds of the block");
    return (writes ? shared_for_store : shared)(address.bits(), size, size);
  };
}

Semantics memory(const Instruction& i) {
  int lanes = i.has("v4") ? 4 : i.has("v2") ? 2 : 1, bytes = type_bytes(i);
  auto access = accessor(i, !i.is("ld"));
  if (i.is("ld")) return [=, extends = i.has("s8")](Operand* o, int) {
    uchar* at = access(o[lanes], lanes * bytes);
    for (int lane = 0; lane < lanes; ++lane, at += bytes) o[lane].set(extends ? (int8_t)*at : Operand{at, bytes}.bits());
  };
  if (i.is("st")) return [=](Operand* o, int) {
    uchar* at = access(o[0], lanes * bytes);
    for (int lane = 0; lane < lanes; ++lane) memcpy(at + lane * bytes, o[1 + lane].at, bytes);
  };
  if (i.has("f32") || !(i.has("add") || i.has("inc") || i.has("exch"))) return nullptr;
  return [=, &i](Operand* o, int count) {
    Operand cell{access(o[count - 2], bytes), bytes};
    uint64_t old = cell.bits(), value = o[count - 1].bits();
    cell.set(i.has("add") ? old + value : i.has("exch") ? value : old >= value ? 0 : old + 1);
    if (i.is("atom")) o[0].set(old);
  };
}

// The destination turns to garbage at once and is filled at the wait, so both an early read and an early copy show.
void copy_async(Operand* o, int count) {
  uint to = o[0].bits(), size = o[2].bits(), wanted = count > 3 ? o[3].bits() : size;
  struct { uchar bytes[16]; } data = {};
  if (wanted > size) fail("the source size exceeds the copy's");
  if (wanted) check_global((void*)o[1].bits(), wanted, size, false), memcpy(&data, (void*)o[1].bits(), wanted);
  memset(shared(to, size, size), GARBAGE, size);
  self->copies.open.push_back([=] { memcpy(shared_for_store(to, size, size), &data, size); });
}

void block_barrier(Operand* o, int count, bool waits) {
  int expected = count > 1 ? o[1].bits() : 0;
  if (o[0].bits() > 15 || expected % 32) fail("a barrier needs an id under 16 and whole warps");
  Block& block = *self->block;
  Barrier& barrier = block.barriers[o[0].bits()];
  int generation = barrier.generation;
  ++barrier.arrived;
  auto passed = [&] {
    if (barrier.generation == generation && barrier.arrived >= (expected ? expected : block.live)) barrier = {0, generation + 1};
    return barrier.generation != generation || !waits;
  };
  await(passed);
}

Semantics shuffle(const Instruction& i) {
  enum { BUTTERFLY, INDEX, UP, DOWN } mode = i.has("bfly") ? BUTTERFLY : i.has("idx") ? INDEX : i.has("up") ? UP : DOWN;
  return [=](Operand* operands, int) {
    if (operands[4].bits() != 0xFFFFFFFF) fail("only shuffles of a whole warp are emulated");
    as_warp(operands, [&](Operand** o) {
      uint32_t results[32];
      for (int lane = 0; lane < 32; ++lane) {
        if (!o[lane]) continue;
        int b = o[lane][2].bits() & 31, c = o[lane][3].bits(), segment = c >> 8 & 31;
        int first = lane & segment, last = first | (c & 31 & ~segment);
        int from = mode == BUTTERFLY ? lane ^ b : mode == INDEX ? first | (b & ~segment) : mode == UP ? lane - b : lane + b;
        if (mode == UP ? from < last : from > last) from = lane;
        results[lane] = o[from] ? o[from][1].bits() : ~0u;
      }
      for (int lane = 0; lane < 32; ++lane) if (o[lane]) o[lane][0].set(results[lane]);
    });
  };
}

Semantics convert(const Instruction& i) {
  for (std::string type : {"f16", "bf16", "tf32"}) {
    if (i.has("f32." + type)) return [=](Operand* o, int) { o[0].set_real(element(o[1].at, type[0])); };
    if (!i.has(type == "tf32" ? "rna" : "rn") || i.has("relu")) continue;
    if (i.has(type + ".f32")) return [=](Operand* o, int) { o[0].set(rounded(o[1].real(), type)); };
    if (i.has(type + "x2.f32"))
      return [=](Operand* o, int) { o[0].set(rounded(o[1].real(), type) << 16 | rounded(o[2].real(), type)); };
  }
  return nullptr;
}

void permute(Operand* o, int) {
  uint64_t bytes = o[2].bits() << 32 | o[1].bits(), result = 0;
  for (int at = 0; at < 4; ++at) {
    int selector = o[3].bits() >> 4 * at & 15, byte = bytes >> 8 * (selector & 7) & 0xFF;
    result |= uint64_t(selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * at;
  }
  o[0].set(result);
}

void look_up_bits(Operand* o, int) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row)
    if (o[4].bits() >> row & 1)
      result |= (row & 4 ? o[1].bits() : ~o[1].bits()) & (row & 2 ? o[2].bits() : ~o[2].bits()) & (row & 1 ? o[3].bits() : ~o[3].bits());
  o[0].set(result);
}

Semantics on_pairs(const Instruction& i) {
  return [type = std::string(i.has("f16x2") ? "f16" : "bf16"), multiplies = i.is("mul")](Operand* o, int) {
    uint32_t result = 0;
    for (int half = 0; half < 2; ++half) {
      float a = element((uint16_t*)o[1].at + half, type[0]), b = element((uint16_t*)o[2].at + half, type[0]);
      result |= rounded(multiplies ? a * b : a - b, type) << 16 * half;
    }
    o[0].set(result);
  };
}

Semantics unary(float (*function)(float)) {
  auto flush = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; };
  return [=](Operand* o, int) { o[0].set_real(flush(function(flush(o[1].real())))); };
}

}  // namespace

float element(const void* at, char kind) {
  switch (kind) {
    case 'f': return *(const _Float16*)at;
    case 'b': return real(*(const uint16_t*)at << 16);
    case 't': return real(*(const uint32_t*)at & ~0x1FFFu);
    case 'e': return fp8(*(const uchar*)at);
    default: return *(const int8_t*)at;
  }
}

Semantics common_instruction(const Instruction& i) {
  if (i.is("ld") || i.is("st") || i.is("atom") || i.is("red")) return memory(i);
  if (i.is("cp.async.ca") || i.is("cp.async.cg")) return copy_async;
  if (i.is("cp.async.commit_group")) return [](Operand*, int) { self->copies.commit(); };
  if (i.is("cp.async.wait_group")) return [](Operand* o, int) { self->copies.wait(o[0].bits()); };
  if (i.is("cp.async.wait_all")) return [](Operand*, int) { self->copies.commit(), self->copies.wait(0); };
  if (i.is("bar.warp.sync")) return [](Operand* o, int) { as_warp(o, [](Operand**) {}); };
  if ((i.is("bar") || i.is("barrier")) && (i.has("sync") || i.has("arrive")))
    return [waits = i.has("sync")](Operand* o, int count) { block_barrier(o, count, waits); };
  if (i.is("shfl.sync")) return shuffle(i);
  if (i.is("cvt")) return convert(i);
  if (i.name == "prmt.b32") return permute;
  if (i.name == "lop3.b32") return look_up_bits;
  if ((i.is("sub") || i.is("mul")) && (i.has("f16x2") || i.has("bf16x2"))) return on_pairs(i);
  if (i.is("ex2") && i.has("f32")) return unary([](float x) { return std::exp2(x); });
  if (i.is("rcp") && i.has("f32")) return unary([](float x) { return 1 / x; });
  if (i.is("rsqrt") && i.has("f32")) return unary([](float x) { return 1 / std::sqrt(x); });
  if (i.name == "max.NaN.f32" || i.name == "min.NaN.f32") return [largest = i.is("max")](Operand* o, int) {
    float a = o[1].real(), b = o[2].real();
    o[0].set_real(a != a || (largest ? a > b : a < b) ? a : b);
  };
  if (i.is("mov")) return [](Operand* o, int count) { count == 2 ? o[0].set(o[1].bits()) : fail("only a plain mov is emulated"); };
  if (i.is("setp.ne") || i.is("setp.eq"))
    return [equal = i.has("eq")](Operand* o, int) { o[0].set((o[1].bits() == o[2].bits()) == equal); };
  if (i.is("selp")) return [](Operand* o, int) { o[0].set(o[o[3].bits() ? 1 : 2].bits()); };
  if (i.is("griddepcontrol.wait")) return [](Operand*, int) { self->block->awaited_previous = true; };
  for (auto idle : {"griddepcontrol", "fence", "membar", "prefetch", "setmaxnreg", "nanosleep", "cp.async.bulk.prefetch"})
    if (i.is(idle)) return [](Operand*, int) {};
  return nullptr;
}

}  // namespace emulator
