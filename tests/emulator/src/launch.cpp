// One launch: shared memory, the order of blocks, and turning every fault into a message for Python.
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <vector>

#include "scheduler.h"

namespace emulator {
const Kernel* kernel;
const u64* arguments;

struct Fault {
  char message[1024];
  u64 address, instruction;  // of a bad access
};

namespace {
constexpr unsigned long WINDOW_BYTES = 256 << 10, RESERVED_BYTES = 1024;
const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGVTALRM};

Fault* fault;
sigjmp_buf escape;
pid_t launching_thread;
struct sigaction previous_actions[NSIG];
unsigned char* dynamic_begin;
unsigned long dynamic_bytes;

unsigned long round_up(unsigned long bytes) { return (bytes + 1023) & -1024ul; }
unsigned long static_bytes() { return kernel->static_end - kernel->static_begin; }
unsigned dynamic_address() { return RESERVED_BYTES + round_up(static_bytes()); }

bool lies_in(const void* pointer, unsigned long bytes, const unsigned char* begin, unsigned long size) {
  return bytes <= size && (unsigned long)pointer - (unsigned long)begin <= size - bytes;
}

[[noreturn]] void leave(const char* place, const char* format, va_list values) {
  char text[800];
  vsnprintf(text, sizeof text, format, values);
  snprintf(fault->message, sizeof fault->message, "%s (%sblock %u, thread %u)", text, place, blockIdx.x,
           threadIdx.x);
  siglongjmp(escape, 1);
}

void on_signal(int number, siginfo_t* details, void* context) {
  if (gettid() != launching_thread) {  // another thread's crash: it recurs, under the usual handler
    sigaction(number, &previous_actions[number], nullptr);
    return;
  }
#ifdef __x86_64__
  fault->instruction = ((ucontext_t*)context)->uc_mcontext.gregs[REG_RIP];
#endif
  if (number == SIGVTALRM) fail("the block ran out of time");
  if (number != SIGSEGV && number != SIGBUS) fail("trap");
  fault->address = (u64)details->si_addr;
  long offset = (unsigned char*)details->si_addr - dynamic_begin;
  if (labs(offset) < 2 * (long)WINDOW_BYTES)
    fail("out-of-bounds access at byte %ld of %lu of dynamic shared memory", offset, dynamic_bytes);
  fail("out-of-bounds access");
}

// Catches this thread's faults and endless loops while it lives.
struct Watch {
  stack_t previous_stack;
  timer_t timer;

  Watch() {
    static char memory[1 << 17];
    launching_thread = gettid();
    stack_t stack = {memory, 0, sizeof memory};
    sigaltstack(&stack, &previous_stack);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int number : SIGNALS) sigaction(number, &action, &previous_actions[number]);
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = launching_thread;
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
  }

  void allow(double seconds) {
    itimerspec limit = {{}, {(long)seconds, (long)((seconds - (long)seconds) * 1e9)}};
    timer_settime(timer, 0, &limit, nullptr);
  }

  ~Watch() {
    timer_delete(timer);
    for (int number : SIGNALS) sigaction(number, &previous_actions[number], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }
};

// Dynamic shared memory ends as near a guard as its alignment allows. The rest is checked for writes.
void place_dynamic_shared(unsigned long bytes) {
  static unsigned char* end = [] {
    auto memory =
        (unsigned char*)mmap(nullptr, 5 * WINDOW_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory + 2 * WINDOW_BYTES, WINDOW_BYTES, PROT_READ | PROT_WRITE);
    return memory + 3 * WINDOW_BYTES;
  }();
  dynamic_bytes = bytes;
  dynamic_begin = end - round_up(bytes);
}

void run_checked_block(unsigned index, u64 seed) {
  blockIdx.x = index;
  poison(kernel->static_begin, static_bytes());
  poison(dynamic_begin - RESERVED_BYTES, RESERVED_BYTES + round_up(dynamic_bytes));
  reset_copies();
  reset_warpgroups();
  run_block(seed);
  check_copies_finished();
  check_warpgroups_finished();
  if (!is_poison(dynamic_begin - RESERVED_BYTES, RESERVED_BYTES) ||
      !is_poison(dynamic_begin + dynamic_bytes, round_up(dynamic_bytes) - dynamic_bytes))
    fail("out-of-bounds write beside the %lu bytes of dynamic shared memory", dynamic_bytes);
}

unsigned char poison_byte(unsigned long address) { return POISON >> address % 2 * 8 & 0xff; }
}  // namespace

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  leave("", format, values);
}

void fail_at(Site site, const char* format, ...) {
  char place[128];
  snprintf(place, sizeof place, "%s:%d, ", basename(site.file), site.line);
  va_list values;
  va_start(values, format);
  leave(place, format, values);
}

void poison(void* begin, unsigned long bytes) {
  std::fill_n((unsigned short*)begin, bytes / 2, (unsigned short)POISON);
}

bool is_poison(const void* begin, unsigned long bytes) {
  unsigned char difference = 0;
  for (auto byte = (const unsigned char*)begin; bytes--; ++byte)
    difference |= *byte ^ poison_byte((unsigned long)byte);
  return !difference;
}

unsigned char* dynamic_shared() { return dynamic_begin; }

bool is_shared(const void* pointer, unsigned long bytes) {
  return lies_in(pointer, bytes, dynamic_begin, dynamic_bytes) ||
         lies_in(pointer, bytes, kernel->static_begin, static_bytes());
}

void require_shared(Site site, const char* what, const void* pointer, unsigned long bytes,
                    unsigned alignment) {
  if (!is_shared(pointer, bytes)) fail_at(site, "%s lies outside shared memory", what);
  if ((unsigned long)pointer & (alignment - 1)) fail_at(site, "%s is misaligned", what);
}

unsigned shared_address(Site site, const void* pointer) {
  require_shared(site, "the pointer given to shared_address", pointer, 0, 1);
  auto byte = (const unsigned char*)pointer;
  if (lies_in(pointer, 0, dynamic_begin, dynamic_bytes)) return dynamic_address() + (byte - dynamic_begin);
  return RESERVED_BYTES + (byte - kernel->static_begin);
}

const unsigned char* shared_pointer(Site site, unsigned address, unsigned bytes) {
  const unsigned char* pointer = address >= dynamic_address()
                                     ? dynamic_begin + (address - dynamic_address())
                                     : kernel->static_begin + address - RESERVED_BYTES;
  require_shared(site, "a matrix", pointer, bytes, 16);
  return pointer;
}

// Returns whether the launch ended without a fault.
extern "C" bool launch(const Kernel* launched, unsigned n_blocks, unsigned n_threads, unsigned shared_bytes,
                       const u64* launch_arguments, u64 seed, double seconds_per_block, Fault* report) {
  kernel = launched;
  arguments = launch_arguments;
  fault = report;
  gridDim = {n_blocks, 1, 1};
  blockDim = {n_threads, 1, 1};
  place_dynamic_shared(shared_bytes);
  std::mt19937_64 random(seed);
  std::vector<unsigned> order(n_blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  Watch watch;
  if (sigsetjmp(escape, 1)) return false;
  for (unsigned index : order) {
    watch.allow(seconds_per_block);
    run_checked_block(index, random());
  }
  return true;
}

// The sanitizer's own library would end the process. Each of its records begins with a file and a line.
#define ON_UNDEFINED(check, message) \
  extern "C" void __ubsan_handle_##check##_abort(const Site* site) { fail_at(*site, message); }
ON_UNDEFINED(type_mismatch_v1, "misaligned access")
ON_UNDEFINED(add_overflow, "signed overflow in +")
ON_UNDEFINED(sub_overflow, "signed overflow in -")
ON_UNDEFINED(mul_overflow, "signed overflow in *")
ON_UNDEFINED(negate_overflow, "signed overflow in a negation")
ON_UNDEFINED(divrem_overflow, "integer division by zero")
ON_UNDEFINED(shift_out_of_bounds, "shift by a negative count, or by the type's width or more")
ON_UNDEFINED(float_cast_overflow, "a float does not fit the integer that it is cast to")

extern "C" void __ubsan_handle_out_of_bounds_abort(const Site* site, long index) {
  fail_at(*site, "out-of-bounds array index %ld", index);
}
}  // namespace emulator
