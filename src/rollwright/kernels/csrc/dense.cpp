// Operands: the inputs, then each layer's weight and bias. Options: each layer's activation.
// Saved for the gradient: the hidden layers' outputs.
#include "dense.h"

#include "call.h"

namespace rw {
namespace {

constexpr Index MOST_LAYERS = 16;
constexpr Index ROWS_AT_ONCE = 132;  // so that a layer's outputs are still cached for the next

Layer layer_of(const Call& call, Index index, Index first_option) {
  const Array weight = call.operand(1 + 2 * index);
  return {weight.floats(), call.operand(2 + 2 * index).floats(), weight.shape[0], weight.shape[1],
          Activation(call.option(first_option + index))};
}

// inputsᵀ · gradient
void weight_gradient(const Matrix& inputs, const Matrix& gradient, float* result) {
  const Index height = inputs.columns.count, width = gradient.columns.count;
  if (width >= LANES || width >= height) return multiply(inputs.transposed(), gradient, {result});
  Floats turned(width * height);  // its longer side fills the lanes
  multiply(gradient.transposed(), inputs, {turned});
  for (Index j = 0; j < width; ++j)
    for (Index i = 0; i < height; ++i) result[i * width + j] = turned[j * height + i];
}

}  // namespace

void run_stack(const Layer* layers, Index count, const float* inputs, Index rows, float* outputs,
               float* const* hidden) {
  Index widest = 0, work = 0;
  for (const Layer* layer = layers; layer < layers + count; ++layer)
    widest = std::max(widest, layer->outputs), work += rows * (layer->inputs + 16) * layer->outputs;
  const Index blocks = ceil_div(rows, ROWS_AT_ONCE), height = ceil_div(rows, blocks);

  parallel(blocks, work, [&](Index begin, Index end) {
    Floats scratch(hidden ? 0 : 2 * height * widest);
    for (Index top = begin * height; top < std::min(end * height, rows); top += height) {
      const float* from = inputs + top * layers->inputs;
      for (Index index = 0; index < count; ++index) {
        const Layer& layer = layers[index];
        float* to = index == count - 1 ? outputs + top * layer.outputs
                    : hidden           ? hidden[index] + top * layer.outputs
                                       : scratch + index % 2 * height * widest;
        multiply(row_major(from, std::min(height, rows - top), layer.inputs),
                 row_major(layer.weight, layer.inputs, layer.outputs),
                 {to, layer.bias, 0, layer.activation});
        from = to;
      }
    }
  });
}

RW_KERNEL(dense_stack) {
  const Index count = call.operands() / 2;
  Layer layers[MOST_LAYERS];
  float* hidden[MOST_LAYERS];
  for (Index index = 0; index < count; ++index) layers[index] = layer_of(call, index, 0);
  for (Index index = 1; index < call.results(); ++index) hidden[index - 1] = call.result(index).floats();
  const Array inputs = call.operand(0);
  run_stack(layers, count, inputs.floats(), inputs.shape[0], call.result(0).floats(),
            call.results() > 1 ? hidden : nullptr);
}

RW_KERNEL(dense_stack_backward) {
  const Index count = call.operands() / 3, operands = 1 + 2 * count, rows = call.operand(0).shape[0];
  Index widest = 0;
  for (Index index = 0; index < count; ++index) widest = std::max<Index>(widest, call.operand(2 + 2 * index).size);
  Floats scratch(2 * rows * widest);

  Layer layer = layer_of(call, count - 1, operands);
  const float* gradient = call.operand(call.operands() - 1).floats();
  if (layer.activation != IDENTITY) {
    float* before = scratch + count % 2 * rows * widest;
    through_slope(layer.activation, call.operand(operands).floats(), gradient, before, rows * layer.outputs);
    gradient = before;
  }
  for (Index index = count - 1; index >= 0; --index) {
    const float* inputs = call.operand(index ? operands + index : 0).floats();
    const Matrix after = row_major(gradient, rows, layer.outputs);
    if (float* of_bias = gradient_of(call, 2 + 2 * index)) {
      std::fill_n(of_bias, layer.outputs, 0.0f);
      add_rows(gradient, rows, layer.outputs, of_bias);
    }
    if (float* of_weight = gradient_of(call, 1 + 2 * index))
      weight_gradient(row_major(inputs, rows, layer.inputs), after, of_weight);

    const Matrix back = row_major(layer.weight, layer.inputs, layer.outputs).transposed();
    if (index) {
      float* before = scratch + index % 2 * rows * widest;
      layer = layer_of(call, index - 1, operands);
      multiply(after, back, {before, nullptr, 0, layer.activation, inputs});
      gradient = before;
    } else if (float* of_inputs = gradient_of(call, 0)) {
      multiply(after, back, {of_inputs});
    }
  }
}

}  // namespace rw
