// Clusters, mbarriers and bulk copies.
#include "machine.h"

namespace emulator {
namespace {

// As tensor_map.py writes it.
struct TensorMap { uchar* base; long strides[4]; int extents[5], box[5], steps[5], rank, item, swizzle, rounds_to_tf32; };

// A run of bytes in a bulk copy. `global` is null outside the tensor.
struct Piece { uint shared; uchar* global; int size; };

uint in_block(uint address, uint rank) { return address % (1 << RANK_SHIFT) | rank << RANK_SHIFT; }

Mbarrier& mbarrier(uint address) {
  auto& known = owner(address).mbarriers;
  auto found = known.find(address);
  if (found == known.end()) fail("the mbarrier at %#x has not been initialised", address);
  if (*(uint64_t*)shared(address, 8, 8)) fail("the mbarrier at %#x has been overwritten", address);
  return found->second;
}

void settle(Mbarrier& barrier, int arrivals, long bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes, ++ticks;
  if (barrier.pending < 0) fail("an mbarrier gets more arrivals than it expects");
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.expected, barrier.phase ^= 1, barrier.wanted = false;
}

Semantics mbarrier_instruction(const Instruction& i) {
  if (i.has("init")) return [](Operand* o, int) {
    memset(shared(o[0].bits(), 8, 8), 0, 8);
    self->block->mbarriers[o[0].bits()] = {int(o[1].bits()), int(o[1].bits())};
  };
  if (i.has("arrive")) return [expects = i.has("expect_tx"), remote = i.has("shared::cluster")](Operand* o, int count) {
    if (!remote && &owner(o[1].bits()) != self->block) fail("another block's mbarrier needs shared::cluster");
    settle(mbarrier(o[1].bits()), count > 2 && !expects ? o[2].bits() : 1, expects ? o[2].bits() : 0);
  };
  if (i.has("expect_tx")) return [](Operand* o, int) { settle(mbarrier(o[0].bits()), 0, o[1].bits()); };
  if (i.has("parity")) return [](Operand* o, int) {
    if (o[2].bits() > 1) fail("a parity is 0 or 1");
    Mbarrier& barrier = mbarrier(o[1].bits());
    auto passed = [&] { return barrier.phase != int(o[2].bits()); };
    if (!passed()) barrier.wanted = true, yield();
    ticks += passed();
    o[0].set(passed());
  };
  return nullptr;
}

std::vector<Piece> box_pieces(const TensorMap& map, const Operand* corner, uint start, bool writes) {
  if (int(corner[0].bits()) * map.item % 16) fail("a box must start on a multiple of 16 bytes in global memory");
  if (start % 128) fail("a box must start on a multiple of 128 bytes in shared memory");
  int counts[5], total = 1, run = 16 / map.item;
  for (int axis = 0; axis < map.rank; ++axis) {
    total *= counts[axis] = (map.box[axis] + map.steps[axis] - 1) / map.steps[axis];
    if (writes && int(corner[axis].bits()) < 0) fail("a stored box may not start at a negative coordinate");
  }
  std::vector<Piece> pieces;
  for (int index = 0; index < total; index += run) {
    long offset = 0, inside = run;
    for (int axis = 0, rest = index; axis < map.rank; rest /= counts[axis++]) {
      long at = int(corner[axis].bits()) + rest % counts[axis] * map.steps[axis];
      if (at < 0 || at >= map.extents[axis]) inside = 0;
      else if (!axis) inside = std::min(inside, map.extents[0] - at);
      offset += at * (axis ? map.strides[axis - 1] : map.item);
    }
    uint address = start + index * map.item;
    address ^= (address >> 7 & (map.swizzle / 16 - 1)) << 4;
    int size = inside * map.item;
    if (size) check_global(map.base + offset, size, 16, writes), pieces.push_back({address, map.base + offset, size});
    if (size < 16) pieces.push_back({address + size, nullptr, 16 - size});
  }
  return pieces;
}

std::vector<Piece> plain_pieces(uchar* global, uint start, uint size, bool writes) {
  if (size % 16 || start % 16 || !size) fail("a bulk copy moves multiples of 16 bytes");
  check_global(global, size, 16, writes);
  std::vector<Piece> pieces;
  for (uint at = 0; at < size; at += 16) pieces.push_back({start + at, global + at, 16});
  return pieces;
}

void start_load(const std::vector<Piece>& pieces, uint signal, uint rank, bool rounds) {
  for (auto& piece : pieces) memset(shared(in_block(piece.shared, rank), piece.size, 1), GARBAGE, piece.size);
  Block* block = &owner(in_block(signal, rank));
  Mbarrier* barrier = &mbarrier(in_block(signal, rank));
  cluster.transfers.push_back({block, barrier, [=] {
    long bytes = 0;
    for (auto& piece : pieces) {
      uchar* to = shared(in_block(piece.shared, rank), piece.size, 1);
      piece.global ? memcpy(to, piece.global, piece.size) : memset(to, 0, piece.size);
      for (int at = 0; rounds && at < piece.size / 4; ++at) ((uint*)to)[at] = (((uint*)to)[at] + 0x1000) & ~0x1FFFu;
      block->writes[(to - block->shared.data()) / 16] = {};
      bytes += piece.size;
    }
    settle(*barrier, 0, -bytes);
  }});
}

void start_store(const std::vector<Piece>& pieces) {
  std::vector<uchar> issued;
  for (auto& piece : pieces)
    if (piece.global) issued.insert(issued.end(), shared_for_async_read(piece.shared, piece.size), shared(piece.shared, piece.size, 1) + piece.size);
  self->bulk_stores.open.push_back([=] {
    const uchar* data = issued.data();
    for (auto& piece : pieces) {
      if (!piece.global) continue;
      if (memcmp(data, shared(piece.shared, piece.size, 1), piece.size)) fail("shared memory changed under a bulk store in flight");
      memcpy(piece.global, data, piece.size);
      data += piece.size;
    }
  });
}

Semantics bulk_copy(const Instruction& i) {
  int rank = i.has("tensor") ? i.name[i.name.find(".tensor.") + 8] - '0' : 0;
  auto map_of = [=](const Operand& pointer) -> const TensorMap& {
    auto& map = *(const TensorMap*)pointer.bits();
    if (map.rank != rank) fail("the tensor map has %d axes", map.rank);
    return map;
  };
  if (i.has("bulk_group")) return [=](Operand* o, int) {
    start_store(rank ? box_pieces(map_of(o[0]), o + 1, o[1 + rank].bits(), true)
                     : plain_pieces((uchar*)o[0].bits(), o[1].bits(), o[2].bits(), true));
  };
  if (!i.has("global") || i.has("im2col")) return nullptr;
  return [=, multicast = i.has("multicast::cluster")](Operand* o, int) {
    auto pieces = rank ? box_pieces(map_of(o[1]), o + 2, o[0].bits(), false)
                       : plain_pieces((uchar*)o[1].bits(), o[0].bits(), o[2].bits(), false);
    Operand* signal = o + 2 + std::max(rank, 1);
    uint targets = multicast ? signal[1].bits() : 1 << owner(o[0].bits()).rank;
    for (uint target = 0; target < 16; ++target)
      if (targets >> target & 1) start_load(pieces, signal->bits(), target, rank && map_of(o[1]).rounds_to_tf32);
  };
}

void arrive_after_copies(Operand* o, bool counted) {
  Mbarrier* barrier = &mbarrier(o[0].bits());
  barrier->pending += !counted;
  self->copies.commit();
  cluster.transfers.push_back({self->block, barrier, [=, copies = self->copies]() mutable {
    copies.wait(0);
    settle(*barrier, 1, 0);
  }});
  self->copies = {};
}

void await_cluster(Operand*, int) {
  await([] {
    Barrier& barrier = cluster.barrier;
    if (barrier.arrived >= cluster.live) barrier = {0, barrier.generation + 1};
    return barrier.generation != self->cluster_generation;
  });
}

}  // namespace

uchar* shared_for_async_read(uint address, long size) {
  uchar* at = shared(address, size, 1);
  Write write = self->block->writes[(at - shared_base()) / 16];
  if (write.by && write.by->fenced_at < write.at && self->fenced_at < write.at)
    fail("thread %d stored to shared memory without fence.proxy.async before this read", write.by->index);
  return at;
}

Semantics hopper_instruction(const Instruction& i) {
  if (i.is("mbarrier")) return mbarrier_instruction(i);
  if (i.is("cp.async.mbarrier.arrive")) return [counted = i.has("noinc")](Operand* o, int) { arrive_after_copies(o, counted); };
  if (i.is("cp.async.bulk.commit_group")) return [](Operand*, int) { self->bulk_stores.commit(); };
  if (i.is("cp.async.bulk.wait_group")) return [](Operand* o, int) { self->bulk_stores.wait(o[0].bits()); };
  if (i.is("cp.async.bulk") && !i.has("prefetch")) return bulk_copy(i);
  if (i.is("fence.proxy.async")) return [](Operand*, int) { self->fenced_at = ++ticks; };
  if (i.is("mapa")) return [](Operand* o, int) { o[0].set(in_block(o[1].bits(), o[2].bits())); };
  if (i.is("barrier.cluster.wait")) return await_cluster;
  if (i.is("barrier.cluster.arrive"))
    return [](Operand*, int) { self->cluster_generation = cluster.barrier.generation, ++cluster.barrier.arrived, ++ticks; };
  if (i.is("elect.sync")) return [](Operand* o, int count) {
    as_warp(o, [](Operand**) {});
    o[0].set(0), o[count - 2].set(self->index % 32 == 0);
  };
  return nullptr;
}

}  // namespace emulator
