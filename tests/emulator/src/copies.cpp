// Asynchronous copies and mbarriers. A copy poisons its target at once and lands as late as it may.
#include <string.h>

#include "scheduler.h"

namespace emulator {
namespace {
constexpr unsigned MAX_COPIES = 256, MAX_BARRIERS = 64, MAX_COUNT = (1 << 20) - 1;

struct Copy {
  void* target;
  const void* source;
  unsigned bytes, group;
};

struct CopyQueue {
  unsigned issued, landed, n_groups;
};

struct Barrier {
  const u64* address;
  unsigned arrivals, pending_arrivals, parity, n_copies;
  long pending_bytes;
  Waiters waiters;
  Copy copies[MAX_COPIES];
};

CopyQueue queues[MAX_THREADS];
Copy queued_copies[MAX_COPIES][MAX_THREADS];
Barrier barriers[MAX_BARRIERS];
unsigned n_barriers;

void begin_copy(Site site, void* target, const void* source, unsigned bytes) {
  require_shared(site, "a copy's target", target, bytes, 16);
  if (is_shared(source, 1)) fail_at(site, "a copy's source lies in shared memory");
  if ((unsigned long)source % 16) fail_at(site, "a copy's source is misaligned");
  // A copy that nobody waits for still reads its source.
  ((const volatile char*)source)[0];
  ((const volatile char*)source)[bytes - 1];
  poison(target, bytes);
}

Barrier& find_barrier(Site site, const u64* address) {
  for (unsigned index = 0; index < n_barriers; ++index) {
    if (barriers[index].address != address) continue;
    if (*address != index) fail_at(site, "the mbarrier has been overwritten");
    return barriers[index];
  }
  fail_at(site, "the mbarrier is not initialised");
}

bool finish_phase(Barrier& barrier) {
  if (barrier.pending_arrivals || barrier.pending_bytes) return false;
  barrier.parity ^= 1;
  barrier.pending_arrivals = barrier.arrivals;
  return true;
}

void land_oldest_copy(Barrier& barrier) {
  Copy copy = barrier.copies[0];
  memmove(barrier.copies, barrier.copies + 1, --barrier.n_copies * sizeof copy);
  memcpy(copy.target, copy.source, copy.bytes);
  barrier.pending_bytes -= copy.bytes;
  if (finish_phase(barrier)) wake(barrier.waiters);
}
}  // namespace

void reset_copies() {
  memset(queues, 0, blockDim.x * sizeof *queues);
  n_barriers = 0;
}

void check_copies_finished() {
  for (unsigned index = 0; index < n_barriers; ++index)
    if (barriers[index].n_copies) fail("the block ended without waiting for a bulk copy");
}

void copy_async(Site site, void* target, const void* source) {
  begin_copy(site, target, source, 16);
  if (kernel->architecture < 80) {
    memcpy(target, source, 16);
    return;
  }
  CopyQueue& queue = queues[threadIdx.x];
  if (queue.issued - queue.landed == MAX_COPIES) fail_at(site, "too many copies in flight to emulate");
  queued_copies[queue.issued++ % MAX_COPIES][threadIdx.x] = {target, source, 16, queue.n_groups};
}

void commit_copies() { ++queues[threadIdx.x].n_groups; }

void wait_for_copies(int pending) {
  for (CopyQueue& queue = queues[threadIdx.x]; queue.landed < queue.issued; ++queue.landed) {
    const Copy& copy = queued_copies[queue.landed % MAX_COPIES][threadIdx.x];
    if (copy.group + pending >= queue.n_groups) break;
    memcpy(copy.target, copy.source, 16);
  }
}

void barrier_init(Site site, u64* address, unsigned arrivals) {
  require_shared(site, "the mbarrier", address, 8, 8);
  if (arrivals < 1 || arrivals > MAX_COUNT) fail_at(site, "an mbarrier cannot count %u arrivals", arrivals);
  for (unsigned index = 0; index < n_barriers; ++index)
    if (barriers[index].address == address) fail_at(site, "the mbarrier is initialised twice");
  if (n_barriers == MAX_BARRIERS) fail_at(site, "too many mbarriers to emulate");
  *address = n_barriers;
  Barrier& barrier = barriers[n_barriers++];
  barrier.address = address;
  barrier.arrivals = barrier.pending_arrivals = arrivals;
  barrier.parity = barrier.n_copies = barrier.pending_bytes = 0;
  barrier.waiters = {};
}

void barrier_arrive(Site site, u64* address, unsigned expected_bytes) {
  Barrier& barrier = find_barrier(site, address);
  if (!barrier.pending_arrivals) fail_at(site, "more arrivals than the mbarrier's phase expects");
  barrier.pending_bytes += expected_bytes;
  if (barrier.pending_bytes > MAX_COUNT) fail_at(site, "an mbarrier cannot count so many bytes");
  --barrier.pending_arrivals;
  if (finish_phase(barrier)) wake(barrier.waiters);
}

void barrier_wait(Site site, u64* address, unsigned parity) {
  if (parity > 1) fail_at(site, "a phase's parity is 0 or 1, not %u", parity);
  Barrier& barrier = find_barrier(site, address);
  while (barrier.parity == parity) {
    if (barrier.n_copies)
      land_oldest_copy(barrier);
    else
      wait_in(barrier.waiters, "barrier_wait", site);
  }
}

void bulk_copy(Site site, void* target, const void* source, unsigned bytes, u64* address) {
  if (!bytes || bytes % 16) fail_at(site, "a bulk copy of %u bytes is not a positive multiple of 16", bytes);
  Barrier& barrier = find_barrier(site, address);
  begin_copy(site, target, source, bytes);
  if (barrier.n_copies == MAX_COPIES) fail_at(site, "too many copies in flight to emulate");
  barrier.copies[barrier.n_copies++] = {target, source, bytes, 0};
  wake(barrier.waiters);
}
}  // namespace emulator
