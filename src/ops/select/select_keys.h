// The checked form of select_keys, its plan and its backends.
#pragma once

#include <algorithm>
#include <cstdint>

#include "math/fp8.h"
#include "ops/common/bad_index.h"
#include "ops/select/index_cache.h"
#include "ops/select/part_select.h"
#include "ops/select/radix_select.h"
#include "ops/select/warp_select.h"
#include "runtime/gpu.h"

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
  Divisor pool_entries;  // How many entries a selected pool adds to its list.
  bool lists_tail;
  onepass_dtype q_dtype;
  onepass_dtype weight_dtype;
  Fp8Options fp8;
  bool hadamard;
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
    visible_pools_ = request.is_bad() ? -1 : pools;
    tail_ = params.lists_tail ? tail : 0;
    if (params.row_offsets && seen > 0) offset_ = params.row_offsets.at(request_);
  }

  [[nodiscard]] ONEPASS_INLINE int request() const { return request_; }
  // How many pools the token selects among, or -1 if its request is bad.
  [[nodiscard]] ONEPASS_INLINE int visible_pools() const { return visible_pools_; }
  [[nodiscard]] ONEPASS_INLINE int tail() const { return tail_; }
  [[nodiscard]] ONEPASS_INLINE int64_t offset() const { return offset_; }

  // The row of the attention's cache for a selected index, or kBadIndex if it has none.
  [[nodiscard]] ONEPASS_INLINE int32_t row_of(int index) const {
    uint64_t row = shifted(index);
    if (params_->row_table && row <= INT32_MAX) {
      const auto [page, in_page] = params_->row_table.find(request_, static_cast<int>(row));
      if (static_cast<uint64_t>(page) > INT32_MAX) return kBadIndex;
      row = page * params_->row_table.page_size.value() + in_page;
    }
    return row <= INT32_MAX ? static_cast<int32_t>(row) : kBadIndex;
  }

  // Whether `count` indices have the rows from that of the first on.
  [[nodiscard]] ONEPASS_INLINE bool are_adjacent(int first, int32_t first_row, int count) const {
    if (first_row == kBadIndex || first_row > INT32_MAX - count ||
        shifted(first) + count > INT32_MAX)
      return false;
    const Divisor& page = params_->row_table.page_size;
    return !params_->row_table || page.divide(first_row).remainder + count <= page.value();
  }

  [[nodiscard]] ONEPASS_INLINE Culprit culprit(int index) const {
    const PageTable& table = params_->row_table;
    const int64_t covered = table ? int64_t{table.columns} * table.page_size.value() : 0;
    if (shifted(index) <= INT32_MAX && static_cast<int>(shifted(index)) < covered) {
      const auto position = static_cast<int>(shifted(index));
      return {SelectRule::kRowPage, table.element_of(request_, position),
              table.find(request_, position).page};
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
  int visible_pools_;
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

// A block scores as many adjacent queries at a time as it can hold the heads of.
struct GroupShape {
  Divisor queries;
  int lane_bits;    // A query's heads are padded to 32 << lane_bits.
  int set_up_cost;  // What loading the queries costs, in tiles of keys.
};

// The scorer of every GPU but Hopper.
struct WarpScoring {
  static constexpr int kThreads = 256;
  static constexpr int kWarpHeads = 64;  // Scored at a time.

  // The size of warp_scoring::Memory.
  static constexpr int memory_bytes(bool is_fp8) { return is_fp8 ? 87040 : 101376; }
};

// The one kernel that scores and lists any number of tokens, in chunks that it chooses itself.
struct ManyTokensSelection {
  static constexpr int kReservedBytes = 512;  // Of shared memory, before the warp selects'.

  WarpSelectPlan selection;
  int warps;  // That have memory for a selection.
  int room;   // In the workspace, in scores.
};

// The one kernel that scores and lists the tokens of a decode step.
struct FewTokensSelection {
  static constexpr int kThreads = 512;
  static constexpr int kMaxTokens = kThreads;
  static constexpr int kMaxHeads = 64;

  // The size of its shared memory, and of the part that then holds the radix select's.
  static constexpr int memory_bytes(bool is_fp8) { return is_fp8 ? 114368 : 152272; }
  static constexpr int kKeyBytes = 96 << 10;
};

enum class KeyScorer : uint8_t { kWgmma, kMma };

// Unless `few_tokens` or `many_tokens` is planned, one kernel computes the scores of each chunk of
// tokens, and the next makes the lists.
struct SelectKeysPlan {
  static constexpr int kTileKeys = 64;
  static constexpr int kBlockHeads = 384;  // Scored at a time, over all of a block's queries.
  static constexpr int kScoreThreads = 512;
  static constexpr size_t kMaxWorkspaceBytes = size_t{500} << 20;

  // The size of scoring::Memory.
  static constexpr int score_memory_bytes(bool is_fp8) { return is_fp8 ? 188416 : 232448; }

  KeyScorer scorer;
  int chunk_tokens;
  int pitch;  // 0 if every pool that the cache can hold is selected, so that none is scored.
  GroupShape groups;
  ManyTokensSelection many;
  Launch few_tokens;
  Launch many_tokens;
  Launch first_scores;
  Launch later_scores;  // These overlap the previous chunk's lists.
  Launch lists;
  Launch last_lists;              // The last chunk may be shorter.
  SelectMethod list_method;       // Of those two launches: kRadix or kParts.
  PartSelectPlan part_selection;  // For kParts.
  size_t workspace_bytes;
  size_t counter_bytes;

  // Of a chunk's scores. A part select's finalists follow them.
  [[nodiscard]] size_t chunk_bytes() const { return sizeof(float) * chunk_tokens * pitch; }
};

SelectKeysPlan plan_select_keys(const SelectKeysParams& params, const Gpu& gpu);

void select_keys_cpu(const SelectKeysParams& params);
void select_few_tokens_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                            const onepass_context& context);
void select_many_tokens_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                             const onepass_context& context);
void score_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                     const ScoreChunk& chunk, void* stream);
void select_many_tokens_mma_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                                 const onepass_context& context);
void score_keys_mma_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                         const ScoreChunk& chunk, void* stream);
void list_keys_in_parts_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                             const ScoreChunk& chunk, const onepass_context& context);
void list_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                    const ScoreChunk& chunk, void* stream);

}  // namespace onepass
