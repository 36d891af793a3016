// Dense layers, one after another.
#pragma once

#include "product.h"

namespace rw {

struct Layer {
  const float* weight;  // inputs × outputs
  const float* bias;
  Index inputs, outputs;
  Activation activation;
};

// `hidden`, if it is given, receives the outputs of each layer but the last.
void run_stack(const Layer* layers, Index count, const float* inputs, Index rows, float* outputs,
               float* const* hidden = nullptr);

}  // namespace rw
