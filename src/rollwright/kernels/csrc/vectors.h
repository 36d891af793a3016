// One vector type for every instruction set, and the functions of it that networks need.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define RW_EXPORT extern "C" RW_VISIBLE
#if defined(_WIN32)
#define RW_VISIBLE __declspec(dllexport)
#else
#define RW_VISIBLE __attribute__((visibility("default")))
#endif

namespace rw {

using Index = std::ptrdiff_t;

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

using Vector = float __attribute__((vector_size(4 * LANES)));
using Lanes = std::int32_t __attribute__((vector_size(4 * LANES)));

constexpr Index ceil_div(Index count, Index size) { return (count + size - 1) / size; }

// Uninitialised floats that start on a cache line.
class Floats {
 public:
  explicit Floats(Index count) : block_(new float[count + 16]) {
    data_ = block_.get() + (-reinterpret_cast<std::uintptr_t>(block_.get()) % 64) / 4;
  }
  operator float*() const { return data_; }

 private:
  std::unique_ptr<float[]> block_;
  float* data_;
};

inline Vector filled(float value) { return value - Vector{}; }

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

// These two touch at most `count` floats, at least one. The other lanes are loaded as zeros.
inline Vector load(const float* from, Index count) {
  if (count >= LANES) return load(from);
#if defined(__AVX512F__) && !defined(RW_SANITIZED)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
  Vector vector{};
  for (int lane = 0; lane < LANES - 1; ++lane) vector[lane] = lane < count ? from[lane] : 0.0f;
  return vector;
#endif
}

inline void store(float* to, Vector vector, Index count) {
  if (count >= LANES) return store(to, vector);
#if defined(__AVX512F__) && !defined(RW_SANITIZED)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, vector);
#else
  for (int lane = 0; lane < LANES - 1; ++lane)
    if (lane < count) to[lane] = vector[lane];
#endif
}

// Calls `step(start, lanes)` for each vector of a row of floats.
template <class Step>
inline void each_vector(Index count, Step step) {
  Index start = 0;
  for (; start + LANES <= count; start += LANES) step(start, Index{LANES});
  if (start < count) step(start, count - start);
}

template <int FROM, int... LANE>
inline Vector interleaved(Vector left, Vector right, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(left, right, (FROM + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(left, right, Lanes{(FROM + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

// Lanes from `FROM` on, taken from each vector in turn.
template <int FROM>
inline Vector interleaved(Vector left, Vector right) {
  return interleaved<FROM>(left, right, std::make_integer_sequence<int, LANES>{});
}

inline void transpose(Vector (&square)[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Vector next[LANES];
#pragma GCC unroll 8
    for (int row = 0; row < LANES / 2; ++row) {
      next[2 * row] = interleaved<0>(square[row], square[row + LANES / 2]);
      next[2 * row + 1] = interleaved<LANES / 2>(square[row], square[row + LANES / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < LANES; ++row) square[row] = next[row];
  }
}

// The sum of each vector's lanes, as the lanes of one.
template <int HALF = LANES / 2>
inline Vector sums(Vector (&square)[LANES]) {
#pragma GCC unroll 8
  for (int row = 0; row < HALF; ++row)
    square[row] = interleaved<0>(square[row], square[row + HALF]) +
                  interleaved<LANES / 2>(square[row], square[row + HALF]);
  if constexpr (HALF > 1) return sums<HALF / 2>(square);
  return square[0];
}

// Compilers do not find these three instructions by themselves. If x is NaN, so is the result.
#if defined(__AVX512F__)
inline Vector sqrt(Vector x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
inline Vector at_least(Vector x, Vector least) { return _mm512_maskz_max_ps(0xffff, least, x); }
inline Vector at_most(Vector x, Vector most) { return _mm512_maskz_min_ps(0xffff, most, x); }
#elif defined(__AVX2__)
inline Vector sqrt(Vector x) { return _mm256_sqrt_ps(x); }
inline Vector at_least(Vector x, Vector least) { return _mm256_max_ps(least, x); }
inline Vector at_most(Vector x, Vector most) { return _mm256_min_ps(most, x); }
#else
inline Vector sqrt(Vector x) {
  for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
inline Vector at_least(Vector x, Vector least) { return x < least ? least : x; }
inline Vector at_most(Vector x, Vector most) { return x > most ? most : x; }
#endif

inline Vector within(Vector x, float bound) { return at_most(at_least(x, filled(-bound)), filled(bound)); }

// The ratio of polynomials with the least relative error up to 9, where tanh rounds to 1.
inline Vector tanh(Vector x) {
  x = within(x, 9);
  const Vector s = x * x;
  const Vector odd = (((1.3419827e-8f * s + 2.06612658e-5f) * s + 3.49899638e-3f) * s + 0.133839801f) * s + 1;
  const Vector even = (((7.80473158e-7f * s + 3.29103874e-4f) * s + 0.0258902069f) * s + 0.46717301f) * s + 1;
  return within(x * odd / even, 1);
}

inline Vector sigmoid(Vector x) { return 0.5f * tanh(0.5f * x) + 0.5f; }

}  // namespace rw
