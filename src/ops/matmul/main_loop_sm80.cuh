// The main loop of the mma.sync GEMMs, dense and grouped.
//
// A thread block multiplies one tile of tokens by a *run* of weight blocks, one after the other.
// All threads copy the operands by cp.async, as many stages ahead as fit, and the copies go on
// across the ends of the weight blocks. So a short K, or a gate and its up, fill the pipeline once.
//
// Each K block has one barrier, after which its stage is full and the one before it is free. Warps
// without tokens reach it in a loop of their own.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/async_copy.cuh"
#include "device/unaligned_barrier.cuh"
#include "ops/matmul/block_scales.cuh"
#include "ops/matmul/matmul.h"
#include "ops/matmul/warp_product_sm80.cuh"

namespace onepass::tiled {

// Strides are in bytes.
struct WeightBlock {
  const std::byte* first_row;
  int64_t pitch;
  int rows;  // Those from here on count as zeros.
  const void* scales;
  int64_t scale_pitch;        // From row to row, in MXFP4.
  int64_t scale_step;         // From K block to K block.
  onepass_dtype scale_dtype;  // In FP8.

  [[nodiscard]] __device__ ScaleSkews scale_skews() const {
    ScaleSkews skews;
#pragma unroll
    for (int row = 0; row < kLaneColumns; ++row)
      skews[row] = skew_of(static_cast<const std::byte*>(scales) + row * scale_pitch);
    return skews;
  }
};

struct Run {
  int tokens;
  int k_blocks;                   // Of a whole row.
  int first_k_block;              // In the first weight block.
  int length;                     // In K blocks, over all the weight blocks.
  int last_bytes = kKBlockBytes;  // Of the weights in a row's last K block. In FP8 it is whole.
};

// Calls body<kTokens>() with the least size of tile that holds `tokens`.
template <typename Body>
__device__ __forceinline__ void with_tile_size(int tokens, Body body) {
  if (tokens <= kFewTokens) {
    body.template operator()<kFewTokens>();
  } else if (tokens <= kSomeTokens) {
    body.template operator()<kSomeTokens>();
  } else {
    body.template operator()<kMaxTokens>();
  }
}

// ---- Copies -------------------------------------------------------------------------------------

// A thread's share of the copies of a run. block_at(i) gives the run's i-th WeightBlock.
template <typename Element, int kTokens, typename BlockAt>
class Copier {
 public:
  // A stage's copies come in parts, which the products of a large tile hide one by one.
  static constexpr int kParts = std::min(Sums<kTokens>::kOctets, 4);

  template <typename RowOf>
  __device__ Copier(const Run& run, const MatmulOperand& x, RowOf row_of, BlockAt block_at)
      : block_at_(block_at),
        k_blocks_(run.k_blocks),
        own_k_blocks_(run.k_blocks - (own_weight_byte() < run.last_bytes ? 0 : 1)),
        last_bytes_(min(run.last_bytes, Layout::kWeightRowBytes)),
        own_tokens_(run.tokens - own_token()),
        k_block_(run.first_k_block),
        remaining_(run.length) {
    const auto row = [&](int token) { return row_of(min(token, run.tokens - 1)); };
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      tokens_[i] = static_cast<const std::byte*>(x.data) +
                   row(own_token() + i * kTokensAtOnce) * x.pitch + own_token_byte();
    }
    if (thread_index() < Layout::kTokenScales) {
      const ScaleRow scales = x.token_scales(row(thread_index()));
      scales_ = scales.first;
      scale_step_ = scales.step;
    }
    start_block();
    move_by(k_block_);
  }

  // Past the run's end, this writes zeros, so that the main loop needs no branch.
  __device__ __forceinline__ void copy_part(SharedAddress stage, int part) const {
    const bool exists = remaining_ > 0 && (!kIsRagged || k_block_ < own_k_blocks_);
    if (part == 0 && thread_index() < Layout::kTokenScales + Layout::kWeightScales && !widens()) {
      const SharedAddress own = stage + Layout::kScalesOffset + 4 * thread_index();
      if constexpr (Layout::kMxfp4) {
        copy_scale_word(own, scales_, remaining_ > 0 ? scale_bytes_ - 4 * k_block_ : 0);
      } else {
        copy_word_async(own, scales_, exists);
      }
    }
#pragma unroll
    for (int i = part; i < kTokenCopies; i += kParts) copy_tokens(stage, i, exists);
#pragma unroll
    for (int i = part; i < kWeightCopies; i += kParts) copy_weights(stage, i, exists);
  }

  // Follows the last part of a stage.
  __device__ __forceinline__ void advance(SharedAddress stage) {
    // Among the products, this branch would keep the compiler from interleaving them.
    if (widens() && remaining_ > 0) [[unlikely]]
      copy_scale(stage + Layout::kScalesOffset + 4 * Layout::kTokenScales, scales_, narrow_dtype_);
    commit_copies();
    move_by(1);
    --remaining_;
    if (++k_block_ < k_blocks_ || remaining_ <= 0) return;
    move_by(-k_blocks_);
    k_block_ = 0;
    ++block_;
    start_block();
  }

  __device__ __forceinline__ void copy_stage(SharedAddress stage) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) copy_part(stage, part);
    advance(stage);
  }

 private:
  using Layout = Stage<Element, kTokens>;

  static constexpr bool kIsRagged = !Layout::kFp8;
  static constexpr int kRowLanes = Layout::kWeightRowBytes / 16;
  static constexpr int kRowsAtOnce = kThreads / kRowLanes;
  static constexpr int kWeightCopies = kWeightBlock / kRowsAtOnce;
  static constexpr int kTokensAtOnce = kThreads / 8;
  static constexpr int kTokenCopies = ceil_div(kTokens, kTokensAtOnce);

  __device__ static int own_row() { return thread_index() / kRowLanes; }
  __device__ static int own_weight_byte() { return thread_index() % kRowLanes * 16; }
  __device__ static int own_token() { return thread_index() / 8; }
  __device__ static int own_token_byte() { return thread_index() % 8 * 16; }

  __device__ __forceinline__ void start_block() {
    const WeightBlock block = block_at_(block_);
    weights_ = block.first_row + own_row() * block.pitch + own_weight_byte();
    weight_stride_ = kRowsAtOnce * block.pitch;
    own_rows_ = block.rows - own_row();
    if (thread_index() < Layout::kTokenScales) return;
    scales_ = static_cast<const std::byte*>(block.scales);
    scale_step_ = block.scale_step;
    const bool is_own = thread_index() == Layout::kTokenScales && is_narrow(block.scale_dtype);
    narrow_dtype_ = is_own ? block.scale_dtype : ONEPASS_ABSENT;
    if constexpr (Layout::kMxfp4) move_to_own_scale_word(block);
  }

  [[nodiscard]] __device__ bool widens() const {
    return Layout::kFp8 && narrow_dtype_ != ONEPASS_ABSENT;
  }

  // Two threads serve each row. A vector of 16 bytes of codes has one scale.
  __device__ __forceinline__ void move_to_own_scale_word(const WeightBlock& block) {
    const int row = thread_index() / 2;
    const int word = thread_index() % 2;
    scales_ += row * block.scale_pitch;
    const int skew = skew_of(scales_);
    const int offset = 4 * word - skew;
    scales_ += offset;
    const bool is_needed = row < block.rows && (word == 0 || skew != 0);
    scale_bytes_ = is_needed ? 4 * (k_blocks_ - 1) + last_bytes_ / 16 - offset : 0;
  }

  __device__ __forceinline__ void move_by(int64_t k_blocks) {
#pragma unroll
    for (auto& token : tokens_) token += k_blocks * Layout::kPanels * kKBlockBytes;
    weights_ += k_blocks * Layout::kWeightRowBytes;
    scales_ += k_blocks * scale_step_;
  }

  __device__ __forceinline__ void copy_tokens(SharedAddress stage, int i, bool exists) const {
    if (kTokens < kTokensAtOnce && own_token() >= kTokens) return;
    const SharedAddress first = stage + (thread_index() * 16 ^ Layout::token_swizzle(own_token()));
#pragma unroll
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      copy_async(first + Layout::kTokensOffset + panel * Layout::kPanelBytes + i * kThreads * 16,
                 tokens_[i] + panel * kKBlockBytes,
                 has_panel(panel, exists) && i * kTokensAtOnce < own_tokens_);
    }
  }

  // In 16 bits a thread has the same columns of the tokens as of the weights. In MXFP4, half a K
  // block has only the first panel.
  [[nodiscard]] __device__ bool has_panel(int panel, bool has_weights) const {
    if constexpr (!Layout::kMxfp4) return has_weights;
    const bool is_whole = k_block_ < k_blocks_ - 1 || last_bytes_ == Layout::kWeightRowBytes;
    return remaining_ > 0 && (panel == 0 || is_whole);
  }

  // A tile that is not of the largest size is seldom one of several that read the same weights.
  __device__ __forceinline__ void copy_weights(SharedAddress stage, int i, bool exists) const {
    // The swizzle comes last, as stream_async needs.
    const SharedAddress first = (stage + thread_index() * 16) ^ Layout::weight_swizzle(own_row());
    const std::byte* source = weights_ + i * weight_stride_;
    const bool valid = exists && i * kRowsAtOnce < own_rows_;
    if constexpr (kTokens < kMaxTokens) {
      stream_async(first + i * kThreads * 16, source, valid);
    } else {
      copy_async(first + i * kThreads * 16, source, valid);
    }
  }

  BlockAt block_at_;
  int k_blocks_;

  // How far the operands reach, from this thread's first vector of each.
  int own_k_blocks_;
  int last_bytes_;
  int own_tokens_;
  int own_rows_ = 0;
  int scale_bytes_ = 0;  // In MXFP4.

  // The next stage to copy, and this thread's sources in it.
  int block_ = 0;
  int k_block_;
  int remaining_;
  std::array<const std::byte*, kTokenCopies> tokens_;
  const std::byte* weights_ = nullptr;
  const std::byte* scales_ = nullptr;
  int64_t weight_stride_ = 0;
  int64_t scale_step_ = 0;
  onepass_dtype narrow_dtype_ = ONEPASS_ABSENT;  // Of the scale that this thread widens, if any.
};

// ---- Main loop ----------------------------------------------------------------------------------

// The stages fill the first kPipelineBytes of the dynamic shared memory. The whole block makes each
// call, and must pass wait_for_all_copies() and a barrier before it puts that to another use.
template <typename T, typename Element, int kTokens, typename BlockAt>
class MainLoop {
 public:
  // row_of(token) is the row of `x` that holds a token of the tile.
  template <typename RowOf>
  __device__ MainLoop(const Run& run, const MatmulOperand& x, RowOf row_of, BlockAt block_at)
      : copier_(run, x, row_of, block_at),
        has_tokens_(uniform(Sums<kTokens>::warp_token()) < run.tokens) {
#pragma unroll 1
    for (int slot = 0; slot < kStages - 1; ++slot) copier_.copy_stage(stage(slot));
  }

  // Sums the run's next K blocks, which are of one weight block.
  __device__ __forceinline__ Sums<kTokens> multiply(int k_blocks, const ScaleSkews& skews = {}) {
    if (!has_tokens_) {
#pragma unroll 1
      for (int i = 0; i < k_blocks; ++i) copier_.copy_stage(next_stage());
      return {};
    }
    WarpProduct<T, Element, kTokens> product(skews);
#pragma unroll 1
    for (int i = 0; i < k_blocks; ++i) {
      const SharedAddress vacant = next_stage();
      product.add(stage(slot_), [&](int octet) {
        const int part = octet - kFirstCopyOctet;
        if (part >= 0 && part < copier_.kParts) copier_.copy_part(vacant, part);
      });
      copier_.advance(vacant);
    }
    return product.finish();
  }

 private:
  static constexpr int kStageBytes = Stage<Element, kTokens>::kBytes;
  static constexpr int kStages = kPipelineBytes / kStageBytes;
  static_assert(kStages >= 2);

  // After a barrier, all warps load their weights at once. Copies that can wait keep out of that.
  static constexpr int kFirstCopyOctet = kTokens == kMaxTokens && kStages > 2 ? 3 : 0;

  __device__ static SharedAddress stage(int slot) {
    return shared_address(dynamic_shared<std::byte>()) + slot * kStageBytes;
  }

  // Waits for the next K block, and returns the stage that the one before it has left vacant.
  __device__ __forceinline__ SharedAddress next_stage() {
    const SharedAddress vacant = stage(slot_);
    slot_ = slot_ == kStages - 1 ? 0 : slot_ + 1;
    wait_for_copies<kStages - 2>();
    unaligned_barrier_sync<kThreads / kWarpSize>(0);
    return vacant;
  }

  Copier<Element, kTokens, BlockAt> copier_;
  bool has_tokens_;
  int slot_ = kStages - 1;  // Of the K block that is being multiplied.
};

template <typename T, typename Element, int kTokens, typename RowOf, typename BlockAt>
__device__ __forceinline__ auto start_run(const Run& run, const MatmulOperand& x, RowOf row_of,
                                          BlockAt block_at) {
  return MainLoop<T, Element, kTokens, BlockAt>(run, x, row_of, block_at);
}

// Of a dense GEMM. In a gated one, even numbers are the gate's blocks, and odd ones their ups.
__device__ inline WeightBlock dense_block(const MatmulParams& params, int number) {
  const bool is_gated = params.shape.is_gated;
  const MatmulOperand& matrix = is_gated && number % 2 == 1 ? params.up : params.weight;
  const int block = is_gated ? number / 2 : number;
  const ScaleRow scales = matrix.block_scales(block);
  return {.first_row = static_cast<const std::byte*>(matrix.data) +
                       int64_t{block} * kWeightBlock * matrix.pitch,
          .pitch = matrix.pitch,
          .rows = params.shape.width - block * kWeightBlock,
          .scales = scales.first,
          .scale_step = scales.step,
          .scale_dtype = scales.dtype};
}

}  // namespace onepass::tiled
