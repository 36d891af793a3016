// An LSTM or a GRU along whole sequences.
//
// A step's cost is that of reading the weight, so as many steps as can be share one product: the
// first steps of all episodes, then their second steps, and so on.
//
// Operands: the weight, each step's input term, the first memory, and which steps end an episode.
// Saved for the gradient: each step's four gates, and the memory before it.
#include <vector>

#include "call.h"
#include "product.h"

namespace rw {
namespace {

// A step is counted by time, and then by sequence.
struct Sequences {
  const Array weight, from_inputs;
  const bool* ended;
  const Index size, gates, memory, batch, steps;
  const bool is_lstm;
  std::vector<std::vector<Index>> rounds;  // the steps that lie equally deep in their episodes

  explicit Sequences(const Call& call)
      : weight(call.operand(0)), from_inputs(call.operand(1)), ended(call.operand(3).as<bool>()),
        size(weight.shape[0]), gates(weight.shape[1]), memory(call.operand(2).shape[1]),
        batch(from_inputs.shape[1]), steps(from_inputs.shape[0] * batch), is_lstm(gates == 4 * size),
        rounds(1) {
    for (Index step = 0; step < steps; ++step)
      if (step < batch || ended[step - batch]) rounds[0].push_back(step);
    while (true) {
      std::vector<Index> next;
      for (Index step : rounds.back())
        if (goes_on(step)) next.push_back(step + batch);
      if (next.empty()) return;
      rounds.push_back(std::move(next));
    }
  }

  bool goes_on(Index step) const { return step + batch < steps && !ended[step]; }

  // These steps' rows of an array, or the start of each.
  static Matrix rows(const float* array, const std::vector<Index>& steps, Index apart, Index columns,
                     std::vector<Index>& table) {
    table.clear();
    for (Index step : steps) table.push_back(step * apart);
    return {array, {Index(table.size()), 0, table.data()}, {columns, 1}};
  }
};

// Some lanes of each of the equal parts of a row: its gates, or its output and its cell.
struct Parts {
  float* start;
  Index size, lanes;

  Vector operator[](int part) const { return load(start + part * size, lanes); }
  void set(std::initializer_list<Vector> parts) const {
    Index offset = -size;
    for (Vector part : parts) store(start + (offset += size), part, lanes);
  }
};

void lstm(Parts input, Parts hidden, Parts before, Parts gates, Parts after) {
  const Vector admit = sigmoid(input[0] + hidden[0]), keep = sigmoid(input[1] + hidden[1]);
  const Vector candidate = tanh(input[2] + hidden[2]), emit = sigmoid(input[3] + hidden[3]);
  const Vector cell = keep * before[1] + admit * candidate;
  gates.set({admit, keep, candidate, emit});
  after.set({emit * tanh(cell), cell});
}

// `of_memory` is the gradient of the memory after the step, and becomes that of the memory before,
// apart from what passes through the weight.
void lstm_backward(Vector of_output, Parts gates, Parts before, Parts of_memory, Parts of_input) {
  const Vector admit = gates[0], keep = gates[1], candidate = gates[2], emit = gates[3];
  const Vector shown = tanh(keep * before[1] + admit * candidate);
  of_output += of_memory[0];
  const Vector of_cell = of_memory[1] + of_output * emit * (1.0f - shown * shown);
  of_input.set({of_cell * candidate * admit * (1.0f - admit), of_cell * before[1] * keep * (1.0f - keep),
                of_cell * admit * (1.0f - candidate * candidate), of_output * shown * emit * (1.0f - emit)});
  of_memory.set({Vector{}, of_cell * keep});
}

void gru(Parts input, Parts hidden, Parts before, Parts gates, Parts after) {
  const Vector reset = sigmoid(input[0] + hidden[0]), keep = sigmoid(input[1] + hidden[1]);
  const Vector candidate = tanh(input[2] + reset * hidden[2]);
  gates.set({reset, keep, candidate, hidden[2]});
  after.set({keep * before[0] + (1.0f - keep) * candidate});
}

void gru_backward(Vector of_output, Parts gates, Parts before, Parts of_memory, Parts of_input,
                  Parts of_hidden) {
  const Vector reset = gates[0], keep = gates[1], candidate = gates[2];
  of_output += of_memory[0];
  const Vector of_candidate = of_output * (1.0f - keep) * (1.0f - candidate * candidate);
  const Vector of_reset = of_candidate * gates[3] * reset * (1.0f - reset);
  const Vector of_keep = of_output * (before[0] - candidate) * keep * (1.0f - keep);
  of_input.set({of_reset, of_keep, of_candidate});
  of_hidden.set({of_reset, of_keep, of_candidate * reset});
  of_memory.set({of_output * keep});
}

}  // namespace

RW_KERNEL(unroll) {
  const Sequences all(call);
  const Index size = all.size, memory = all.memory;
  const bool saves = call.results() > 1;
  Floats unsaved(saves ? 0 : all.steps * memory), unsaved_gates(4 * size), last(memory);
  Floats from_hidden(all.rounds[0].size() * all.gates);
  float *outputs = call.result(0).floats(), *before = saves ? call.result(2).floats() : unsaved;
  for (Index step : all.rounds[0]) std::fill_n(before + step * memory, memory, 0.0f);
  std::copy_n(call.operand(2).floats(), all.batch * memory, before);

  const Packed weight(row_major(all.weight.floats(), size, all.gates));
  std::vector<Index> table;
  for (const auto& round : all.rounds) {
    multiply(all.rows(before, round, memory, size, table), weight, {from_hidden});
    float* hidden = from_hidden;
    for (Index step : round) {
      float* gates = saves ? call.result(1).floats() + step * 4 * size : unsaved_gates;
      float* after = all.goes_on(step) ? before + (step + all.batch) * memory : last;
      each_vector(size, [&](Index i, Index lanes) {
        auto at = [&](float* row) { return Parts{row + i, size, lanes}; };
        (all.is_lstm ? lstm : gru)(at(all.from_inputs.floats() + step * all.gates), at(hidden),
                                   at(before + step * memory), at(gates), at(after));
      });
      std::copy_n(after, size, outputs + step * size);
      hidden += all.gates;
    }
  }
}

RW_KERNEL(unroll_backward) {
  const Sequences all(call);
  const Index size = all.size, memory = all.memory, terms = all.steps * all.gates;
  float *gates = call.operand(5).floats(), *before = call.operand(6).floats();
  const float* of_outputs = call.operand(7).floats();
  Floats unwanted(gradient_of(call, 1) ? 0 : terms), of_gru(all.is_lstm ? 0 : terms);
  Floats of_before(all.steps * memory), through_weight(all.rounds[0].size() * size);
  float* of_inputs = gradient_of(call, 1) ? gradient_of(call, 1) : unwanted;
  float* of_hidden = all.is_lstm ? of_inputs : of_gru;

  const Packed back(row_major(all.weight.floats(), size, all.gates).transposed());
  std::vector<Index> table;
  for (auto round = all.rounds.rbegin(); round != all.rounds.rend(); ++round) {
    for (Index step : *round) {
      float* of_memory = of_before + step * memory;
      if (all.goes_on(step))
        std::copy_n(of_memory + all.batch * memory, memory, of_memory);
      else
        std::fill_n(of_memory, memory, 0.0f);
      each_vector(size, [&](Index i, Index lanes) {
        auto at = [&](float* rows, Index width) { return Parts{rows + step * width + i, size, lanes}; };
        const Vector of_output = load(of_outputs + step * size + i, lanes);
        if (all.is_lstm)
          lstm_backward(of_output, at(gates, 4 * size), at(before, memory), at(of_before, memory),
                        at(of_inputs, all.gates));
        else
          gru_backward(of_output, at(gates, 4 * size), at(before, memory), at(of_before, memory),
                       at(of_inputs, all.gates), at(of_hidden, all.gates));
      });
    }
    multiply(all.rows(of_hidden, *round, all.gates, all.gates, table), back, {through_weight});
    const float* row = through_weight;
    for (Index step : *round)
      for (Index i = 0; i < size; ++i) of_before[step * memory + i] += *row++;
  }

  if (float* of_weight = gradient_of(call, 0))
    multiply({before, {size, 1}, {all.steps, memory}}, row_major(of_hidden, all.steps, all.gates), {of_weight});
  if (float* of_memory = gradient_of(call, 2)) std::copy_n(&of_before[0], all.batch * memory, of_memory);
}

}  // namespace rw
