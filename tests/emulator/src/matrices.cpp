// float16 and the tensor cores. Fragment layouts and descriptors follow the PTX ISA.
#include <math.h>
#include <string.h>

#include "scheduler.h"

namespace emulator {
float half_values[1 << 16];

unsigned short round_to_half(float value) {
  if (isnan(value)) return 0x7fff;
  unsigned short sign = signbit(value) ? 0x8000 : 0;
  if (fabsf(value) >= 65520) return sign | 0x7c00;
  int exponent = ilogbf(fmaxf(fabsf(value), 0x1p-14f));
  return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(fabsf(value), 10 - exponent)));
}

namespace {
__attribute__((constructor)) void tabulate_halves() {
  for (int bits = 0; bits < 1 << 15; ++bits) {
    int exponent = bits >> 10, fraction = bits & 1023;
    float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    half_values[bits] = exponent < 31 ? finite : fraction ? NAN : INFINITY;
    half_values[bits | 0x8000] = -half_values[bits];
  }
}

// One value for each of a warp's 16 rows.
using Floats = float __attribute__((vector_size(64)));
using Ints = int __attribute__((vector_size(64)));

// As measured on cards and published: products are exact; they and the running sum are cut to a fixed
// number of bits below the largest, added as integers, and the result is cut to float32.
template <int TERMS, int FRACTION_BITS>
Floats add_products(Floats sum, const Floats* a, const float* b) {
  constexpr int EXPONENT = 0x7f800000;
  Floats products[TERMS], plain = sum;
  Ints largest = (Ints)sum & EXPONENT;
  for (int k = 0; k < TERMS; ++k) {
    products[k] = a[k] * b[k];
    plain += products[k];
    Ints exponent = (Ints)products[k] & EXPONENT;
    largest = exponent > largest ? exponent : largest;
  }
  // Only a sum whose products are all zero can be too small to scale.
  Ints ordinary = (largest > (FRACTION_BITS + 1) << 23) & (largest < EXPONENT);
  Floats unit = (Floats)(largest - (FRACTION_BITS << 23)), scale = (Floats)((254 << 23) - (Ints)unit);
  Ints total = __builtin_convertvector(sum * scale, Ints);
  for (int k = 0; k < TERMS; ++k) total += __builtin_convertvector(products[k] * scale, Ints);
  Floats nearest = __builtin_convertvector(total, Floats);
  Ints back = __builtin_convertvector(nearest, Ints);
  Floats cut = (Floats)((Ints)nearest + (total > 0 ? back > total : back < total));
  return ordinary ? cut * unit : plain;
}

Floats add_16_products(Floats sum, const Floats* a, const float* b) {
  if (kernel->architecture >= 90) return add_products<16, 25>(sum, a, b);
  if (kernel->architecture >= 80) return add_products<8, 24>(add_products<8, 24>(sum, a, b), a + 8, b + 8);
  for (int k = 0; k < 16; k += 4) sum = add_products<4, 24>(sum, a + k, b + k);
  return sum;
}

// Sum i of a lane lies in this row of its warp's 16, and in this column; mma and wgmma agree on it.
int row_of_sum(int lane, int i) { return lane / 4 + (i & 2) * 4; }
int column_of_sum(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

float half_of(unsigned pair, int which) { return half_values[pair >> 16 * which & 0xffff]; }

struct LoadOperands {
  unsigned* matrices;
  const void* row;
};

void load_for_warp(Site, void* const* operands) {
  auto lanes = (const LoadOperands* const*)operands;
  for (int lane = 0; lane < 32; ++lane)
    for (int matrix = 0; matrix < 4; ++matrix)
      memcpy(lanes[lane]->matrices + matrix, (const char*)lanes[8 * matrix + lane / 4]->row + lane % 4 * 4,
             4);
}

struct MmaOperands {
  float* sums;
  const unsigned* a;
  unsigned b[2];
};

void multiply_for_warp(Site, void* const* operands) {
  auto lanes = (const MmaOperands* const*)operands;
  Floats a[16], sums[8];
  float b[8][16];
  for (int lane = 0; lane < 32; ++lane) {
    const MmaOperands& own = *lanes[lane];
    int group = lane / 4, k = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) a[k + i % 2 + i / 4 * 8][group + (i & 2) * 4] = half_of(own.a[i / 2], i % 2);
    for (int i = 0; i < 4; ++i) b[group][k + i % 2 + i / 2 * 8] = half_of(own.b[i / 2], i % 2);
    for (int i = 0; i < 4; ++i) sums[column_of_sum(lane, i)][row_of_sum(lane, i)] = own.sums[i];
  }
  for (int column = 0; column < 8; ++column) sums[column] = add_16_products(sums[column], a, b[column]);
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) lanes[lane]->sums[i] = sums[column_of_sum(lane, i)][row_of_sum(lane, i)];
}

constexpr unsigned MAX_PRODUCTS = 32, MAX_COLUMNS = 256;
using HalfRow = unsigned short[16];

// A wgmma in flight. It may read shared memory at any time until its wait, so that must not change.
struct Product {
  Site site;
  u64 a_descriptor, b_descriptor;
  int n_columns;
  unsigned group;
  HalfRow a[64], b[MAX_COLUMNS];
};

struct Warpgroup {
  unsigned issued, retired[4];  // a warp's wait says nothing of the other warps
  int registers;
  Product products[MAX_PRODUCTS];
  Floats sums[4][MAX_COLUMNS];  // the threads' own are poisoned meanwhile
};

struct WarpgroupThread {
  float* sums;  // null unless a product is in flight
  int n_sums;
  unsigned n_groups, last_group;
  bool fenced;
};

struct WgmmaOperands {
  float* sums;
  int n_columns;
  u64 a, b;
  bool accumulate;
};

Warpgroup warpgroups[MAX_WARPS / 4];
WarpgroupThread warpgroup_threads[MAX_THREADS];

// Reads 16 values along K from each row of a K-major matrix.
void read_matrix(Site site, u64 descriptor, int n_rows, HalfRow* rows) {
  if (descriptor & ~0xc0003fff3fff3fffull) fail_at(site, "a descriptor sets reserved bits or a base offset");
  unsigned start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  unsigned stride = (descriptor >> 32 & 0x3fff) << 4, mode = descriptor >> 62;
  unsigned row_bytes = mode ? 256 >> mode : 16, swizzled_bits = row_bytes - 16;
  const unsigned char* window = shared_pointer(site, start, 16) - start;
  for (int row = 0; row < n_rows; ++row) {
    for (int chunk = 0; chunk < 2; ++chunk) {
      unsigned address = start + row / 8 * stride + row % 8 * row_bytes + chunk * (mode ? 16 : leading);
      address ^= address >> 3 & swizzled_bits;
      if (row == n_rows - 1) require_shared(site, "a matrix", window + address, 16, 16);
      memcpy(rows[row] + 8 * chunk, window + address, 16);
    }
  }
}

void take_sums(Site site, Warpgroup& warpgroup, WarpgroupThread& thread, int index,
               const WgmmaOperands& own) {
  if (!thread.sums) {
    if (!thread.fenced) fail_at(site, "wgmma needs a fence after its sums were last touched");
    thread.sums = own.sums;
    thread.n_sums = own.n_columns / 2;
    for (int i = 0; i < thread.n_sums; ++i)
      warpgroup.sums[index / 32][column_of_sum(index % 32, i)][row_of_sum(index % 32, i)] = own.sums[i];
    poison(own.sums, 4 * thread.n_sums);
  }
  if (thread.sums != own.sums) fail_at(site, "only one array of sums in flight is emulated");
  thread.last_group = thread.n_groups;
}

void multiply_for_warpgroup(Site site, void* const* operands) {
  auto threads = (const WgmmaOperands* const*)operands;
  const WgmmaOperands& first = *threads[0];
  Warpgroup& warpgroup = warpgroups[threadIdx.x / 128];
  WarpgroupThread* states = warpgroup_threads + threadIdx.x / 128 * 128;
  for (int index = 0; index < 128; ++index) {
    if (threads[index]->a != first.a || threads[index]->b != first.b)
      fail_at(site, "the threads of a warpgroup give different descriptors");
    take_sums(site, warpgroup, states[index], index, *threads[index]);
  }
  for (unsigned retired : warpgroup.retired)
    if (warpgroup.issued - retired == MAX_PRODUCTS) fail_at(site, "too many wgmma in flight to emulate");
  Product& product = warpgroup.products[warpgroup.issued++ % MAX_PRODUCTS];
  product.site = site;
  product.a_descriptor = first.a;
  product.b_descriptor = first.b;
  product.n_columns = first.n_columns;
  product.group = states->n_groups;
  read_matrix(site, first.a, 64, product.a);
  read_matrix(site, first.b, first.n_columns, product.b);
  Floats a[4][16];
  for (int row = 0; row < 64; ++row)
    for (int k = 0; k < 16; ++k) a[row / 16][k][row % 16] = half_values[product.a[row][k]];
  for (int column = 0; column < first.n_columns; ++column) {
    float b[16];
    for (int k = 0; k < 16; ++k) b[k] = half_values[product.b[column][k]];
    for (int warp = 0; warp < 4; ++warp) {
      Floats& sum = warpgroup.sums[warp][column];
      sum = add_16_products(first.accumulate ? sum : Floats{}, a[warp], b);
    }
  }
}

void retire(const Product& product) {
  static HalfRow a[64], b[MAX_COLUMNS];
  read_matrix(product.site, product.a_descriptor, 64, a);
  read_matrix(product.site, product.b_descriptor, product.n_columns, b);
  if (memcmp(a, product.a, sizeof a) || memcmp(b, product.b, product.n_columns * sizeof *b))
    fail_at(product.site, "shared memory changed while wgmma was reading it");
}

void converge(const char* name, Site site) {
  run_as_warp(name, site, nullptr, [](Site, void* const*) {});
}

// What the compiler gives each thread of a kernel that sets its registers.
int initial_registers() { return fmin(65536 / blockDim.x / 8 * 8, 248); }
}  // namespace

void load_matrices(Site site, unsigned* matrices, const void* row) {
  require_shared(site, "a row of ldmatrix", row, 16, 16);
  LoadOperands operands = {matrices, row};
  run_as_warp("ldmatrix", site, &operands, load_for_warp);
}

void warp_mma(Site site, float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  MmaOperands operands = {sums, a, {b0, b1}};
  run_as_warp("mma", site, &operands, multiply_for_warp);
}

void reset_warpgroups() {
  memset(warpgroup_threads, 0, blockDim.x * sizeof *warpgroup_threads);
  for (Warpgroup& warpgroup : warpgroups) {
    warpgroup.issued = 0;
    for (unsigned& retired : warpgroup.retired) retired = 0;
    warpgroup.registers = initial_registers();
  }
}

void check_warpgroups_finished() {
  int borrowed = 0;
  for (const Warpgroup& warpgroup : warpgroups) {
    for (unsigned retired : warpgroup.retired)
      if (retired != warpgroup.issued) fail("the block ended without waiting for a wgmma");
    borrowed += warpgroup.registers - initial_registers();
  }
  if (borrowed > 0) fail("deadlock: setmaxnreg waits for more registers than the block has");
}

void set_registers(Site site, int registers, bool grow) {
  run_as_warpgroup("setmaxnreg", site, nullptr, [](Site, void* const*) {});
  int& current = warpgroups[threadIdx.x / 128].registers;
  if (grow ? registers < current : registers > current)
    fail_at(site, "setmaxnreg cannot %s from %d to %d", grow ? "grow" : "shrink", current, registers);
  current = registers;
}

void warpgroup_fence(Site site) {
  converge("wgmma.fence", site);
  warpgroup_threads[threadIdx.x].fenced = true;
}

void warpgroup_mma(Site site, float* sums, int n_columns, u64 a, u64 b, bool accumulate) {
  WgmmaOperands operands = {sums, n_columns, a, b, accumulate};
  run_as_warpgroup("wgmma", site, &operands, multiply_for_warpgroup);
}

void warpgroup_commit(Site site) {
  converge("wgmma.commit_group", site);
  ++warpgroup_threads[threadIdx.x].n_groups;
}

void warpgroup_wait(Site site, int pending) {
  converge("wgmma.wait_group", site);
  Warpgroup& warpgroup = warpgroups[threadIdx.x / 128];
  WarpgroupThread& thread = warpgroup_threads[threadIdx.x];
  int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  for (unsigned& retired = warpgroup.retired[warp]; retired < warpgroup.issued; ++retired) {
    const Product& product = warpgroup.products[retired % MAX_PRODUCTS];
    if (product.group + pending >= thread.n_groups) break;
    retire(product);
  }
  if (!thread.sums || thread.last_group + pending >= thread.n_groups) return;
  if (!is_poison(thread.sums, 4 * thread.n_sums)) fail_at(site, "sums were written while wgmma held them");
  for (int i = 0; i < thread.n_sums; ++i)
    thread.sums[i] = warpgroup.sums[warp][column_of_sum(lane, i)][row_of_sum(lane, i)];
  thread.sums = nullptr;
  thread.fenced = false;
}
}  // namespace emulator
