// Enough of CUDA to run generated kernels on a CPU. Each thread is a coroutine, and they take
// turns at barriers, last thread first, which is an order that the emulator never uses.
#define _XOPEN_SOURCE 700
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

struct Coordinates { unsigned x, y, z; };
static Coordinates blockIdx, threadIdx;
struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };
struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
__align__(1024) static unsigned char wb_shared[228 << 10];

namespace shim {
struct Copy { void* to; const void* from; int bytes, group; };
struct Thread {
  ucontext_t context;
  bool is_done;
  int groups, copies;
  Copy pending[512];
  char stack[1 << 17];
};
static Thread* threads;
static int current;
static ucontext_t scheduler;
static void (*entry)(long long*);
static long long* arguments;

static void yield() { swapcontext(&threads[current].context, &scheduler); }
static void start() { entry(arguments); threads[current].is_done = true; }

static void launch(void (*function)(long long*), const int* sizes, long long* given) {
  const int count = sizes[3] * sizes[4] * sizes[5];
  entry = function;
  arguments = given;
  threads = (Thread*)malloc(sizeof(Thread) * count);
  for (int block = sizes[0] * sizes[1] * sizes[2] - 1; block >= 0; --block) {
    blockIdx = {unsigned(block % sizes[0]), unsigned(block / sizes[0] % sizes[1]),
                unsigned(block / sizes[0] / sizes[1])};
    for (Thread* each = threads; each < threads + count; ++each) {
      each->is_done = each->groups = each->copies = 0;
      getcontext(&each->context);
      each->context.uc_stack.ss_sp = each->stack;
      each->context.uc_stack.ss_size = sizeof each->stack;
      each->context.uc_link = &scheduler;
      makecontext(&each->context, start, 0);
    }
    while (!threads[0].is_done)
      for (current = count - 1; current >= 0; --current) {
        threadIdx = {unsigned(current % sizes[3]), unsigned(current / sizes[3] % sizes[4]),
                     unsigned(current / sizes[3] / sizes[4])};
        if (!threads[current].is_done) swapcontext(&scheduler, &threads[current].context);
      }
  }
  free(threads);
}
}  // namespace shim

static void __syncthreads() { shim::yield(); }

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
  static T offered[1024];
  offered[shim::current] = value;
  shim::yield();
  value = offered[shim::current ^ distance];
  shim::yield();
  return value;
}

static float __int_as_float(int bits) { float f; memcpy(&f, &bits, 4); return f; }
template <class T> T atomicCAS(T* place, T expected, T value) {
  T old = *place;
  if (old == expected) *place = value;
  return old;
}
#define ATOMIC(name, result) \
  template <class T> void atomic##name(T* place, T b) { const T a = *place; *place = result; }
ATOMIC(Add, a + b) ATOMIC(Min, a < b ? a : b) ATOMIC(Max, a > b ? a : b)
ATOMIC(And, a & b) ATOMIC(Or, a | b) ATOMIC(Xor, a ^ b)

// What the generated code defines in PTX for a GPU.

typedef _Float16 wb_half;
static float wb_from_half(wb_half h) { return h; }
static wb_half wb_to_half(float f) { return f; }

// A copy arrives as late as it may.
template <int bytes> void wb_copy_async(void* to, const void* from, bool present = true) {
  shim::Thread& me = shim::threads[shim::current];
  me.pending[me.copies++] = {to, present ? from : nullptr, bytes, me.groups};
}
static void wb_commit_copies() { ++shim::threads[shim::current].groups; }
template <int pending> void wb_await_copies() {
  shim::Thread& me = shim::threads[shim::current];
  int kept = 0;
  for (int n = 0; n < me.copies; ++n) {
    shim::Copy copy = me.pending[n];
    if (copy.group >= me.groups - pending) me.pending[kept++] = copy;
    else if (copy.from) memcpy(copy.to, copy.from, copy.bytes);
    else memset(copy.to, 0, copy.bytes);
  }
  me.copies = kept;
}

// The first lane of a warp holds all of a tile.
template <class T, int rows = 16, int columns = 16> struct Tile { T at[rows][columns]; };
typedef Tile<wb_half> wb_tile_a_f16, wb_tile_b_f16, wb_tile_c_f16;
typedef Tile<unsigned short> wb_tile_a_bf16, wb_tile_b_bf16;
typedef Tile<signed char> wb_tile_a_i8, wb_tile_b_i8;
typedef Tile<float> wb_tile_c_f32;
typedef Tile<int> wb_tile_c_i32;
// Whether it is stored by rows or by columns, an operand of tf32 has one shape here.
typedef Tile<float, 16, 8> wb_tile_a_f32_16x8;
typedef Tile<float, 8, 16> wb_tile_b_f32_8x16, wb_tile_b_f32_16x8;
#define EACH_OF(rows, columns) \
  for (int i = 0; i < rows * (threadIdx.x == 0); ++i) for (int j = 0; j < columns; ++j)
#define EACH_ELEMENT EACH_OF(16, 16)

template <class T> float widened(T value) { return value; }
static float widened(unsigned short bf16) { return __int_as_float(bf16 << 16); }

template <class T> void wb_fill_tile(Tile<T>& t, double value) { EACH_ELEMENT t.at[i][j] = value; }
template <class T, int m, int n> void load_rows(Tile<T, m, n>& t, const T* p, int stride) {
  EACH_OF(m, n) t.at[i][j] = p[i * stride + j];
}
template <class T, int m, int n> void load_columns(Tile<T, m, n>& t, const T* p, int stride) {
  EACH_OF(m, n) t.at[i][j] = p[j * stride + i];
}
template <class T> void store_rows(Tile<T>& t, T* p, int stride) {
  EACH_ELEMENT p[i * stride + j] = t.at[i][j];
}
template <class T, class U, int depth>
void multiply(Tile<T>& c, const Tile<U, 16, depth>& a, const Tile<U, depth, 16>& b) {
  EACH_ELEMENT {
    double total = (float)c.at[i][j];
    for (int k = 0; k < depth; ++k) total += widened(a.at[i][k]) * widened(b.at[k][j]);
    c.at[i][j] = total;
  }
}

// The hardware undoes the swizzle by the bits of the address.
template <class T> float swizzled(const T* p) {
  return widened(*(T*)((size_t)p ^ ((size_t)p >> 3 & 112)));
}
template <class T, int width, int b_is_row_major>
void multiply_group(Tile<float>* c, const T* a, const T* b, int panel) {
  for (int tile = 0; tile < width / 16; ++tile) EACH_ELEMENT for (int k = 0; k < 16; ++k) {
    const int n = tile * 16 + j;
    c[tile].at[i][j] += swizzled(a + (threadIdx.y * 16 + i) * 64 + k) *
                        swizzled(b + (b_is_row_major ? n / 64 * panel + k * 64 + n % 64 : n * 64 + k));
  }
}
#define GROUP(name, T, width) \
  template <int order> constexpr auto wb_multiply_group_##name##_##width = multiply_group<T, width, order>;
#define GROUPS(name, T) GROUP(name, T, 64) GROUP(name, T, 128) GROUP(name, T, 256)
GROUPS(f16, wb_half) GROUPS(bf16, unsigned short)
static void wb_publish_tiles() {}
static void wb_begin_products() {}
template <int pending> void wb_await_products() {}

#define wb_load_tile_shared_row load_rows
#define wb_load_tile_global_row load_rows
#define wb_load_tile_shared_col load_columns
#define wb_load_tile_global_col load_columns
#define wb_store_tile_shared_row store_rows
#define wb_store_tile_global_row store_rows
#define wb_load_tile_shared_row_tf32 load_rows
#define wb_load_tile_shared_col_tf32 load_columns
#define wb_store_tile_shared_row_tf32 store_rows
#define wb_store_tile_global_row_tf32 store_rows
#define wb_multiply_tiles_row_row multiply
#define wb_multiply_tiles_row_col multiply
#define wb_multiply_tiles_col_row multiply
#define wb_multiply_tiles_col_col multiply
