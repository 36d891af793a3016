// How XLA calls a kernel. Its C interface is stable across versions, and quick to compile.
#pragma once

#include "vectors.h"
#include "xla/ffi/api/c_api.h"

namespace rw {

// One copy of an operand or a result. `kernels/primitives.py` has checked its shape and type.
struct Array {
  void* data;
  const std::int64_t* shape;
  Index size;
  XLA_FFI_DataType type;

  float* floats() const { return static_cast<float*>(data); }
  template <class Element>
  Element* as() const {
    return static_cast<Element*>(data);
  }
};

// The one attribute is a list of integers: how many leading axes `vmap` has added to every array,
// and then the kernel's options.
class Call {
 public:
  explicit Call(const XLA_FFI_CallFrame& frame)
      : frame_(frame),
        integers_(static_cast<const std::int32_t*>(
            static_cast<const XLA_FFI_Array*>(frame.attrs.attrs[0])->data)) {}

  Index operands() const { return frame_.args.size; }
  Index results() const { return frame_.rets.size; }
  Array operand(Index index) const { return array(frame_.args.args[index]); }
  Array result(Index index) const { return array(frame_.rets.rets[index]); }
  int option(Index index) const { return integers_[1 + index]; }

  void for_each_copy(void (*kernel)(const Call&)) {
    const auto* shape = static_cast<const XLA_FFI_Buffer*>(frame_.args.args[0])->dims;
    Index copies = 1;
    for (int axis = 0; axis < integers_[0]; ++axis) copies *= shape[axis];
    for (copy_ = 0; copy_ < copies; ++copy_) kernel(*this);
  }

 private:
  Array array(const void* opaque) const {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(opaque);
    Index size = 1;
    for (Index axis = integers_[0]; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
    const bool is_bytes = buffer.dtype == XLA_FFI_DataType_U8 || buffer.dtype == XLA_FFI_DataType_PRED;
    char* data = static_cast<char*>(buffer.data) + copy_ * size * (is_bytes ? 1 : 4);
    return {data, buffer.dims + integers_[0], size, buffer.dtype};
  }

  const XLA_FFI_CallFrame& frame_;
  const std::int32_t* integers_;
  Index copy_ = 0;
};

// A backward kernel's first options flag the operands whose gradients are wanted, and those are
// its results. This gives one, or null.
inline float* gradient_of(const Call& call, Index operand) {
  Index place = 0;
  for (Index earlier = 0; earlier < operand; ++earlier) place += call.option(earlier);
  return call.option(operand) ? call.result(place).floats() : nullptr;
}

inline XLA_FFI_Error* serve(XLA_FFI_CallFrame* frame, void (*kernel)(const Call&)) {
  if (auto* asked = frame->extension_start; asked && asked->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(asked)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata.traits = 0, metadata.state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  try {
    Call(*frame).for_each_copy(kernel);
    return nullptr;
  } catch (const std::bad_alloc&) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                    "Out of memory in a native kernel. Try a smaller batch_size.",
                                    XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}

#define RW_KERNEL(name)                                                                       \
  static void name(const Call&);                                                              \
  RW_EXPORT XLA_FFI_Error* rw_##name(XLA_FFI_CallFrame* frame) { return serve(frame, name); } \
  static void name(const Call& call)

}  // namespace rw
