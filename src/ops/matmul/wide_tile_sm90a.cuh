// The consumers of the GEMMs whose tile is 128 tokens by two weight blocks, the tile's *halves*.
//
// Each of two warpgroups takes 64 tokens and both halves. So a gate, its up and their whole FP8
// group of 128 outputs are in the registers of four adjacent lanes.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include "device/fp8_quantize.cuh"
#include "device/pipeline_sm90.cuh"
#include "device/swizzle.cuh"
#include "ops/common/swiglu_steps.cuh"
#include "ops/matmul/operands_sm90a.cuh"

namespace onepass::persistent {

static_assert(kConsumerWarps == 2 * kWarpgroupWarps);

struct Stage {
  std::array<std::byte, kBlockTokens * kKBlockBytes> x;
  std::array<std::array<std::byte, kWeightTileBytes>, 2> weights;
};

struct StageScales {
  std::array<float, kBlockTokens> tokens;
  std::array<float, 2> weights;
};

// ---- Main loop ----------------------------------------------------------------------------------

// A warp's 16 tokens by the columns of each half.
using TileSums = std::array<Accumulator<kWeightBlock>, 2>;

// A consumer warp's end of the pipeline. `Storage` has its `stages`, `scales`, `full` and `empty`,
// and says whether cp.async fills the rows of x.
template <typename Storage>
class StageReader {
 public:
  // Returns the slot of the next tile's first stage, once that is full.
  [[nodiscard]] __device__ int wait_for_tile() const {
    wait_for_operands();
    return state_.slot();
  }

  // Releases the stages of a tile in which this warpgroup has nothing to do.
  __device__ void skip_tile(int k_blocks) {
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block, advance()) {
      wait_for_operands();
      __syncwarp();
      empty_barrier().arrive_if(lane_index() < cluster_size());
    }
  }

  __device__ void wait_for_operands() const {
    PipelineBarriers(Storage::get().full).wait(state_);
    if constexpr (Storage::kGathersRows) fence_async_proxy();
  }

  // Every block of the cluster multicasts into a stage, so lane i releases it to block i.
  [[nodiscard]] __device__ RemoteMbarrier empty_barrier() const {
    return {PipelineBarriers(Storage::get().empty)[state_.slot()],
            lane_index() & (cluster_size() - 1)};
  }

  [[nodiscard]] __device__ int slot() const { return state_.slot(); }
  __device__ void advance() { state_.advance(); }

 private:
  PipelineState state_{Storage::kStages, 0, 1};
};

// In FP8 each K block has scales of its own, so a half's wgmmas must end before their result is
// scaled and added. Meanwhile the tensor cores have only the other warpgroup's work. So everything
// else, such as waiting for the next stage and reading its scales, is done while wgmmas run.
template <typename Storage, typename Element>
class Consumer {
 public:
  __device__ explicit Consumer(int warp) : warp_(warp) {}

  __device__ StageReader<Storage>& reader() { return reader_; }

  __device__ __forceinline__ TileSums main_loop(int k_blocks) {
    if constexpr (std::is_same_v<Element, Float8>) {
      return scaled_loop(k_blocks);
    } else {
      return plain_loop(k_blocks);
    }
  }

 private:
  // A half's scale times that of each of the lane's two tokens.
  using RowFactors = std::array<float, 2>;
  using Factors = std::array<RowFactors, 2>;  // By half.

  __device__ __forceinline__ TileSums plain_loop(int k_blocks) {
    TileSums sums{};
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block, reader_.advance()) {
      reader_.wait_for_operands();
      issue_wgmmas(sums[0], 0, /*accumulate=*/true);
      issue_wgmmas(sums[1], 1, /*accumulate=*/true);
      const RemoteMbarrier empty = reader_.empty_barrier();
      wgmma_wait<0>(std::span(sums[0]), std::span(sums[1]));
      empty.arrive_if(lane_index() < cluster_size());
    }
    return sums;
  }

  __device__ __forceinline__ TileSums scaled_loop(int k_blocks) {
    TileSums sums{};
    Accumulator<kWeightBlock> unscaled;
    Factors factors = wait_for_stage();
#pragma unroll 1
    for (int remaining = k_blocks - 1; remaining >= 0; --remaining) {
      issue_wgmmas(unscaled, 0);
      wgmma_wait<0>(std::span(unscaled));
      add_scaled(sums[0], unscaled, factors[0]);

      issue_wgmmas(unscaled, 1);
      const RemoteMbarrier empty = reader_.empty_barrier();
      const RowFactors second = factors[1];
      // The last K block waits for its own stage again, which returns at once.
      if (remaining > 0) reader_.advance();
      factors = wait_for_stage();
      wgmma_wait<0>(std::span(unscaled));
      empty.arrive_if(lane_index() < cluster_size());
      add_scaled(sums[1], unscaled, second);
    }
    reader_.advance();
    return sums;
  }

  [[nodiscard]] __device__ Factors wait_for_stage() const {
    reader_.wait_for_operands();
    const StageScales& scales = Storage::get().scales[reader_.slot()];
    const float* tokens = &scales.tokens[16 * warp_ + lane_index() / 4];
    const auto times = [&](float weights) {
      return RowFactors{tokens[0] * weights, tokens[8] * weights};
    };
    return {times(scales.weights[0]), times(scales.weights[1])};
  }

  __device__ void issue_wgmmas(Accumulator<kWeightBlock>& result, int half,
                               bool accumulate = false) const {
    const SharedTiles stage(shared_address(&Storage::get().stages[reader_.slot()]));
    const auto x = stage.at<SumOver::kColumns>(warp_ / kWarpgroupWarps * 64 * kKBlockBytes);
    const auto weights =
        stage.at<SumOver::kColumns>(offsetof(Stage, weights) + half * kWeightTileBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kWgmmasPerKBlock; ++i)
      wgmma<Element>(std::span(result), x, i, weights, i, accumulate || i > 0);
    wgmma_commit();
  }

  __device__ static void add_scaled(Accumulator<kWeightBlock>& sums,
                                    const Accumulator<kWeightBlock>& unscaled,
                                    const RowFactors& factors) {
#pragma unroll
    for (int e = 0; e < kWeightBlock / 2; ++e)
      sums[e / 4][e % 4] = fmaf(factors[e / 2 % 2], unscaled[e / 4][e % 4], sums[e / 4][e % 4]);
    pin(std::span(sums));
  }

  int warp_;
  StageReader<Storage> reader_;
};

// ---- Epilogues ----------------------------------------------------------------------------------
//
// The whole warp calls `row_of(r)`, with r below 16, for the output's row of its token r, or -1.

// A warp stages its fragments in 16 swizzled rows of 128 bytes, so that it can store whole rows.
struct alignas(1024) Panel {
  using Fragments = std::array<FragmentA, 4>;

  std::array<std::byte, 16 * 128> bytes;

  __device__ static void store(SharedAddress panel, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_fragment_a(panel + blocks_down<16>(0, 16 * i), fragments[i]);
  }
};

// Where a lane stores its 16 bytes in four of the warp's rows. A row without a token is null.
using RowPointers = std::array<std::byte*, 4>;

template <typename RowOf>
__device__ RowPointers row_pointers(void* first_byte, int64_t pitch, RowOf row_of) {
  std::byte* const own = static_cast<std::byte*>(first_byte) + lane_index() % 8 * 16;
  RowPointers rows;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = row_of(4 * i + lane_index() / 8);
    rows[i] = row >= 0 ? own + static_cast<uint32_t>(row) * pitch : nullptr;
  }
  return rows;
}

// Stores 128 bytes of each row, from `offset` on. store(address, words) writes 16 of them.
template <typename Store>
__device__ void store_panel(SharedAddress panel, const Panel::Fragments& fragments,
                            const RowPointers& rows, int offset, Store store) {
  __syncwarp();
  Panel::store(panel, fragments);
  __syncwarp();
  std::array<uint4, 4> words;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i] = load_shared_words<uint4>(
        panel + swizzled_offset<16>(4 * i + lane_index() / 8, lane_index() % 8 * 8));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (rows[i] != nullptr) store(rows[i] + offset, words[i]);
  }
}

// The lane's 8 values of one of its two rows, in a quarter of the columns.
template <typename T>
__device__ Vector<T> rounded_row(const Accumulator<kWeightBlock>& sums, int row, int quarter) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const FragmentC& tile = sums[4 * quarter + i];
    vector.words[i] = pack_pair<T>(tile[2 * row], tile[2 * row + 1]);
  }
  return vector;
}

// Applies SwiGLU to a gate and its up, and stores the result as an FP8 group of each row.
template <typename T, bool kInPairs, typename RowOf>
__device__ __forceinline__ void store_quantized_swiglu(const TileSums& sums,
                                                       const SwigluSteps& steps,
                                                       SharedAddress panel, const RowOutput& out,
                                                       int group, RowOf row_of) {
  Panel::Fragments quantized;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    std::array<Floats, 4> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Vector<T> gate = rounded_row<T>(sums[0], half, i);
      const Vector<T> up = rounded_row<T>(sums[1], half, i);
      values[i] = kInPairs ? unpack(swiglu_in_pairs(gate, up, steps.formula))
                           : swiglu_in_float(gate, up, steps);
    }
    const GroupScale scaling =
        out.scales.options.scale_for(reduce_lanes<4>(largest_magnitude(values), max_or_nan));
    const int row = row_of(half * 8 + lane_index() / 4);
    if (lane_index() % 4 == 0 && row >= 0) out.scales.store(row, group, scaling.scale);
    const std::array<uint2, 4> words = quantize_e4m3(values, scaling);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      quantized[i][half] = words[i].x, quantized[i][2 + half] = words[i].y;
  }
  // A staged word holds two FP8 values of one fragment and two of the next.
  const auto in_column_order = [](std::byte* address, uint4 words) {
    const auto [a, b, c, d] = words;
    store_words(address, uint4{__byte_perm(a, b, 0x5410), __byte_perm(c, d, 0x5410),
                               __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x7632)});
  };
  store_panel(panel, quantized, row_pointers(out.values.data, out.values.stride, row_of),
              group * kFp8GroupSize, in_column_order);
}

}  // namespace onepass::persistent
