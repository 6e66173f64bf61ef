// The mid-rows core's score consumer, which computes S = K Q^T and the softmax. It follows the
// stages from the first boundary to the last. mainloop_sm90a.cuh has a table of its barriers.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "ops/attention/mid_rows/products_sm90a.cuh"

namespace onepass::mid_rows {

// Adjacent lanes of a warpgroup bring a bfloat16 query from a stage into float16's range, each with
// some of its steps. Rows from `heads` on become zeros.
template <typename Memory>
__device__ __forceinline__ void convert_queries(SharedAddress stage, int heads, float score_scale) {
  constexpr int kLanes = kWarpgroupSize / Memory::kRows;
  constexpr int kVectors = kMaxValueSize / kVectorSize / kLanes;
  constexpr uint32_t kExponents = 0x7F807F80;
  const int thread = not_negative(opaque(thread_index())) % kWarpgroupSize;
  const int row = thread / kLanes;
  const auto channel = [&](int i) {
    return (i / 2 * kLanes + thread % kLanes) * 16 + i % 2 * kVectorSize;
  };

  std::array<Vector<BFloat16>, kVectors> vectors{};
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (row < heads) vectors[i] = load_shared<BFloat16>(stage + row * kQueryPitch + 2 * channel(i));
    const auto& words = vectors[i].words;
    largest = __vimax3_u16x2(largest, words[0] & kExponents, words[1] & kExponents);
    largest = __vimax3_u16x2(largest, words[2] & kExponents, words[3] & kExponents);
  }
  const Float16Scale scale(max_lanes<kLanes>(float_of(max(largest << 16, largest & 0xFFFF0000))));

  // A step's even pairs of channels come first, as dequantize_key_fragments has them.
  Memory& memory = Memory::get();
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    Vector<Float16> converted;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t word = vectors[i / 2 * 2 + pair / 2].words[pair % 2 * 2 + i % 2];
      converted.words[pair] = pack_pair<Float16>(float_of(word << 16) * scale.inverse(),
                                                 float_of(word & 0xFFFF0000) * scale.inverse());
    }
    store_shared(shared_address(&memory.queries) + swizzled_offset<Memory::kRows>(row, channel(i)),
                 converted);
  }
  if (thread % kLanes == 0) memory.score_factors[row] = scale.value() * score_scale;
}

template <typename Memory>
class ScoreConsumer {
 public:
  __device__ ScoreConsumer(const AttentionParams& params, const SplitPlan& plan, int warp)
      : params_(params), plan_(plan), warp_(warp) {}

  // Unless work tiles are split, it calls report(query, head, maximum, sum) for each row. Returns
  // whether there was any work.
  template <typename Report>
  __device__ __forceinline__ bool run(Report report) {
    wait_for_stage();
    StageHeader header = Memory::header(stage_.slot());
    const bool has_work = header.next_block != StageHeader::kNoBlock;
    while (header.next_block != StageHeader::kNoBlock) {
      const int block = header.next_block;
      const float sink = own_sink(block);
      convert_queries<Memory>(Memory::stage(stage_.slot()), params_.group, params_.scale * kLog2E);
      fence_async_proxy();
      named_barrier_sync<kWarpgroupWarps>(kScoreWarpgroup);
      advance();
      publish(true);
      PerQuery<kRows> score_factors;
#pragma unroll
      for (int query = 0; query < kRows / 4; ++query)
        score_factors[query] = Memory::get().score_factors[lane_query_row(query)];

      Softmax softmax(warp_);
      bool is_first = true;
      for (int keys = wait_for_stage(); any_lane(keys > 0); keys = wait_for_stage()) {
        score_tile(softmax, score_factors, keys, is_first);
        is_first = false;
      }
      header = Memory::header(stage_.slot());
      publish(!is_first);
      finish(softmax, block, sink, header.was_bad, report);
    }
    advance();
    publish(true);
    return has_work;
  }

 private:
  static constexpr int kRows = Memory::kRows;

  using Softmax = WarpgroupSoftmax<Memory>;
  using Layout = Memory::Layout;

  __device__ static int own_row() { return PerRow<kRows>::row_at(late_lane_index() % kRows); }

  [[nodiscard]] __device__ float own_sink(int block) const {
    const WorkRows<kRows> rows(params_, plan_, block);
    return own_row() < rows.heads ? params_.sink(rows.first_head + own_row()) : -kInfinity;
  }

  // Returns its number of keys.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the first stage is known to be a boundary.
  __device__ int wait_for_stage() const {
    PipelineBarriers(Memory::get().stage_full).wait(stage_);
    return Memory::get().headers[stage_.slot()].keys;
  }

  // The stage before the previous one had this buffer.
  __device__ void wait_for_buffer() const {
    PipelineBarriers(Memory::get().stage_empty).wait(stage_.behind(2));
  }

  __device__ void advance() {
    __syncwarp();
    stage_.advance();
    buffer_ ^= 1;
  }

  // Hands the previous stage and its buffer to the value consumer.
  __device__ void publish(bool condition) const {
    PipelineBarriers(Memory::get().probabilities_full)[buffer_ ^ 1].arrive_if(condition &&
                                                                              lane_index() == 0);
  }

  [[nodiscard]] __device__ int own_key(int half) const {
    return warp_ * kWarpKeys + half * 8 + lane_index() / 4;
  }

  [[nodiscard]] __device__ Quad scales_of(int half) const {
    if constexpr (!Memory::kHasScales) return {1, 1, 1, 1};
    return std::bit_cast<Quad>(load_shared_words<uint4>(
        Memory::stage(stage_.slot()) + Layout::offset_of_key(own_key(half)) + kMaxValueSize));
  }

  // A tile's P is published only once the next tile's K Q^T is under way. Its product with the
  // values then runs beside that tile's softmax, when the tensor cores would otherwise be idle.
  __device__ __forceinline__ void score_tile(Softmax& softmax, const PerQuery<kRows>& factors,
                                             int keys, bool is_first) {
    const KeyScales scales{scales_of(0), scales_of(1)};
    auto scores = multiply_keys<Memory>(Memory::stage(stage_.slot()), warp_, scales,
                                        [&] { publish(!is_first); });
#pragma unroll
    for (int e = 0; e < kRows / 2; ++e) scores[e / 4][e % 4] *= factors[query_of(e)];
    if (any_lane(keys < kTileKeys)) [[unlikely]] {
#pragma unroll
      for (int e = 0; e < kRows / 2; ++e) {
        if (Layout::place_of(own_key(key_of(e))) >= keys) scores[e / 4][e % 4] = -kInfinity;
      }
    }
    wait_for_buffer();
    const bool rescales = softmax.update(scores, scales, buffer_, is_first);
    if (thread_index() % kWarpgroupSize == 0)
      Memory::get().factors[buffer_].are_new = rescales ? 1 : 0;
    advance();
  }

  // Leaves the factors that finish the output in the boundary's buffer. A split's output is
  // normalised by the merge instead.
  template <typename Report>
  __device__ __forceinline__ void finish(const Softmax& softmax, int block, float sink, bool is_bad,
                                         Report report) const {
    auto [max, sum, factor] = softmax.finish();
    if (is_bad) sum = NAN;
    const bool is_split = plan_.splits.value() > 1;
    if (!is_split) factor = sum == 0 ? 0.0F : factor * normalizer(max, sum, sink);
    wait_for_buffer();
    Memory& memory = Memory::get();
    if (softmax.owns_gain()) memory.factors[buffer_].by_group[warp_][late_lane_index()] = factor;
    if (warp_ == 0 && lane_index() < kRows) {
      const WorkRows<kRows> rows(params_, plan_, block);
      const int row = own_row();
      if (is_split) {
        memory.totals[row] = {max, sum};
      } else if (row < rows.heads) {
        report(rows.work.key_set, rows.first_head + row, max, sum);
      }
    }
    __syncwarp();
  }

  const AttentionParams& params_;
  const SplitPlan& plan_;
  int warp_;
  PipelineState stage_{Memory::kStages, 0, 1};
  int buffer_ = 0;
};

}  // namespace onepass::mid_rows
