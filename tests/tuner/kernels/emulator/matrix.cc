// Tensor-core instructions. Fragments and descriptors follow the PTX ISA's chapters on warp and warpgroup matrices.
#include <array>

#include "machine.h"

namespace emulator {
namespace {

// A product is 32 bytes deep whatever its type.
struct Type {
  std::string name;
  int bytes, depth;
  explicit Type(const Instruction& i)
      : name(i.has("bf16") ? "bf16" : i.has("f16") ? "f16" : i.has("tf32") ? "tf32" : i.has("e4m3") ? "e4m3" : "s8"),
        bytes(name == "tf32" ? 4 : name == "s8" || name == "e4m3" ? 1 : 2), depth(32 / bytes) {}
};
using Row = std::array<uchar, 32>;
using Rows = std::vector<Row>;

Rows fragment_a(Operand** o, int first, int registers = 4) {
  Rows rows(16, Row{});
  for (int lane = 0; lane < 32; ++lane)
    for (int r = 0; r < registers; ++r) memcpy(&rows[lane / 4 + r % 2 * 8][lane % 4 * 4 + r / 2 * 16], o[lane][first + r].at, 4);
  return rows;
}

template <char kind, int depth> void widen(const Rows& rows, float* values) {
  for (auto& row : rows)
    for (int k = 0; k < depth; ++k) *values++ = element(&row[k * 32 / depth], kind);
}

template <char kind, int depth> void accumulate(const Rows& a_rows, const Rows& b_rows, void* const* sums, float sign) {
  float a[16 * depth], b[256 * depth];
  widen<kind, depth>(a_rows, a), widen<kind, depth>(b_rows, b);
  for (size_t lane = 0; lane < 32; ++lane)
    for (size_t r = 0; r < b_rows.size() / 2; ++r, ++sums) {
      const float *x = &a[(lane / 4 + r / 2 % 2 * 8) * depth], *y = &b[(r / 4 * 8 + lane % 4 * 2 + r % 2) * depth];
      float sum = 0;
      for (int k = 0; k < depth; ++k) sum += x[k] * y[k];
      if (kind == 's') *(int*)*sums += int(sum);
      else *(float*)*sums += sign * sum;
      if (kind == 'e') *(uint*)*sums &= ~0x3FFu;  // sums of FP8 products keep only 14 bits
    }
}

// Adds a × bᵀ to the sums: for each lane in turn, four for every 8 rows of b.
void accumulate(const Rows& a_rows, const Rows& b_rows, const Type& type, void* const* sums, float sign) {
  switch (type.name[0]) {
    case 'f': return accumulate<'f', 16>(a_rows, b_rows, sums, sign);
    case 'b': return accumulate<'b', 16>(a_rows, b_rows, sums, sign);
    case 't': return accumulate<'t', 8>(a_rows, b_rows, sums, sign);
    case 'e': return accumulate<'e', 32>(a_rows, b_rows, sums, sign);
    default: return accumulate<'s', 32>(a_rows, b_rows, sums, sign);
  }
}

Semantics mma(const Instruction& i) {
  Type type(i);
  int halves = i.has("m16n8k" + std::to_string(type.depth)) ? 2 : i.has("m16n8k" + std::to_string(type.depth / 2));
  if (!halves || !(i.has("f32") || i.has("s32"))) return nullptr;
  return [=](Operand* operands, int) {
    as_warp(operands, [&](Operand** o) {
      Rows a = fragment_a(o, 4, 2 * halves), b(8, Row{});
      void* sums[128];
      for (int lane = 0; lane < 32; ++lane) {
        for (int r = 0; r < halves; ++r) memcpy(&b[lane / 4][lane % 4 * 4 + r * 16], o[lane][4 + 2 * halves + r].at, 4);
        for (int r = 0; r < 4; ++r) o[lane][r].set(o[lane][4 + 3 * halves + r].bits()), sums[lane * 4 + r] = o[lane][r].at;
      }
      accumulate(a, b, type, sums, 1);
    });
  };
}

Semantics move_matrices(const Instruction& i) {
  return [loads = i.is("ldmatrix"), transposes = i.has("trans")](Operand* operands, int count) {
    as_warp(operands, [&](Operand** o) {
      for (int line = 0; line < 8 * (count - 1); ++line) {
        auto cells = (uint16_t*)(loads ? shared : shared_for_store)(o[line][loads ? count - 1 : 0].bits(), 16, 16);
        for (int cell = 0; cell < 8; ++cell) {
          int row = transposes ? cell : line % 8, column = transposes ? line % 8 : cell;
          uint16_t& held = ((uint16_t*)o[row * 4 + column / 2][line / 8 + !loads].at)[column % 2];
          if (loads) held = cells[cell];
          else cells[cell] = held;
        }
      }
    });
  };
}

// Rows `first` onwards (along M or N) of the matrix that a descriptor names.
Rows described(uint64_t descriptor, int first, int count, const Type& type, bool mn_major) {
  uint start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  uint base_offset = descriptor >> 49 & 7, width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
  uint piece = mn_major ? type.bytes : 16;
  Rows rows(count);
  for (int index = 0; index < count; ++index)
    for (uint byte = 0; byte < 32; byte += piece) {
      uint row = first + index, k = byte / type.bytes, along = row * type.bytes, at = start;
      if (!mn_major) at += row % 8 * width + row / 8 * stride + (width == 16 ? byte / 16 * leading : byte);
      else if (width == 16) at += along % 16 + along / 16 * stride + k % 8 * 16 + k / 8 * leading;
      else at += along % width + along / width * leading + k % 8 * width + k / 8 * stride;
      at ^= (((at >> 7) - base_offset) & (width / 16 - 1)) << 4;
      memcpy(&rows[index][byte], shared_for_async_read(self->block->rank << RANK_SHIFT | at, piece), piece);
    }
  return rows;
}

// The sums change only at the wait, and the operands must not change between the issue and then.
Semantics wgmma(const Instruction& i) {
  if (!(i.has("f32") || i.has("s32"))) return nullptr;
  return [type = Type(i), n = std::stoi(i.name.substr(i.name.find(".m64n") + 5))](Operand* operands, int count) {
    as_warp(operands, [&](Operand** o) {
      bool held = o[0][n / 2].size == 4;
      Operand* rest = o[0] + n / 2 + (held ? 4 : 1);
      for (int lane = 1; lane < 32; ++lane)
        for (int at = held ? n / 2 + 4 : n / 2; at < count; ++at)
          if (o[lane][at].bits() != o[0][at].bits()) fail("the lanes of a warp give different descriptors");
      uint64_t a_descriptor = o[0][n / 2].bits(), b_descriptor = rest[0].bits();
      bool keeps = rest[1].bits(), a_mn = type.bytes == 2 && !held && rest[4].bits();
      bool b_mn = type.bytes == 2 && o[0][count - 1].bits();
      float sign = type.bytes == 1 ? 1 : int(rest[2].bits()) * int(rest[3].bits());
      auto read_a = [=, first = self->index / 32 % 4 * 16] { return described(a_descriptor, first, 16, type, a_mn); };
      auto read_b = [=] { return described(b_descriptor, 0, n, type, b_mn); };
      Rows a = held ? fragment_a(o, n / 2) : read_a(), b = read_b();
      std::vector<void*> sums;
      for (int lane = 0; lane < 32; ++lane)
        for (int r = 0; r < n / 2; ++r) sums.push_back(o[lane][r].at);
      self->warp->products.open.push_back([=] {
        if (b != read_b()) fail("shared memory changed under a wgmma in flight");
        // A row of a that changed spoils only its own sums, which a kernel may be throwing away.
        Rows now = held ? a : read_a();
        for (size_t row = 0; row < a.size(); ++row)
          if (now[row] != a[row]) now[row].fill(GARBAGE);
        if (!keeps) for (void* sum : sums) memset(sum, 0, 4);
        accumulate(now, b, type, sums.data(), sign);
      });
    });
  };
}

}  // namespace

Semantics matrix_instruction(const Instruction& i) {
  if (i.is("mma.sync")) return mma(i);
  if (i.is("ldmatrix") || i.is("stmatrix")) return move_matrices(i);
  if (i.is("wgmma.mma_async")) return wgmma(i);
  if (i.is("wgmma.fence")) return [](Operand* o, int) { as_warp(o, [](Operand**) {}); };
  if (i.is("wgmma.commit_group")) return [](Operand* o, int) { as_warp(o, [](Operand**) { self->warp->products.commit(); }); };
  if (i.is("wgmma.wait_group"))
    return [](Operand* o, int) { as_warp(o, [&](Operand**) { self->warp->products.wait(o[0].bits()); }); };
  return nullptr;
}

}  // namespace emulator
