// The gradient's norm, Adam's step, and the sort that shuffles minibatches.
#include <cmath>
#include <vector>

#include "call.h"
#include "threads.h"

namespace rw {
namespace {

constexpr Index PIECE = 1 << 14;  // floats

// A stretch of one array, and where that lies among all the arrays laid end to end.
struct Piece {
  Index array, start, count, flat_start;
};

std::vector<Piece> pieces_of(const Call& call, Index first, Index arrays) {
  std::vector<Piece> pieces;
  pieces.reserve(2 * arrays);
  for (Index array = 0, before = 0; array < arrays; ++array) {
    const Index size = call.operand(first + array).size;
    for (Index start = 0; start < size; start += PIECE)
      pieces.push_back({array, start, std::min(PIECE, size - start), before + start});
    before += size;
  }
  return pieces;
}

Index size_of(const std::vector<Piece>& pieces) { return pieces.back().flat_start + pieces.back().count; }

}  // namespace

RW_KERNEL(global_norm) {
  const auto pieces = pieces_of(call, 0, call.operands());
  Floats partial(pieces.size() * LANES);
  parallel(pieces.size(), 16 * size_of(pieces), [&](Index begin, Index end) {
    for (Index index = begin; index < end; ++index) {
      const Piece& piece = pieces[index];
      const float* data = call.operand(piece.array).floats() + piece.start;
      Vector sum{}, other{};  // in turn, so that neither waits for its last addition
      each_vector(piece.count, [&](Index i, Index lanes) {
        const Vector x = load(data + i, lanes);
        sum = std::exchange(other, sum + x * x);
      });
      store(partial + index * LANES, sum + other);
    }
  });
  Vector sum{};
  for (std::size_t index = 0; index < pieces.size(); ++index) sum += load(partial + index * LANES);
  float total = 0;
  for (int lane = 0; lane < LANES; ++lane) total += sum[lane];
  *call.result(0).floats() = std::sqrt(total);
}

// Operands: the fields of `AdamStep`, the gradients, and then what is changed in place as the
// results: the count of steps, the parameters, and the two moments.
// The option is the count of parameter arrays. Each moment has as many, or one flat array.
RW_KERNEL(adam) {
  enum { IS_TAKEN, SCALE, RATE, BETA1, BETA2, EPS, PENALTY, DECAY, GRADIENTS };
  if (!*call.operand(IS_TAKEN).as<bool>()) return;
  const Index arrays = call.option(0), moments = (call.results() - 1 - arrays) / 2;
  std::int32_t& steps = *call.result(0).as<std::int32_t>();
  steps += steps < INT32_MAX;
  const auto pieces = pieces_of(call, GRADIENTS, arrays);

  parallel(pieces.size(), 48 * size_of(pieces), [&](Index begin, Index end) {
    auto number = [&](Index operand) { return *call.operand(operand).floats(); };
    const float scale = number(SCALE), beta1 = number(BETA1), beta2 = number(BETA2), eps = number(EPS);
    const float penalty = number(PENALTY), kept = 1 - number(RATE) * number(DECAY);
    const float rate = number(RATE) / (1 - std::pow(beta1, float(steps)));
    const float unbiased = 1 / (1 - std::pow(beta2, float(steps)));
    for (const Piece* piece = &pieces[begin]; piece < pieces.data() + end; ++piece) {
      auto moment = [&](Index first) {
        return moments == arrays ? call.result(first + piece->array).floats() + piece->start
                                 : call.result(first).floats() + piece->flat_start;
      };
      const float* gradients = call.operand(GRADIENTS + piece->array).floats() + piece->start;
      float* parameters = call.result(1 + piece->array).floats() + piece->start;
      float *means = moment(1 + arrays), *squares = moment(1 + arrays + moments);
      each_vector(piece->count, [=](Index i, Index lanes) {
        const Vector parameter = load(parameters + i, lanes);
        Vector gradient = scale * load(gradients + i, lanes);
        if (penalty != 0) gradient += penalty * parameter;
        const Vector mean = beta1 * load(means + i, lanes) + (1 - beta1) * gradient;
        const Vector square = beta2 * load(squares + i, lanes) + (1 - beta2) * gradient * gradient;
        store(means + i, mean, lanes), store(squares + i, square, lanes);
        store(parameters + i, kept * parameter - rate * mean / (sqrt(square * unbiased) + eps), lanes);
      });
    }
  });
}

// Unsigned words, by one byte after another.
RW_KERNEL(sort) {
  const Index size = call.operand(0).size;
  std::vector<std::uint32_t> spare(size);
  const std::uint32_t* from = call.operand(0).as<std::uint32_t>();
  for (int shift = 0; shift < 32; shift += 8) {
    std::uint32_t* to = shift % 16 ? call.result(0).as<std::uint32_t>() : spare.data();
    Index starts[257] = {};
    for (Index i = 0; i < size; ++i) ++starts[(from[i] >> shift & 255) + 1];
    for (int byte = 0; byte < 256; ++byte) starts[byte + 1] += starts[byte];
    for (Index i = 0; i < size; ++i) to[starts[from[i] >> shift & 255]++] = from[i];
    from = to;
  }
}

}  // namespace rw
