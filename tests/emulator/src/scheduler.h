// What the parts of the runtime library share.
#pragma once
#include "runtime.h"

namespace emulator {
constexpr int MAX_THREADS = 1024, MAX_WARPS = 32;

// Threads that wait for something, as a mask of lanes for each warp.
struct Waiters {
  unsigned lanes[MAX_WARPS];
};

extern const Kernel* kernel;

[[noreturn]] void fail(const char* format, ...);

void run_block(u64 seed);
void wait_in(Waiters& waiters, const char* name, Site site);
// Woken threads run before the caller goes on, which exposes a signal given too early.
void wake(Waiters& waiters);

// Every thread of the warp or warpgroup brings its operands; one of them then runs the instruction for all.
using Instruction = void (*)(Site site, void* const* operands);
void run_as_warp(const char* name, Site site, void* operands, Instruction instruction);
void run_as_warpgroup(const char* name, Site site, void* operands, Instruction instruction);

void poison(void* begin, unsigned long bytes);
bool is_poison(const void* begin, unsigned long bytes);
bool is_shared(const void* pointer, unsigned long bytes);
void require_shared(Site site, const char* what, const void* pointer, unsigned long bytes,
                    unsigned alignment);
const unsigned char* shared_pointer(Site site, unsigned address, unsigned bytes);

void reset_copies();
void check_copies_finished();
void reset_warpgroups();
void check_warpgroups_finished();
}  // namespace emulator
