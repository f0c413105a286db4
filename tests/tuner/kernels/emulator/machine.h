// The emulated GPU. One cluster runs at a time, and each of its threads is a fiber.
#pragma once

#include <csetjmp>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernel.h"

namespace emulator {

using Action = std::function<void()>;
using Semantics = std::function<void(Operand*, int)>;

struct Instruction {
  std::string name;
  Semantics run;
  bool is(const std::string& start) const { return (name + ".").rfind(start + ".", 0) == 0; }
  bool has(const std::string& part) const { return (name + ".").find("." + part + ".") != std::string::npos; }
};

// Asynchronous work in committed groups. None of it happens until a wait demands it.
struct Groups {
  std::vector<Action> open;
  std::deque<std::vector<Action>> committed;
  void commit() { committed.push_back(std::move(open)); open.clear(); }
  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (auto& action : committed.front()) action();
  }
  bool idle() const {
    for (auto& group : committed) if (!group.empty()) return false;
    return open.empty();
  }
};

struct Barrier { int arrived = 0, generation = 0; };
struct Mbarrier { int expected, pending; long bytes = 0; int phase = 0; bool wanted = false; };
struct Block;

struct Warp {
  Barrier meeting;
  int live = 0;
  const Instruction* instruction = nullptr;
  Operand* operands[32] = {};
  Groups products;
};

struct Thread {
  Block* block;
  Warp* warp;
  int index;
  bool started = false, done = false;
  const Instruction* at = nullptr;
  int cluster_generation = 0;
  long fenced_at = 0;
  Groups copies, bulk_stores;
};

struct Write { const Thread* by = nullptr; long at = 0; };

struct Block {
  int index, rank, live;
  bool awaited_previous;
  std::vector<uchar> shared;
  std::vector<Write> writes;  // the last ordinary store to each 16 bytes, which needs a proxy fence
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  Barrier barriers[16];
  std::map<uint, Mbarrier> mbarriers;
};

// A copy that signals an mbarrier. It lands only once every thread is stuck and one of them waits for it.
struct Transfer { Block* block; Mbarrier* barrier; Action land; };

struct Cluster {
  std::vector<Block> blocks;
  Barrier barrier;
  int live = 0;
  std::deque<Transfer> transfers;
};

constexpr uint SHARED_START = 1024, RANK_SHIFT = 24;
constexpr int GARBAGE = 0xFF;  // a NaN in every float type
extern Cluster cluster;
extern Thread* self;
extern long ticks;  // grows whenever a thread gets anywhere

void yield();
template <class Condition> void await(Condition holds) {
  ++ticks;
  while (!holds()) yield();
  ++ticks;
}

// Waits for the whole warp, and has one lane act for all with every lane's operands.
void as_warp(Operand* operands, const std::function<void(Operand**)>& act);
Block& owner(uint address);
uchar* shared(uint address, long size, long alignment);
uchar* shared_for_store(uint address, long size, long alignment);
uchar* shared_for_async_read(uint address, long size);
float element(const void* bits, char kind);  // the first letter of f16, bf16, tf32, e4m3 or s8

Semantics common_instruction(const Instruction& instruction);
Semantics matrix_instruction(const Instruction& instruction);
Semantics hopper_instruction(const Instruction& instruction);

}  // namespace emulator
