// Stands in for the kernels' ptx.cuh, with the same wrappers on the same architectures.
#pragma once

inline unsigned char* dynamic_shared() { return emulator::dynamic_shared(); }
inline unsigned shared_address(const void* pointer, CALL_SITE) {
  return emulator::shared_address(site, pointer);
}

inline float half_to_float(unsigned short bits) { return emulator::half_values[bits]; }
inline unsigned short float_to_half(float value) { return emulator::round_to_half(value); }
inline float quick_sqrt(float value) { return __builtin_sqrtf(value) * (1 - 0x1p-23f); }

inline void copy_async(void* target, const void* source, CALL_SITE) {
  emulator::copy_async(site, target, source);
}
inline void commit_copies() { emulator::commit_copies(); }

template <int PENDING>
void wait_for_copies() {
  emulator::wait_for_copies(PENDING);
}

#if __CUDA_ARCH__ >= 750
inline void load_matrices(unsigned (&matrices)[4], const void* row, CALL_SITE) {
  emulator::load_matrices(site, matrices, row);
}

inline void warp_mma(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1, CALL_SITE) {
  emulator::warp_mma(site, sums, a, b0, b1);
}
#endif

#if __CUDA_ARCH__ == 900
inline void barrier_init(unsigned long long* barrier, unsigned arrivals, CALL_SITE) {
  emulator::barrier_init(site, barrier, arrivals);
}

inline void barrier_arrive(unsigned long long* barrier, CALL_SITE) {
  emulator::barrier_arrive(site, barrier, 0);
}

inline void barrier_expect(unsigned long long* barrier, unsigned bytes, CALL_SITE) {
  emulator::barrier_arrive(site, barrier, bytes);
}

inline void barrier_wait(unsigned long long* barrier, unsigned parity, CALL_SITE) {
  emulator::barrier_wait(site, barrier, parity);
}

inline void bulk_copy(void* target, const void* source, unsigned bytes, unsigned long long* barrier,
                      CALL_SITE) {
  emulator::bulk_copy(site, target, source, bytes, barrier);
}

template <int REGISTERS>
void shrink_registers(CALL_SITE) {
  emulator::set_registers(site, REGISTERS, false);
}

template <int REGISTERS>
void grow_registers(CALL_SITE) {
  emulator::set_registers(site, REGISTERS, true);
}

inline void pin_sums(float (&)[128]) {}
inline void warpgroup_fence(CALL_SITE) { emulator::warpgroup_fence(site); }
inline void warpgroup_commit(CALL_SITE) { emulator::warpgroup_commit(site); }

template <int PENDING>
void warpgroup_wait(CALL_SITE) {
  emulator::warpgroup_wait(site, PENDING);
}

inline void warpgroup_mma(float (&sums)[128], unsigned long long a, unsigned long long b, CALL_SITE) {
  emulator::warpgroup_mma(site, sums, 256, a, b, true);
}
#endif
