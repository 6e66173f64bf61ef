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

template <typename T>
std::vector<T> read_row(const SparseAppendParams& params, int token, int head) {
  const T* given = params.rows.at<const T>(token, head);
  std::vector<T> row(given, given + params.width);
  if (params.norm) {
    std::vector<float> values = widen(given, params.norm.formula.width);
    normalize_cpu(values, params.norm.weight, params.norm.formula);
    narrow(values, row.data());
  }
  return row;
}

void copy_row(const SparseAppendParams& params, int token, int slot) {
  with_activation_type(params.dtype, [&]<typename T>() {
    for (int head = 0; head < params.kv_heads.value(); ++head) {
      std::memcpy(params.cache.body(slot) + head * params.cache.head_stride,
                  read_row<T>(params, token, head).data(), params.width * sizeof(T));
    }
  });
}

void encode_row(const SparseAppendParams& params, int token, int slot) {
  const Fp8Layout layout = fp8_layout(params.format);
  const std::vector<BFloat16> row = read_row<BFloat16>(params, token, 0);
  const std::vector<float> values = widen(row.data(), layout.fp8_channels);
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
  std::memcpy(body + layout.plain_offset, row.data() + layout.fp8_channels,
              layout.plain_channels * sizeof(BFloat16));
}

}  // namespace

void sparse_append_cpu(const SparseAppendParams& params) {
  std::unordered_map<int64_t, int> last_writers;
  for (int token = 0; token < params.tokens; ++token) last_writers[params.slots[token]] = token;
  parallel_for(params.tokens, [&](int token) {
    const int64_t slot = params.padding.translate(params.slots[token]);
    if (slot == -1 || last_writers.at(slot) != token) return;
    const auto store = params.format == ONEPASS_ROWS_PLAIN ? copy_row : encode_row;
    store(params, token, static_cast<int>(slot));
  });
}

}  // namespace onepass
