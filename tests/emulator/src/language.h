// The part of CUDA C++ that the kernels use, for g++.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks run one at a time
#define CALL_SITE emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

#define VECTOR_TYPES(name, T)                                                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(ushort, unsigned short)
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)
VECTOR_TYPES(float, float)
VECTOR_TYPES(double, double)

namespace emulator {
template <class To, class From>
To copy_bits(From from) {
  To to = {};
  __builtin_memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
  return to;
}

template <class T>
T shuffle(const char* name, Site site, unsigned mask, T value, int source) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "shuffles move 32 or 64 bits");
  const Exchange& all = exchange(name, site, mask, copy_bits<u64>(value));
  return copy_bits<T>(all.present >> source & 1 ? all.values[source] : POISON);
}

// A value that the compiler cannot fuse into a multiply-add.
template <class T>
T rounded(T value) {
  volatile T stored = value;
  return stored;
}

template <class T>
struct Same {
  using Type = T;
};
}  // namespace emulator

inline void __syncthreads(CALL_SITE) { emulator::synchronize_block(site, false); }
inline int __syncthreads_count(int vote, CALL_SITE) { return emulator::synchronize_block(site, vote); }
inline int __syncthreads_or(int vote, CALL_SITE) { return emulator::synchronize_block(site, vote) != 0; }
inline int __syncthreads_and(int vote, CALL_SITE) { return !emulator::synchronize_block(site, !vote); }
inline void __threadfence() {}

inline void __syncwarp(unsigned mask = emulator::FULL_MASK, CALL_SITE) {
  emulator::exchange("__syncwarp", site, mask, 0);
}

#define SHUFFLE(name, source)                                         \
  template <class T>                                                  \
  T name(unsigned mask, T value, int by, int width = 32, CALL_SITE) { \
    int lane = threadIdx.x % 32, first = lane & -width;               \
    return emulator::shuffle(#name, site, mask, value, source);       \
  }
SHUFFLE(__shfl_sync, first + (by & (width - 1)))
SHUFFLE(__shfl_xor_sync, (lane ^ by) < first + width ? lane ^ by : lane)
SHUFFLE(__shfl_up_sync, lane - by >= first ? lane - by : lane)
SHUFFLE(__shfl_down_sync, lane + by < first + width ? lane + by : lane)

inline unsigned __ballot_sync(unsigned mask, int vote, CALL_SITE) {
  return emulator::exchange("__ballot_sync", site, mask, vote).votes;
}

inline int __any_sync(unsigned mask, int vote, CALL_SITE) { return __ballot_sync(mask, vote, site) != 0; }
inline int __all_sync(unsigned mask, int vote, CALL_SITE) { return !__ballot_sync(mask, !vote, site); }

template <class T>
unsigned __match_any_sync(unsigned mask, T value, CALL_SITE) {
  auto bits = emulator::copy_bits<emulator::u64>(value);
  const emulator::Exchange& all = emulator::exchange("__match_any_sync", site, mask, bits);
  unsigned equal = 0;
  for (int lane = 0; lane < 32; ++lane) equal |= unsigned(all.values[lane] == bits) << lane;
  return equal & all.present;
}

#define ATOMIC(name, result)                                   \
  template <class T>                                           \
  T name(T* address, typename emulator::Same<T>::Type value) { \
    T old = *address;                                          \
    *address = result;                                         \
    return old;                                                \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

#define BIT_CAST(name, To, From) \
  inline To name(From value) { return emulator::copy_bits<To>(value); }
BIT_CAST(__float_as_int, int, float)
BIT_CAST(__float_as_uint, unsigned, float)
BIT_CAST(__int_as_float, float, int)
BIT_CAST(__uint_as_float, float, unsigned)
BIT_CAST(__double_as_longlong, long long, double)
BIT_CAST(__longlong_as_double, double, long long)

#define UNFUSED(name, operation)                                                             \
  inline float __f##name##_rn(float a, float b) { return emulator::rounded(a operation b); } \
  inline double __d##name##_rn(double a, double b) { return emulator::rounded(a operation b); }
UNFUSED(add, +)
UNFUSED(sub, -)
UNFUSED(mul, *)
UNFUSED(div, /)

#define MATH(name, arguments, ...)          \
  template <class T = float>                \
  auto name##f(__VA_ARGS__) {               \
    return __builtin_##name##f arguments;   \
  }                                         \
  template <class T>                        \
  auto name(__VA_ARGS__) {                  \
    if constexpr (__is_same(T, float))      \
      return __builtin_##name##f arguments; \
    else                                    \
      return __builtin_##name arguments;    \
  }
MATH(fabs, (a), T a)
MATH(sqrt, (a), T a)
MATH(log, (a), T a)
MATH(floor, (a), T a)
MATH(rint, (a), T a)
MATH(ilogb, (a), T a)
MATH(ldexp, (a, exponent), T a, int exponent)
MATH(fma, (a, b, c), T a, T b, T c)

#define FLOAT_FUNCTIONS(T)                                    \
  inline bool isfinite(T a) { return __builtin_isfinite(a); } \
  inline bool isinf(T a) { return __builtin_isinf(a); }       \
  inline bool isnan(T a) { return a != a; }                   \
  inline T fmin(T a, T b) { return a < b || b != b ? a : b; } \
  inline T fmax(T a, T b) { return a > b || b != b ? a : b; }
FLOAT_FUNCTIONS(float)
FLOAT_FUNCTIONS(double)
inline float fminf(float a, float b) { return fmin(a, b); }
inline float fmaxf(float a, float b) { return fmax(a, b); }

// For floats these ignore a NaN, as fmin and fmax do.
template <class A, class B>
auto min(A a, B b) {
  return a < b || b != b ? +a : +b;
}

template <class A, class B>
auto max(A a, B b) {
  return a > b || b != b ? +a : +b;
}

inline int abs(int a) { return a < 0 ? -a : a; }
