// Compiled once for each kernel, which KERNEL_FILE and KERNEL_NAME name. Everything else in the file is
// dropped, so the library's zero-filled section is exactly this kernel's static shared memory.
#include "language.h"
#include KERNEL_FILE

extern "C" __attribute__((visibility("hidden"))) unsigned char __bss_start[], _end[];

namespace emulator {
// NumPy's letter for the kind of a number; V for anything else.
template <class T>
constexpr char KIND = 'V';
#define SET_KIND(T, kind) \
  template <>             \
  constexpr char KIND<T> = kind;
#define SET_INTEGER_KINDS(T) SET_KIND(signed T, 'i') SET_KIND(unsigned T, 'u')
SET_INTEGER_KINDS(char)
SET_INTEGER_KINDS(short)
SET_INTEGER_KINDS(int)
SET_INTEGER_KINDS(long)
SET_INTEGER_KINDS(long long)
SET_KIND(bool, 'b')
SET_KIND(float, 'f')
SET_KIND(double, 'f')

// Three bytes for each parameter: whether it is a pointer, its kind, and its alignment.
template <class T>
struct Parameter {
  static constexpr char CODE[] = {'=', KIND<T>, alignof(T)};
};
template <class T>
struct Parameter<T*> {
  static constexpr char CODE[] = {'*', KIND<T>, alignof(T)};
};
template <>
struct Parameter<void*> : Parameter<char*> {};
template <class T>
struct Parameter<const T*> : Parameter<T*> {};

template <class... Types>
void write_signature(void (*)(Types...), char* signature) {
  ((__builtin_memcpy(signature, Parameter<Types>::CODE, 3), signature += 3), ...);
}

template <int... INDICES>
struct Indices {};

template <class... Types, int... INDICES>
void call_with(void (*function)(Types...), const u64* arguments, Indices<INDICES...>) {
  function(copy_bits<Types>(arguments[INDICES])...);
}

template <class... Types>
void call(void (*function)(Types...), const u64* arguments) {
  call_with(function, arguments, Indices<__integer_pack(int(sizeof...(Types)))...>{});
}
}  // namespace emulator

extern "C" __attribute__((externally_visible)) void describe_kernel(emulator::Kernel* description) {
  const int bounds[] = {KERNEL_BOUNDS};
  description->call = [](const emulator::u64* arguments) { emulator::call(::KERNEL_NAME, arguments); };
  description->static_begin = __bss_start;
  description->static_end = _end;
  description->architecture = __CUDA_ARCH__ / 10;
  description->max_threads = bounds[0];
  emulator::write_signature(KERNEL_NAME, description->signature);
}
