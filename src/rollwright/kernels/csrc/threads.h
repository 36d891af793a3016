// Sharing a loop among cores. No result may depend on how its range is cut.
#pragma once

#include "vectors.h"

namespace rw {

// A reference to a lambda, for the length of one call.
template <class... Arguments>
class Callback {
 public:
  template <class Function>
  Callback(const Function& function)
      : function_(&function), call_([](const void* function, Arguments... arguments) {
          (*static_cast<const Function*>(function))(arguments...);
        }) {}
  void operator()(Arguments... arguments) const { call_(function_, arguments...); }

 private:
  const void* function_;
  void (*call_)(const void*, Arguments...);
};

// Calls `run(begin, end)` on parts of [0, count). The `work` of the whole, in multiplications or
// their like, decides whether other threads are worth asking.
void parallel(Index count, Index work, Callback<Index, Index> run);

}  // namespace rw
