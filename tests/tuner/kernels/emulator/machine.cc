// Runs a launch. A warp runs as far as it can before another, picked at random, gets a turn, so that a missing
// barrier changes the result.
#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <numeric>
#include <random>

namespace emulator {

Cluster cluster;
Thread* self;
long ticks;
Index thread_index, block_index;

namespace {

constexpr size_t STACK_BYTES = 256 << 10;
struct Fiber { jmp_buf start, paused; };
struct Tensor { const char* start; long size; long writable; };

std::deque<Fiber> fibers;
std::vector<Tensor> tensors;
jmp_buf scheduler, failure;
std::string message;
void (*kernel)(uint64_t*);
uint64_t* arguments;
std::mt19937 chance;

Fiber& fiber_of(const Thread& thread) { return fibers[thread.block->rank * thread.block->threads.size() + thread.index]; }

void retire() {
  if (!self->bulk_stores.idle()) fail("the thread ends before its bulk stores have read shared memory");
  self->done = true;
  --self->warp->live, --self->block->live, --cluster.live, ++ticks;
  for (auto& transfer : cluster.transfers)
    if (!transfer.block->live) fail("the block ends while a copy into its shared memory is under way");
}

// Contexts only make the stacks: switching with them would cost a system call each time.
void fiber_main() {
  if (_setjmp(fibers.back().start)) {
    kernel(arguments);
    retire();
  }
  _longjmp(scheduler, 1);
}

void add_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  fibers.emplace_back();
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(Thread& thread) {
  self = &thread;
  thread_index.x = thread.index, block_index.x = thread.block->index;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(fiber_of(thread).paused, 1);
  thread.started = true;
  _longjmp(fiber_of(thread).start, 1);
}

void run_warp(Block& block, size_t warp) {
  for (long before = -1; before != ticks;) {
    before = ticks;
    size_t order = chance() % 32;
    for (size_t lane = 0; lane < 32; ++lane) {
      size_t index = warp * 32 + (lane ^ order);
      if (index < block.threads.size() && !block.threads[index].done) resume(block.threads[index]);
    }
  }
}

void land_a_transfer() {
  for (auto transfer = cluster.transfers.begin(); transfer != cluster.transfers.end(); ++transfer)
    if (transfer->barrier->wanted) {
      Action land = std::move(transfer->land);
      cluster.transfers.erase(transfer);
      return land();
    }
  std::string stuck;
  for (auto& block : cluster.blocks) {
    const Instruction* last = nullptr;
    for (auto& thread : block.threads)
      if (!thread.done && thread.at != last) {
        last = thread.at;
        stuck += "\n  block " + std::to_string(block.index) + " from thread " + std::to_string(thread.index) + ": " + last->name;
      }
  }
  self = nullptr;
  fail("deadlock:%s", stuck.c_str());
}

void run_cluster(int first, int size, int threads, int shared_bytes, bool overlaps) {
  cluster = Cluster();
  cluster.blocks.resize(size);
  cluster.live = size * threads;
  std::vector<std::pair<Block*, int>> warps;
  for (int rank = 0; rank < size; ++rank) {
    Block& block = cluster.blocks[rank];
    block.index = first + rank, block.rank = rank, block.live = threads, block.awaited_previous = !overlaps;
    block.shared.assign(shared_bytes, GARBAGE);
    block.writes.resize(shared_bytes / 16 + 1);
    block.warps.resize((threads + 31) / 32);
    for (int index = 0; index < threads; ++index) {
      block.threads.push_back({&block, &block.warps[index / 32], index});
      if (!block.warps[index / 32].live++) warps.push_back({&block, index / 32});
    }
  }
  while (cluster.live) {
    long before = ticks;
    std::shuffle(warps.begin(), warps.end(), chance);
    for (auto [block, warp] : warps) run_warp(*block, warp);
    if (ticks == before) land_a_transfer();
  }
}

}  // namespace

void fail(const char* format, ...) {
  char text[2048];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  message = text;
  if (self) message += " (block " + std::to_string(self->block->index) + ", thread " + std::to_string(self->index) +
                       (self->at ? ", at or after " + self->at->name : "") + ")";
  _longjmp(failure, 1);
}

void yield() {
  if (!_setjmp(fiber_of(*self).paused)) _longjmp(scheduler, 1);
}

void as_warp(Operand* operands, const std::function<void(Operand**)>& act) {
  Warp& warp = *self->warp;
  if (warp.meeting.arrived++ && warp.instruction != self->at)
    fail("the warp has diverged: other lanes are at %s", warp.instruction->name.c_str());
  warp.instruction = self->at;
  warp.operands[self->index % 32] = operands;
  int generation = warp.meeting.generation;
  await([&] { return warp.meeting.generation != generation || warp.meeting.arrived == warp.live; });
  if (warp.meeting.generation != generation) return;
  if (warp.live < 32 && self->at->has("aligned")) fail("the instruction needs a whole warp");
  act(warp.operands);
  std::fill_n(warp.operands, 32, nullptr);
  warp.meeting = {0, generation + 1};
}

void check_global(const void* pointer, long size, long alignment, bool writes) {
  auto address = (const char*)pointer;
  if (!self->block->awaited_previous) fail("global memory is touched before griddepcontrol.wait");
  if ((uint64_t)address % alignment) fail("misaligned global access of %ld bytes", size);
  const Tensor* nearest = &tensors[0];
  auto gap = [&](const Tensor& tensor) { return std::max(tensor.start - address, address + size - tensor.start - tensor.size); };
  for (auto& tensor : tensors) if (gap(tensor) < gap(*nearest)) nearest = &tensor;
  if (gap(*nearest) > 0)
    fail("global access out of bounds: %ld bytes at offset %ld of argument %ld, which has %ld", size,
         address - nearest->start, nearest - &tensors[0], nearest->size);
  if (writes && !nearest->writable) fail("argument %ld is an input, and is written", nearest - &tensors[0]);
}

uchar* shared_base() { return self->block->shared.data(); }

// As on the GPU, a block's own addresses are also valid in the cluster's window.
uint shared_address(const void* pointer) {
  return (self->block->rank << RANK_SHIFT) + SHARED_START + ((const uchar*)pointer - shared_base());
}

Block& owner(uint address) {
  if (address >> RANK_SHIFT >= cluster.blocks.size()) fail("shared address %#x is out of bounds of the cluster", address);
  Block& block = cluster.blocks[address >> RANK_SHIFT];
  if (!block.live) fail("shared memory of block %d is used after that block has ended", block.index);
  return block;
}

uchar* shared(uint address, long size, long alignment) {
  Block& block = owner(address);
  long offset = long(address % (1 << RANK_SHIFT)) - SHARED_START;
  if (offset < 0 || offset + size > (long)block.shared.size())
    fail("shared access out of bounds: %ld bytes at offset %ld of %zu", size, offset, block.shared.size());
  if (offset % alignment) fail("misaligned shared access of %ld bytes at offset %ld", size, offset);
  return block.shared.data() + offset;
}

uchar* shared_for_store(uint address, long size, long alignment) {
  uchar* at = shared(address, size, alignment);
  Block& block = owner(address);
  block.writes[(at - block.shared.data()) / 16] = {self, ++ticks};
  return at;
}

uint64_t special_register(const char* text) {
  std::string name = text;
  if (name == "cluster_ctarank" || name == "cluster_ctaid.x") return self->block->rank;
  if (name == "cluster_nctarank") return cluster.blocks.size();
  if (name == "clusterid.x") return self->block->index / cluster.blocks.size();
  if (name == "laneid") return self->index % 32;
  fail("register %s is not emulated", text);
}

const Instruction* decode(const char* name) {
  static std::map<std::string, Instruction> known;
  Instruction& instruction = known[name];
  instruction.name = name;
  for (auto table : {hopper_instruction, matrix_instruction, common_instruction})
    if (!instruction.run) instruction.run = table(instruction);
  if (!instruction.run) instruction.run = [](Operand*, int) { fail("the instruction is not emulated"); };
  return &instruction;
}

void execute(const Instruction* instruction, Operand* operands, int count) {
  self->at = instruction;
  instruction->run(operands, count);
}

// `memory` has a start, a size and whether it may be written, for each tensor.
extern "C" void set_memory(const long* memory, int count, int seed) {
  tensors.assign((const Tensor*)memory, (const Tensor*)memory + count);
  chance.seed(seed);
}

// Returns what went wrong, or null.
extern "C" const char* launch(void (*entry)(uint64_t*), uint64_t* values, int blocks, int threads, int cluster_size,
                              int shared_bytes, int overlaps) {
  kernel = entry, arguments = values;
  while (fibers.size() < size_t(cluster_size * threads)) add_fiber();
  std::vector<int> order(blocks / cluster_size);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), chance);
  if (_setjmp(failure)) return message.c_str();
  for (int index : order) run_cluster(index * cluster_size, cluster_size, threads, shared_bytes, overlaps);
  return nullptr;
}

}  // namespace emulator
