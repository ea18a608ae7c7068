// The threads of one block, as fibers. A warp runs as far as it can before another, chosen at random, gets
// a turn, and so does a lane within its warp: the order in which a missing barrier does the most harm.
#include "scheduler.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
extern const u64* arguments;

namespace {
constexpr long STACK_BYTES = 256 << 10, STACK_GUARD_BYTES = 64 << 10;

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)
// swapcontext makes a system call, which would be most of the cost of a shuffle.
using Context = void*;
extern "C" void swap_stacks(Context* from, Context* to);
asm(R"(
  .pushsection .text
swap_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

void make_context(Context& context, char* stack, long bytes, void (*start)()) {
  void** top = (void**)(stack + bytes);
  top[-2] = (void*)start;
  context = top - 8;
}
#else
using Context = ucontext_t;
void swap_stacks(Context* from, Context* to) { swapcontext(from, to); }

void make_context(Context& context, char* stack, long bytes, void (*start)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, (size_t)bytes};
  makecontext(&context, start, 0);
}
#endif

struct Thread {
  Context context;
  const char* waits_in;
  Site site;
};

// A collective that some threads have reached.
struct Meeting {
  const char* name;
  Site site;
  int arrived;
};

struct Warp {
  unsigned alive, ready, turn;
  bool descending;
  Meeting meeting;
  Exchange exchanges[2];  // a lane can be one collective ahead of the others, never two
};

Context launcher;
Thread threads[MAX_THREADS];
void* operands_of[MAX_THREADS];
Warp warps[MAX_WARPS];
Meeting block_meeting, warpgroup_meetings[MAX_WARPS / 4];
int n_warps, n_alive, block_votes, counted_votes;
u64 random_state;

unsigned random_below(unsigned limit) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * limit >> 32;
}

[[noreturn]] void report_deadlock() {
  char text[600] = "";
  const Thread* previous = nullptr;
  for (unsigned index = 0; index < blockDim.x && strlen(text) < 400; ++index) {
    const Thread& thread = threads[index];
    if (!(warps[index / 32].alive >> index % 32 & 1)) continue;
    if (previous && previous->site.line == thread.site.line && previous->waits_in == thread.waits_in)
      continue;
    snprintf(text + strlen(text), 200, "; thread %u waits in %s at %s:%d", index, thread.waits_in,
             basename(thread.site.file), thread.site.line);
    previous = &thread;
  }
  fail("deadlock%s", text);
}

int choose_warp() {
  int candidates[MAX_WARPS], count = 0;
  for (int index = 0; index < n_warps; ++index)
    if (warps[index].ready) candidates[count++] = index;
  if (!count) report_deadlock();
  return candidates[random_below(count)];
}

void switch_to_warp(Context* from, int index) {
  if (!warps[index].ready) index = choose_warp();
  Warp& warp = warps[index];
  int lane = warp.descending ? 31 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
  warp.ready &= ~(1u << lane);
  threadIdx.x = 32 * index + lane;
  if (from != &threads[threadIdx.x].context) swap_stacks(from, &threads[threadIdx.x].context);
}

void suspend(const char* name, Site site, int next_warp) {
  Thread& thread = threads[threadIdx.x];
  thread.waits_in = name;
  thread.site = site;
  switch_to_warp(&thread.context, next_warp);
}

void join(Meeting& meeting, const char* name, Site site) {
  if (!meeting.arrived++) {
    meeting.name = name;
    meeting.site = site;
  } else if (meeting.site.line != site.line || (meeting.name != name && strcmp(meeting.name, name))) {
    fail_at(site, "divergent %s: other threads wait in %s at %s:%d", name, meeting.name,
            basename(meeting.site.file), meeting.site.line);
  }
}

void release(Meeting& meeting, int first_warp, int count) {
  meeting.arrived = 0;
  for (Warp* warp = warps + first_warp; count--; ++warp) {
    warp->ready = warp->alive;
    warp->descending = random_below(2);
  }
}

bool finish_exchange(int index) {
  Warp& warp = warps[index];
  if (!warp.alive || warp.exchanges[warp.turn].present != warp.alive) return false;
  warp.turn ^= 1;
  warp.exchanges[warp.turn].present = warp.exchanges[warp.turn].votes = 0;
  release(warp.meeting, index, 1);
  return true;
}

bool finish_block_barrier() {
  if (block_meeting.arrived != n_alive) return false;
  counted_votes = block_votes;
  block_votes = 0;
  release(block_meeting, 0, n_warps);
  return true;
}

// As on sm_70 and later, barriers and shuffles do not wait for threads that have returned.
void run_thread() {
  kernel->call(arguments);
  int index = threadIdx.x / 32;
  Context* context = &threads[threadIdx.x].context;
  warps[index].alive &= ~(1u << threadIdx.x % 32);
  if (!--n_alive) swap_stacks(context, &launcher);
  finish_exchange(index);
  switch_to_warp(context, finish_block_barrier() ? choose_warp() : index);
}

char* stack_of(int thread) {
  static char* stacks[MAX_THREADS];
  if (!stacks[thread]) {
    void* memory =
        mmap(nullptr, STACK_GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail("no memory for a thread's stack");
    stacks[thread] = (char*)memory + STACK_GUARD_BYTES;
    mprotect(stacks[thread], STACK_BYTES, PROT_READ | PROT_WRITE);
  }
  return stacks[thread];
}

void run_together(Meeting& meeting, int count, const char* name, Site site, void* operands,
                  Instruction instruction) {
  int index = threadIdx.x / 32, first = index & -count;
  if (first + count > n_warps || warps[index].alive != FULL_MASK)
    fail_at(site, "%s needs all %d threads, but some have returned or do not exist", name, 32 * count);
  join(meeting, name, site);
  operands_of[threadIdx.x] = operands;
  if (meeting.arrived == 32 * count) {
    instruction(site, operands_of + 32 * first);
    release(meeting, first, count);
  }
  suspend(name, site, index);
}
}  // namespace

void run_block(u64 seed) {
  random_state = seed;
  n_alive = blockDim.x;
  n_warps = (n_alive + 31) / 32;
  block_votes = 0;
  for (Meeting& meeting : warpgroup_meetings) meeting.arrived = 0;
  for (int index = 0; index < n_warps; ++index) {
    Warp& warp = warps[index];
    int n_lanes = n_alive - 32 * index;
    warp.alive = n_lanes < 32 ? (1u << n_lanes) - 1 : FULL_MASK;
    warp.meeting.arrived = warp.exchanges[warp.turn].present = warp.exchanges[warp.turn].votes = 0;
  }
  // The stacks start at different offsets, or all would share a few cache sets.
  for (int index = 0; index < n_alive; ++index)
    make_context(threads[index].context, stack_of(index), STACK_BYTES - index % 64 * 320, run_thread);
  release(block_meeting, 0, n_warps);
  switch_to_warp(&launcher, choose_warp());
}

const Exchange& exchange(const char* name, Site site, unsigned mask, u64 value) {
  if (mask != FULL_MASK) fail_at(site, "%s is emulated only with a full mask", name);
  int index = threadIdx.x / 32, lane = threadIdx.x % 32;
  Warp& warp = warps[index];
  join(warp.meeting, name, site);
  Exchange& current = warp.exchanges[warp.turn];
  current.values[lane] = value;
  current.present |= 1u << lane;
  current.votes |= unsigned(value != 0) << lane;
  finish_exchange(index);
  suspend(name, site, index);
  return current;
}

int synchronize_block(Site site, bool vote) {
  join(block_meeting, "__syncthreads", site);
  block_votes += vote;
  suspend("__syncthreads", site, finish_block_barrier() ? choose_warp() : threadIdx.x / 32);
  return counted_votes;
}

void run_as_warp(const char* name, Site site, void* operands, Instruction instruction) {
  run_together(warps[threadIdx.x / 32].meeting, 1, name, site, operands, instruction);
}

void run_as_warpgroup(const char* name, Site site, void* operands, Instruction instruction) {
  run_together(warpgroup_meetings[threadIdx.x / 128], 4, name, site, operands, instruction);
}

void wait_in(Waiters& waiters, const char* name, Site site) {
  waiters.lanes[threadIdx.x / 32] |= 1u << threadIdx.x % 32;
  suspend(name, site, threadIdx.x / 32);
}

void wake(Waiters& waiters) {
  int woken = -1;
  for (int index = 0; index < n_warps; ++index) {
    if (waiters.lanes[index]) woken = index;
    warps[index].ready |= waiters.lanes[index];
    waiters.lanes[index] = 0;
  }
  if (woken < 0) return;
  warps[threadIdx.x / 32].ready |= 1u << threadIdx.x % 32;
  switch_to_warp(&threads[threadIdx.x].context, woken);
}
}  // namespace emulator
