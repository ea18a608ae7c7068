// What a compiled kernel calls in the runtime library. It includes nothing, so that kernels compile quickly.
#pragma once

struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
using u64 = unsigned long long;

constexpr unsigned FULL_MASK = 0xffffffffu;
constexpr u64 POISON = 0x7ff77ff77ff77ff7;  // NaN in every float type, and a wild index in every integer one

// A place in the kernel's source. As a default argument it is the caller's.
struct Site {
  const char* file;
  int line;
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// What the lanes of a warp brought to one collective.
struct Exchange {
  u64 values[32];
  unsigned present, votes;
};

struct Kernel {
  void (*call)(const u64* arguments);
  unsigned char *static_begin, *static_end;
  int architecture, max_threads;
  char signature[512];
};

[[noreturn]] void fail_at(Site site, const char* format, ...);

const Exchange& exchange(const char* name, Site site, unsigned mask, u64 value);
int synchronize_block(Site site, bool vote);

unsigned char* dynamic_shared();
unsigned shared_address(Site site, const void* pointer);

extern float half_values[1 << 16];
unsigned short round_to_half(float value);

void copy_async(Site site, void* target, const void* source);
void commit_copies();
void wait_for_copies(int pending);

void barrier_init(Site site, u64* barrier, unsigned arrivals);
void barrier_arrive(Site site, u64* barrier, unsigned expected_bytes);
void barrier_wait(Site site, u64* barrier, unsigned parity);
void bulk_copy(Site site, void* target, const void* source, unsigned bytes, u64* barrier);

void load_matrices(Site site, unsigned* matrices, const void* row);
void warp_mma(Site site, float* sums, const unsigned* a, unsigned b0, unsigned b1);

void set_registers(Site site, int registers, bool grow);
void warpgroup_fence(Site site);
void warpgroup_mma(Site site, float* sums, int n_columns, u64 a, u64 b, bool accumulate);
void warpgroup_commit(Site site);
void warpgroup_wait(Site site, int pending);
}  // namespace emulator
