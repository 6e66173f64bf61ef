#include "runtime/tensor_map.h"

#include "runtime/driver.h"

namespace onepass {

CUtensorMap make_tensor_map(const Strided& tensor, const std::array<int, 4>& shape,
                            const TensorBox& box) {
  // The driver counts axes from the fastest, and checks the stride even of an axis of size 1.
  std::array<cuuint64_t, 4> sizes{static_cast<cuuint64_t>(shape[3])};
  std::array<cuuint64_t, 3> byte_strides{};
  for (int axis = 0; axis < 3; ++axis) {
    sizes.at(3 - axis) = shape.at(axis);
    byte_strides.at(2 - axis) = shape.at(axis) > 1 ? tensor.strides.at(axis) : 16;
  }
  const std::array<cuuint32_t, 4> extents{static_cast<cuuint32_t>(box.channels),
                                          static_cast<cuuint32_t>(box.rows),
                                          static_cast<cuuint32_t>(box.matrices), 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};

  const CUtensorMapSwizzle swizzle =
      box.channels == kPanelChannels ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;

  CUtensorMap map{};
  cuda_check(driver().tensor_map_encode_tiled(
                 &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), tensor.data, sizes.data(),
                 byte_strides.data(), extents.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                 swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
             "encode a tensor map");
  return map;
}

}  // namespace onepass
