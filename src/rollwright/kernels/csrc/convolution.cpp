// Unpadded convolutions, each followed by ReLU, one image at a time. A layer's patches are a matrix
// whose tables point into its input, so none is copied.
//
// Operands: the images, their scale, then each layer's weight and bias.
// Options: whether the images' channels come first, then each layer's kernel and stride.
// Saved for the gradient: the hidden layers' outputs.
#include <vector>

#include "call.h"
#include "product.h"

namespace rw {
namespace {

constexpr Index MOST_GROUPS = 16;  // of images, each with gradients of its own to be added in order

struct Convolution {
  std::vector<Index> corners, taps;  // of each patch, and within one
  Index channels, inputs;
  Matrix weight;
  const float* bias;

  Index places() const { return corners.size(); }
  Index depth() const { return taps.size(); }
  Index outputs() const { return places() * weight.columns.count; }
  Matrix patches(const float* image) const {
    return {image, {places(), 0, corners.data()}, {depth(), 0, taps.data()}};
  }
};

struct Network {
  Array images;
  float scale;
  std::vector<Convolution> layers;
  Index largest = 0, work = 0;  // for one image

  Network(const Call& call, Index count, Index first_option)
      : images(call.operand(0)), scale(*call.operand(1).floats()) {
    bool is_planar = call.option(first_option);
    Index height = images.shape[1 + is_planar], width = images.shape[2 + is_planar];
    Index channels = images.shape[is_planar ? 1 : 3];
    for (Index index = 0; index < count; ++index, is_planar = false) {
      const Index kernel = call.option(first_option + 1 + 2 * index);
      const Index stride = call.option(first_option + 2 + 2 * index);
      const Index across = is_planar ? 1 : channels, plane = is_planar ? height * width : 1;
      const Array weight = call.operand(2 + 2 * index);
      Convolution layer{{}, {}, is_planar ? 1 : channels, height * width * channels,
                        row_major(weight.floats(), weight.shape[0], weight.shape[1]),
                        call.operand(3 + 2 * index).floats()};
      for (Index y = 0; y + kernel <= height; y += stride)
        for (Index x = 0; x + kernel <= width; x += stride) layer.corners.push_back((y * width + x) * across);
      for (Index y = 0; y < kernel; ++y)
        for (Index x = 0; x < kernel; ++x)
          for (Index c = 0; c < channels; ++c) layer.taps.push_back((y * width + x) * across + c * plane);
      height = (height - kernel) / stride + 1, width = (width - kernel) / stride + 1;
      channels = weight.shape[1];
      largest = std::max({largest, layer.inputs, layer.outputs()});
      work += layer.outputs() * layer.depth();
      layers.push_back(std::move(layer));
    }
  }

  void read(Index image, float* pixels) const {
    const Index size = layers[0].inputs;
    const float factor = 1 / scale;
    if (images.type == XLA_FFI_DataType_U8)
      scaled(images.as<std::uint8_t>() + image * size, factor, pixels, size);
    else
      scaled(images.floats() + image * size, factor, pixels, size);
  }

  template <class Pixel>
  static void scaled(const Pixel* __restrict from, float factor, float* __restrict to, Index count) {
    Index i = 0;
    for (; i + 64 <= count; i += 64)  // a count that the compiler knows, and so turns into vectors
      for (int j = 0; j < 64; ++j) to[i + j] = from[i + j] * factor;
    for (; i < count; ++i) to[i] = from[i] * factor;
  }
};

// Adds each patch's gradient to the place that the patch came from.
void scatter(const Convolution& layer, const float* of_patches, float* of_inputs) {
  std::fill_n(of_inputs, layer.inputs, 0.0f);
  for (Index corner : layer.corners)
    for (Index tap = 0; tap < layer.depth(); tap += layer.channels, of_patches += layer.channels) {
      float* pixel = of_inputs + corner + layer.taps[tap];
      each_vector(layer.channels, [&](Index c, Index lanes) {
        store(pixel + c, load(pixel + c, lanes) + load(of_patches + c, lanes), lanes);
      });
    }
}

}  // namespace

RW_KERNEL(convolution_stack) {
  const Index count = call.operands() / 2 - 1;
  const Network network(call, count, 0);
  const Index images = network.images.shape[0];
  parallel(images, images * network.work, [&](Index begin, Index end) {
    Floats scratch(2 * network.largest);
    for (Index image = begin; image < end; ++image) {
      float* from = scratch;
      network.read(image, from);
      for (Index index = 0; index < count; ++index) {
        const Convolution& layer = network.layers[index];
        const Index result = (index + 1) % count;
        float* to = result < call.results() ? call.result(result).floats() + image * layer.outputs()
                                            : scratch + result % 2 * network.largest;
        multiply(layer.patches(from), layer.weight, {to, layer.bias, 0, RELU});
        from = to;
      }
    }
  });
}

RW_KERNEL(convolution_stack_backward) {
  const Index count = call.operands() / 3 - 1, operands = 2 + 2 * count;
  const Network network(call, count, operands);
  const Index images = network.images.shape[0], groups = std::min(ceil_div(images, 8), MOST_GROUPS);
  float* of_images = gradient_of(call, 0);
  if (float* of_scale = gradient_of(call, 1)) *of_scale = 0;  // it counts as a constant

  std::vector<Packed> backs;
  std::vector<Index> starts{0};  // of each weight's and bias's gradient, within a group's
  Index most_patches = 0;
  for (const Convolution& layer : network.layers) {
    backs.emplace_back(layer.weight.transposed());
    for (Index rows : {layer.depth(), Index{1}}) starts.push_back(starts.back() + rows * layer.weight.columns.count);
    most_patches = std::max(most_patches, layer.places() * layer.depth());
  }
  Floats totals(groups * starts.back());

  parallel(groups, 3 * images * network.work, [&](Index begin, Index end) {
    Floats pixels(network.largest), gradient(network.largest), of_patches(most_patches);
    for (Index group = begin; group < end; ++group) {
      float* total = totals + group * starts.back();
      std::fill_n(total, starts.back(), 0.0f);
      for (Index image = images * group / groups; image < images * (group + 1) / groups; ++image) {
        auto of_image = [&](Index operand) {
          const Array array = call.operand(operand);
          return array.floats() + image * (array.size / images);
        };
        network.read(image, pixels);
        const float* after = of_image(call.operands() - 1);
        for (Index index = count - 1; index >= 0; --index, after = gradient) {
          const Convolution& layer = network.layers[index];
          const Index width = layer.weight.columns.count;
          through_slope(RELU, of_image(operands + (index + 1) % count), after, gradient, layer.outputs());
          const Matrix before = row_major(gradient, layer.places(), width);
          const Matrix patches = layer.patches(index ? of_image(operands + index) : pixels);
          float* of_weight = total + starts[2 * index];
          multiply(patches.transposed(), before, {of_weight, of_weight, width});
          add_rows(gradient, layer.places(), width, total + starts[2 * index + 1]);
          if (!index && !of_images) break;
          multiply(before, backs[index], {of_patches});
          scatter(layer, of_patches, gradient);
        }
        if (const Index size = network.layers[0].inputs; of_images)
          Network::scaled<float>(gradient, 1 / network.scale, of_images + image * size, size);
      }
    }
  });

  for (Index index = 0; index < 2 * count; ++index)
    if (float* result = gradient_of(call, 2 + index))
      each_vector(starts[index + 1] - starts[index], [&](Index i, Index lanes) {
        Vector sum{};
        for (Index group = 0; group < groups; ++group)
          sum += load(totals + group * starts.back() + starts[index] + i, lanes);
        store(result + i, sum, lanes);
      });
}

}  // namespace rw
