// Operands: the inputs, then each layer's weight and bias. Options: each layer's activation.
// Saved for the gradient: the hidden layers' outputs.
//
// Threads share each product of a large stack. A small one's products are too short for that, so
// there each thread takes some rows through all the layers.
#include "call.h"
#include "product.h"

namespace rw {
namespace {

constexpr Index MOST_LAYERS = 16, MOST_GROUPS = 16;
constexpr Index SMALL = 1 << 15;  // parameters
constexpr Index ROWS_AT_ONCE = 132;  // so that a layer's outputs are still cached for the next

struct Layer {
  Matrix weight;
  const float* bias;
  Index inputs, outputs;
  Activation activation;
};

struct Stack {
  Layer layers[MOST_LAYERS];
  Index count, rows, widest = 0, parameters = 0, work = 0;

  Stack(const Call& call, Index count, Index first_option) : count(count), rows(call.operand(0).shape[0]) {
    for (Index index = 0; index < count; ++index) {
      const Array weight = call.operand(1 + 2 * index);
      const Index inputs = weight.shape[0], outputs = weight.shape[1];
      layers[index] = {row_major(weight.floats(), inputs, outputs), call.operand(2 + 2 * index).floats(),
                       inputs, outputs, Activation(call.option(first_option + index))};
      widest = std::max(widest, outputs);
      parameters += (inputs + 1) * outputs;
      work += rows * (inputs + 16) * outputs;
    }
  }

  bool is_small() const { return parameters <= SMALL; }
};

// inputsᵀ · gradient
void weight_gradient(const Matrix& inputs, const Matrix& gradient, float* result) {
  const Index height = inputs.columns.count, width = gradient.columns.count;
  if (width >= LANES || width >= height) return multiply(inputs.transposed(), gradient, {result});
  Floats turned(width * height);  // its longer side fills the lanes
  multiply(gradient.transposed(), inputs, {turned});
  for (Index j = 0; j < width; ++j)
    for (Index i = 0; i < height; ++i) result[i * width + j] = turned[j * height + i];
}

// From some `rows`, the gradients of the inputs, and those of each weight and bias that is not null.
void backward(const Call& call, const Stack& stack, Index top, Index rows, float* const* of_arrays) {
  const Index results = 1 + 2 * stack.count, last = stack.count - 1;
  Floats scratch(2 * rows * stack.widest);
  auto spare = [&](Index index) { return scratch + index % 2 * rows * stack.widest; };

  const Layer& output = stack.layers[last];
  const float* gradient = call.operand(call.operands() - 1).floats() + top * output.outputs;
  if (output.activation != IDENTITY) {
    const float* outputs = call.operand(results).floats() + top * output.outputs;
    through_slope(output.activation, outputs, gradient, spare(last + 1), rows * output.outputs);
    gradient = spare(last + 1);
  }
  for (Index index = last; index >= 0; gradient = spare(index--)) {
    const Layer& layer = stack.layers[index];
    const float* inputs = call.operand(index ? results + index : 0).floats() + top * layer.inputs;
    const Matrix after = row_major(gradient, rows, layer.outputs), back = layer.weight.transposed();
    if (float* of_weight = of_arrays[2 * index]) weight_gradient(row_major(inputs, rows, layer.inputs), after, of_weight);
    if (float* of_bias = of_arrays[2 * index + 1]) {
      std::fill_n(of_bias, layer.outputs, 0.0f);
      add_rows(gradient, rows, layer.outputs, of_bias);
    }
    if (index)
      multiply(after, back, {spare(index), nullptr, 0, stack.layers[index - 1].activation, inputs});
    else if (float* of_inputs = gradient_of(call, 0))
      multiply(after, back, {of_inputs + top * layer.inputs});
  }
}

}  // namespace

RW_KERNEL(dense_stack) {
  const Stack stack(call, call.operands() / 2, 0);
  const Index blocks = ceil_div(stack.rows, (stack.is_small() ? 1 : 4) * ROWS_AT_ONCE);
  const Index height = ceil_div(stack.rows, blocks), room = height * stack.widest;
  parallel(blocks, stack.is_small() ? stack.work : 0, [&](Index begin, Index end) {
    Floats scratch(call.results() == stack.count ? 0 : 2 * room);
    for (Index top = begin * height; top < std::min(end * height, stack.rows); top += height) {
      const float* from = call.operand(0).floats() + top * stack.layers[0].inputs;
      for (Index index = 0; index < stack.count; ++index) {
        const Layer& layer = stack.layers[index];
        const Index result = (index + 1) % stack.count;
        float* to = result < call.results() ? call.result(result).floats() + top * layer.outputs
                                            : scratch + index % 2 * room;
        multiply(row_major(from, std::min(height, stack.rows - top), layer.inputs), layer.weight,
                 {to, layer.bias, 0, layer.activation});
        from = to;
      }
    }
  });
}

// Each group of rows has gradients of its own, which are then added in order to the first's.
RW_KERNEL(dense_stack_backward) {
  const Index count = call.operands() / 3;
  const Stack stack(call, count, 1 + 2 * count);
  const Index groups = stack.is_small() ? std::min(ceil_div(stack.rows, ROWS_AT_ONCE), MOST_GROUPS) : 1;
  Floats partial((groups - 1) * stack.parameters);
  float* of_arrays[MOST_GROUPS][2 * MOST_LAYERS];
  for (Index array = 0, start = 0; array < 2 * count; start += call.operand(++array).size) {
    of_arrays[0][array] = gradient_of(call, 1 + array);
    for (Index group = 1; group < groups; ++group)
      of_arrays[group][array] = of_arrays[0][array] ? partial + (group - 1) * stack.parameters + start : nullptr;
  }
  parallel(groups, 2 * stack.work, [&](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      const Index top = stack.rows * group / groups, bottom = stack.rows * (group + 1) / groups;
      backward(call, stack, top, bottom - top, of_arrays[group]);
    }
  });
  for (Index group = 1; group < groups; ++group)
    for (Index array = 0; array < 2 * count; ++array)
      if (float* total = of_arrays[0][array]) add_rows(of_arrays[group][array], 1, call.operand(1 + array).size, total);
}

}  // namespace rw
