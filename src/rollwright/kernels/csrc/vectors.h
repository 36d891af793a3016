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
using Words = std::uint32_t __attribute__((vector_size(4 * LANES)));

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
  return __builtin_shuffle(left, right, Words{(FROM + LANE / 2 + LANE % 2 * LANES)...});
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

inline Vector sqrt(Vector x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Every comparison with NaN is false, so NaN passes through all of these, as it does in JAX.

inline Vector relu(Vector x) { return x < 0.0f ? Vector{} : x; }

// eˣ − 1 = 2ⁿ(eʳ − 1) + 2ⁿ − 1, where r = x − n ln 2 is small enough for Taylor's series.
inline Vector expm1(Vector x) {
  constexpr float MOST = 87.0f, ROUNDING = 0x1.8p23f;
  x = x > MOST ? filled(MOST) : x;
  x = x < -MOST ? filled(-MOST) : x;
  Vector rounded = x * 1.44269504f + ROUNDING, n = rounded - ROUNDING;
  Vector r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  Vector series = r * (1.0f / 5040) + 1.0f / 720;
  series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
  Vector power = reinterpret_cast<Vector>((reinterpret_cast<Words>(rounded) + 127) << 23);
  return power * (series * r * r + r) + (power - 1.0f);
}

inline Vector tanh(Vector x) {
  Vector grown = expm1(x + x);
  return grown / (grown + 2.0f);
}

inline Vector sigmoid(Vector x) { return 1.0f / (expm1(-x) + 2.0f); }

}  // namespace rw
