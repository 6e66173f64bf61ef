// The definition of sparse_append.
#include <cmath>
#include <cstddef>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "math/fp8.h"
#include "ops/attention/sparse/sparse_append.h"
#include "ops/common/cpu_rows.h"

namespace onepass {
namespace {

// Both activation types are copied alike.
void copy_row(const SparseAppendParams& params, int token, int slot) {
  for (int head = 0; head < params.kv_heads.value(); ++head) {
    std::memcpy(params.cache.body(slot) + head * params.cache.head_stride,
                params.rows.at<const uint16_t>(token, head), params.width * sizeof(uint16_t));
  }
}

void encode_row(const SparseAppendParams& params, int token, int slot) {
  const Fp8Layout layout = fp8_layout(params.format);
  const auto* row = params.rows.at<const BFloat16>(token, 0);
  const std::vector<float> values = widen(row, layout.fp8_channels);
  std::byte* body = params.cache.body(slot);
  if (!layout.has_scales()) {
    for (int i = 0; i < layout.fp8_channels; ++i)
      body[i] = std::byte{to_e4m3(nan_beyond_e4m3(values[i]))};
    return;
  }
  std::byte* scales = params.cache.scales(slot, layout);
  if (layout.scales_apart()) std::memset(scales, 0, Fp8Layout::kApartScaleBytes);

  for (int group = 0; group < layout.groups(); ++group) {
    const int first = group * layout.group_channels;
    const int end = first + layout.group_channels;
    float amax = 0;
    for (int i = first; i < end; ++i) amax = max_or_nan(amax, std::fabs(values[i]));
    const float scale = fp8_scale(amax, kDefaultAmaxFloor, params.ue8m0);
    for (int i = first; i < end; ++i) body[i] = std::byte{to_e4m3(values[i] / scale)};
    if (layout.scales_apart()) {
      scales[group] = std::byte{to_e8m0(scale)};
    } else {
      reinterpret_cast<float*>(scales)[group] = scale;
    }
  }
  std::memcpy(body + layout.plain_offset, row + layout.fp8_channels,
              layout.plain_channels * sizeof(BFloat16));
}

}  // namespace

void sparse_append_cpu(const SparseAppendParams& params) {
  std::unordered_map<int64_t, int> last_writers;
  for (int token = 0; token < params.tokens; ++token) last_writers[params.slots[token]] = token;
  parallel_for(params.tokens, [&](int token) {
    const int64_t slot = params.slots[token];
    if (slot == -1 || last_writers.at(slot) != token) return;
    const auto store = params.format == ONEPASS_ROWS_PLAIN ? copy_row : encode_row;
    store(params, token, static_cast<int>(slot));
  });
}

}  // namespace onepass
