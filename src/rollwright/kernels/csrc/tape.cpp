// The interpreter of tapes: small traced functions, run with no call into JAX.
//
// Every number is a cell of 32 bits in one arena. An instruction writes a run of cells, and lists
// the cells that each of them is computed from, so this file knows nothing of shapes. At the edges
// (NaN, overflow, division by zero) each operation does what XLA's does.

#include <cmath>
#include <limits>

#include "product.h"

namespace rw {
namespace {

using Float = float;
using Int = std::int32_t;
using Bits = std::uint32_t;

// Its `count * width` operands follow it.
struct Instruction {
  Int operation, result, count, width;

  const Int* operands() const { return reinterpret_cast<const Int*>(this + 1); }
  const Instruction* next() const {
    return reinterpret_cast<const Instruction*>(operands() + count * width);
  }
};

// The arena, and then the arrays that are read in place.
using Sources = Float* const*;

// The operands of one result.
template <class T>
struct Operands {
  const Float* arena;
  const Int* cells;
  Int width;

  T at(Int cell) const {
    T value;
    std::memcpy(&value, arena + cell, sizeof value);
    return value;
  }
  T operator[](Int index) const { return at(cells[index]); }
};

template <class In, class Out, class Function>
void each(const Instruction& instruction, Float* arena, Function function) {
  Operands<In> x{arena, instruction.operands(), instruction.width};
  Float* result = arena + instruction.result;
  for (Int left = instruction.count; left; --left, x.cells += x.width) {
    const Out value = function(x);
    std::memcpy(result++, &value, sizeof value);
  }
}

template <class T, class Function>
T fold(Operands<T> x, Function function) {
  T total = x[0];
  for (Int index = 1; index < x.width; ++index) total = function(total, x[index]);
  return total;
}

// The index of the first NaN, or else of the first best.
template <class T, class Better>
Int best(Operands<T> x, Better is_better) {
  Int found = 0;
  for (Int index = 1; index < x.width && x[found] == x[found]; ++index) {
    if (x[index] != x[index] || is_better(x[index], x[found])) found = index;
  }
  return found;
}

template <class T>
T saturated(double x) {
  using Limits = std::numeric_limits<T>;
  return x != x ? 0 : T(std::fmin(std::fmax(x, Limits::min()), Limits::max()));
}

// Giles (2010), "Approximating the erfinv function".
Float erf_inv(Float x) {
  static constexpr Float CENTRE[] = {2.81022636e-08f,  3.43273939e-07f, -3.5233877e-06f,
                                      -4.39150654e-06f, 0.00021858087f,  -0.00125372503f,
                                      -0.00417768164f,  0.246640727f,    1.50140941f};
  static constexpr Float TAILS[] = {-0.000200214257f, 0.000100950558f, 0.00134934322f,
                                     -0.00367342844f,  0.00573950773f,  -0.0076224613f,
                                     0.00943887047f,   1.00167406f,     2.83297682f};
  if (std::fabs(x) == 1) return x * INFINITY;
  const Float w = -std::log1p(-x * x), t = w < 5 ? w - 2.5f : std::sqrt(w) - 3;
  Float total = 0;
  for (Float coefficient : w < 5 ? CENTRE : TAILS) total = total * t + coefficient;
  return total * x;
}

// Threefry-2x32 (Salmon et al. 2011), of the key `x[0], x[1]` and the counter `x[2]`. As in JAX,
// a new key takes both words, and a draw their exclusive or: `x[3]` and `x[4]` mask them.
Bits threefry(Operands<Bits> x) {
  static constexpr int ROTATIONS[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const Bits key[] = {x[0], x[1], x[0] ^ x[1] ^ 0x1BD11BDA};
  Bits high = key[0], low = key[1] + x[2];
#pragma GCC unroll 5
  for (Bits round = 1; round <= 5; ++round) {
#pragma GCC unroll 4
    for (int by : ROTATIONS[(round - 1) % 2]) {
      high += low;
      low = (low << by | low >> (32 - by)) ^ high;
    }
    high += key[round % 3];
    low += key[(round + 1) % 3] + round;
  }
  return (high & x[3]) ^ (low & x[4]);
}

void fetch(const Instruction& instruction, Sources sources) {
  const Int source = instruction.operands()[0], size = instruction.operands()[1];
  std::memcpy(sources[0] + instruction.result, sources[source], size * sizeof(Float));
}

// Operands: a source and an offset for the inputs, the weight and the bias; three sizes; the
// activation; and whether the weight is transposed.
void dense(const Instruction& instruction, Sources sources) {
  const Int* x = instruction.operands();
  const Int rows = x[6], features = x[7], width = x[8];
  const Float* weight = sources[x[2]] + x[3];
  multiply(row_major(sources[x[0]] + x[1], rows, features),
           x[10] ? row_major(weight, width, features).transposed()
                 : row_major(weight, features, width),
           {sources[0] + instruction.result, sources[x[4]] + x[5], 0, Activation(x[9])});
}

// For the functions that a recurrent cell takes of all its gates.
template <Vector (*FUNCTION)(Vector)>
void in_vectors(const Instruction& instruction, Sources sources) {
  each<Bits, Bits>(instruction, sources[0], [](Operands<Bits> x) { return x[0]; });
  Float* result = sources[0] + instruction.result;
  each_vector(instruction.count, [result](Index start, Index lanes) {
    store(result + start, FUNCTION(load(result + start, lanes)), lanes);
  });
}

struct Operation {
  const char* name;
  const char* kinds;  // of operands, in NumPy's letters. A flag is the Bits 0 or 1
  void (*run)(const Instruction&, Sources);
};

#define EACH(name, kinds, In, Out, result)                                      \
  {name, kinds, [](const Instruction& instruction, Sources sources) {           \
     each<In, Out>(instruction, sources[0], [](Operands<In> x) { return result; }); \
   }}
#define MATHS(name, result) EACH(name, "f", Float, Float, result)
// Of any count of operands, so it also serves as a reduction.
#define FOLD(name, kinds, T, result) \
  EACH(name, kinds, T, T, fold(x, [](T a, T b) { return result; }))
#define ORDER(kinds, T)                                                       \
  EACH("eq", kinds, T, Bits, x[0] == x[1]), EACH("ne", kinds, T, Bits, x[0] != x[1]), \
  EACH("lt", kinds, T, Bits, x[0] < x[1]), EACH("le", kinds, T, Bits, x[0] <= x[1]),  \
  EACH("gt", kinds, T, Bits, x[0] > x[1]), EACH("ge", kinds, T, Bits, x[0] >= x[1]),  \
  FOLD("max", kinds, T, a > b || a != a ? a : b),                             \
  FOLD("min", kinds, T, a < b || a != a ? a : b),                             \
  EACH("argmax", kinds, T, Int, best(x, [](T a, T b) { return a > b; })),     \
  EACH("argmin", kinds, T, Int, best(x, [](T a, T b) { return a < b; })),     \
  EACH("float32", kinds, T, Float, Float(x[0])), EACH("bool", kinds, T, Bits, x[0] != 0)

const Operation OPERATIONS[] = {
    {"fetch", "u", fetch},
    {"dense", "f", dense},
    EACH("copy", "u", Bits, Bits, x[0]),
    EACH("take", "u", Bits, Bits, x.at(x.cells[0] + Int(x[1]))),
    EACH("select_n", "iub", Bits, Bits, x[x[0] < Bits(x.width - 1) ? 1 + x[0] : x.width - 1]),
    EACH("threefry", "u", Bits, Bits, threefry(x)),

    ORDER("f", Float),
    FOLD("add", "f", Float, a + b),
    FOLD("mul", "f", Float, a * b),
    MATHS("sub", x[0] - x[1]),
    MATHS("div", x[0] / x[1]),
    MATHS("rem", std::fmod(x[0], x[1])),
    MATHS("pow", std::pow(x[0], x[1])),
    MATHS("atan2", std::atan2(x[0], x[1])),
    MATHS("nextafter", std::nextafter(x[0], x[1])),
    MATHS("neg", -x[0]),
    MATHS("abs", std::fabs(x[0])),
    MATHS("sign", x[0] > 0 ? 1 : x[0] < 0 ? -1 : x[0]),
    MATHS("floor", std::floor(x[0])),
    MATHS("ceil", std::ceil(x[0])),
    MATHS("AWAY_FROM_ZERO", std::round(x[0])),
    MATHS("TO_NEAREST_EVEN", std::nearbyint(x[0])),
    MATHS("sqrt", std::sqrt(x[0])),
    MATHS("rsqrt", 1 / std::sqrt(x[0])),
    MATHS("exp", std::exp(x[0])),
    MATHS("expm1", std::expm1(x[0])),
    MATHS("log", std::log(x[0])),
    MATHS("log2", std::log2(x[0])),
    MATHS("log1p", std::log1p(x[0])),
    {"logistic", "f", in_vectors<sigmoid>},
    {"tanh", "f", in_vectors<tanh>},
    MATHS("atanh", std::atanh(x[0])),
    MATHS("sin", std::sin(x[0])),
    MATHS("cos", std::cos(x[0])),
    MATHS("tan", std::tan(x[0])),
    MATHS("erf", std::erf(x[0])),
    MATHS("erfc", std::erfc(x[0])),
    MATHS("erf_inv", erf_inv(x[0])),
    EACH("is_finite", "f", Float, Bits, std::isfinite(x[0])),
    EACH("int32", "f", Float, Int, saturated<Int>(x[0])),
    EACH("uint32", "f", Float, Bits, saturated<Bits>(x[0])),

    // Signed numbers are computed as Bits wherever they may wrap round.
    ORDER("i", Int),
    ORDER("ub", Bits),
    FOLD("add", "iu", Bits, a + b),
    FOLD("mul", "iu", Bits, a * b),
    FOLD("and", "iub", Bits, a & b),
    FOLD("or", "iub", Bits, a | b),
    FOLD("xor", "iub", Bits, a ^ b),
    EACH("sub", "iu", Bits, Bits, x[0] - x[1]),
    EACH("neg", "iu", Bits, Bits, -x[0]),
    EACH("not", "iu", Bits, Bits, ~x[0]),
    EACH("not", "b", Bits, Bits, !x[0]),
    EACH("abs", "i", Int, Bits, x[0] < 0 ? -Bits(x[0]) : Bits(x[0])),
    EACH("sign", "i", Int, Int, (x[0] > 0) - (x[0] < 0)),
    EACH("div", "i", Int, Bits, x[1] ? std::int64_t(x[0]) / x[1] : -1),
    EACH("rem", "i", Int, Bits, x[1] ? std::int64_t(x[0]) % x[1] : x[0]),
    EACH("div", "u", Bits, Bits, x[1] ? x[0] / x[1] : ~0u),
    EACH("rem", "u", Bits, Bits, x[1] ? x[0] % x[1] : x[0]),
    EACH("shift_left", "iu", Bits, Bits, x[1] < 32 ? x[0] << x[1] : 0),
    EACH("shift_right_logical", "iu", Bits, Bits, x[1] < 32 ? x[0] >> x[1] : 0),
};

}  // namespace

// The number of the operation with this name, on operands of this kind; or -1.
RW_EXPORT int rw_tape_operation(const char* name, int kind) {
  for (const Operation& each : OPERATIONS)
    if (!std::strcmp(each.name, name) && std::strchr(each.kinds, kind)) return &each - OPERATIONS;
  return -1;
}

// Runs instructions up to the first of operation -1.
RW_EXPORT void rw_run_tape(const void* code, Sources sources) {
  for (auto* at = static_cast<const Instruction*>(code); at->operation >= 0; at = at->next())
    OPERATIONS[at->operation].run(*at, sources);
}

}  // namespace rw
