// Tensor maps whose boxes span two axes besides the channels.
#pragma once

#include <array>

#include "runtime/tensor_map.h"

namespace onepass {

// What one copy moves, along the second, third and fourth axes. In shared memory, the matrices
// follow one another.
struct TensorBox {
  int matrices;
  int rows;
  int channels = kPanelChannels;
};

// As in tensor_map.h, for such a box.
CUtensorMap make_tensor_map(const Strided& tensor, const std::array<int, 4>& shape,
                            const TensorBox& box);

}  // namespace onepass
