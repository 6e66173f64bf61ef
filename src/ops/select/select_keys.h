// The checked form of select_keys, its plan and its backends.
#pragma once

#include <algorithm>
#include <cstdint>

#include "math/fp8.h"
#include "ops/select/index_cache.h"
#include "ops/select/top_k.h"

namespace onepass {

inline constexpr int kMaxIndexHeads = 128;

struct SelectKeysParams {
  Requests requests;
  IndexCache cache;
  Rows q;  // By token, in bytes.
  int64_t head_stride;
  Rows weights;
  Rows indices;
  Rows counts;
  Integers row_offsets;
  PageTable row_table;
  int heads;
  int k;
  int width;             // Of a list.
  Divisor pool_entries;  // What a selected pool adds to its list.
  bool lists_tail;
  onepass_dtype q_dtype;
  onepass_dtype weight_dtype;
  onepass_fp8_options fp8;
  BadValueLog log;

  [[nodiscard]] ONEPASS_INLINE const std::byte* head(int token, int index) const {
    return q.row<const std::byte>(token) + index * head_stride;
  }

  [[nodiscard]] ONEPASS_INLINE float weight(int token, int index) const {
    return weight_dtype == ONEPASS_FLOAT32
               ? weights.row<const float>(token)[index]
               : load_float({weights.row<const uint16_t>(token), weight_dtype}, index);
  }
};

// One token's row of the result: the entries of the selected pools, then the tail, then padding.
class SelectedList {
 public:
  // The value that leaves an index without a row.
  struct Culprit {
    SelectRule rule;
    int element;
    int64_t value;
  };

  ONEPASS_INLINE SelectedList(const SelectKeysParams& params, int token) : params_(&params) {
    const Request request = params.requests.of_token(token);
    const int seen = std::max(request.position(token) + 1, 0);
    const auto [pools, tail] = params.requests.pool_size.divide(seen);
    request_ = request.index;
    candidates_ = request.is_bad() ? -1 : pools;
    tail_ = params.lists_tail ? tail : 0;
    if (params.row_offsets && seen > 0) offset_ = params.row_offsets.at(request_);
  }

  [[nodiscard]] ONEPASS_INLINE int request() const { return request_; }
  [[nodiscard]] ONEPASS_INLINE int candidates() const { return candidates_; }  // -1 if it is bad.
  [[nodiscard]] ONEPASS_INLINE int tail() const { return tail_; }

  // kBadIndex if there is none.
  [[nodiscard]] ONEPASS_INLINE int32_t row_of(int index) const {
    uint64_t row = shifted(index);
    if (params_->row_table && row <= INT32_MAX) {
      const auto [page, place] = params_->row_table.find(request_, static_cast<int>(row));
      if (static_cast<uint64_t>(page) > INT32_MAX) return kBadIndex;
      row = page * params_->row_table.page_size.value() + place;
    }
    return row <= INT32_MAX ? static_cast<int32_t>(row) : kBadIndex;
  }

  [[nodiscard]] ONEPASS_INLINE Culprit culprit(int index) const {
    const PageTable& table = params_->row_table;
    const int64_t covered = table ? int64_t{table.columns} * table.page_size.value() : 0;
    if (shifted(index) <= INT32_MAX && static_cast<int>(shifted(index)) < covered) {
      const auto place = static_cast<int>(shifted(index));
      return {SelectRule::kRowPage, table.element_of(request_, place),
              table.find(request_, place).page};
    }
    if (offset_ != 0) return {SelectRule::kRowOffset, request_, offset_};
    return {SelectRule::kLengthWithoutRows, request_, params_->requests.seq_lens.at(request_)};
  }

 private:
  // In unsigned arithmetic, a negative result is too high as well.
  [[nodiscard]] ONEPASS_INLINE uint64_t shifted(int index) const {
    return static_cast<uint64_t>(offset_) + index;
  }

  const SelectKeysParams* params_;
  int request_;
  int candidates_;
  int tail_;
  int64_t offset_ = 0;
};

// The scores of a run of the call's tokens, in the workspace.
struct ScoreChunk {
  float* scores;
  int pitch;
  int first_token;
  int end_token;

  [[nodiscard]] ONEPASS_INLINE float* of(int token) const {
    return scores + int64_t{token - first_token} * pitch;
  }
};

// One kernel scores a chunk, and the next makes its lists.
struct SelectKeysPlan {
  static constexpr int kTileKeys = 64;
  static constexpr int kBlockHeads = 384;  // What a block scores at a time, over all its queries.
  static constexpr size_t kMostWorkspaceBytes = size_t{500} << 20;

  int chunk_tokens;
  int pitch;        // 0 if every pool that the cache can hold is selected.
  int query_heads;  // The heads, padded to 32, 64 or 128.
  int score_blocks;
  TopKPlan top_k;
  size_t workspace_bytes;
  size_t counter_bytes;
};

SelectKeysPlan plan_select_keys(const SelectKeysParams& params, const Gpu& gpu);

void select_keys_cpu(const SelectKeysParams& params);
void score_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                     const ScoreChunk& chunk, void* stream);
void list_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                    const ScoreChunk& chunk, void* stream);

}  // namespace onepass
