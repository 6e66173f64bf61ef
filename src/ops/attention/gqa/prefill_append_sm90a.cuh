// The prefill kernel's first phase with a 16-bit cache: the consumers normalise and rotate the new
// keys, and append them and the new values. Meanwhile the schedulers find the first work tiles.
// prefill_sm90a.cuh has the table of barriers.
//
// Blocks claim *shares* of the new tokens in order, and count each in once it is stored. A work
// tile is loaded only when the shares that it may read are counted. Appending is bound by memory
// and attending is not, so most blocks move on once their first work tile's shares are claimed, and
// the others finish the append beside them.
//
// No block waits for one that has not started, however few of the grid's blocks are resident: a
// share is claimed by a running block, which stores it before it waits for anything, and the block
// that claims share 0 goes on until none is left.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "device/counters.cuh"
#include "ops/attention/gqa/norm_rope.cuh"
#include "ops/attention/gqa/prefill_config_sm90a.cuh"

namespace onepass {

// A few adjacent KV heads of one token. The lanes that append a bundle have a chunk of each head.
template <typename Variant>
class Bundle {
  using T = Variant::T;
  static constexpr int kHeads = AppendPlan::kBundleHeads;
  using Chunks = HeadChunks<T, Variant::kSize, kHeads>;

 public:
  static constexpr int kLanes = Chunks::kLanes;

  // A bundle beyond the last repeats it, and stores nothing.
  __device__ Bundle(const GqaParams& params, const AppendPlan& plan, int bundle) : params_(params) {
    const auto [token, in_token] = plan.bundles_in_token.divide(min(bundle, plan.bundles - 1));
    const auto [row, place] = plan.tokens.divide(token);
    row_ = row;
    place_ = place;
    first_head_ = in_token * kHeads;
    exists_ = bundle < plan.bundles;
  }

  // Prefetches the 128-byte line of each head that has `channel`.
  __device__ void prefetch(int channel) const {
    if (!exists_ || channel >= params_.attention.sizes.key) return;
    for (const T* head : heads_in(params_.k)) prefetch_to_l2(head + channel);
    for (const T* head : heads_in(params_.v)) prefetch_to_l2(head + channel);
  }

  // The whole warp calls this together.
  __device__ void append() const {
    // Loads return in order, so those of the request would wait behind those of the heads.
    const auto [request, token] = params_.token_at(row_, place_);
    Chunks keys;
    Chunks values;
    keys.choose_channels(params_, /*is_value=*/false);
    values.choose_channels(params_, /*is_value=*/true);
    CacheLocation slot;
    if (exists_ && request.appends(token)) {
      keys.template load_angles<1>(params_.rotary, {params_.table_row(request, token)});
      keys.load(params_, heads_in(params_.k));
      values.load(params_, heads_in(params_.v));
      slot = params_.destination(request, token);
    }
    if (params_.k_norm_weight) keys.normalize(params_, params_.k_norm_weight);
    keys.template rotate<1>(params_.rotary);
    if (!slot) return;
    store(keys, Operand::kKeys, slot);
    store(values, Operand::kValues, slot);
  }

 private:
  // Heads beyond the last repeat it.
  [[nodiscard]] __device__ std::array<const T*, kHeads> heads_in(const Strided& tensor) const {
    std::array<const T*, kHeads> heads{tensor.at<const T>(row_, place_, first_head_)};
#pragma unroll
    for (int i = 1; i < kHeads; ++i)
      heads[i] = heads[i - 1] + (has_head(i) ? tensor.strides[2] : 0);
    return heads;
  }

  [[nodiscard]] __device__ bool has_head(int i) const {
    return first_head_ + i < params_.attention.kv_heads;
  }

  __device__ void store(const Chunks& chunks, Operand operand, CacheLocation slot) const {
    const KvCache& cache = params_.cache;
    std::byte* row = cache.row(operand, slot, first_head_);
#pragma unroll
    for (int i = 0; i < kHeads; ++i, row += cache.of(operand).strides[1]) {
      if (i > 0 && !has_head(i)) return;
      const auto store_part = [&](int byte, auto words) {
        if (byte < cache.row_bytes) store_words(row + byte, words);
      };
      chunks.template encode</*kQuantized=*/false>(params_, operand, first_head_ + i, store_part,
                                                   i);
    }
  }

  const GqaParams& params_;
  int row_;  // With place_, as GqaParams::token_at takes them.
  int place_;
  int first_head_;
  bool exists_;
};

// The block's part in the append, in *rounds* of one share. Two producer warps serve the consumers,
// which then wait neither for a claim nor for their own stores. The bound on the rounds is never
// reached: it tells ptxas that the loops are no spin loops.
template <typename Variant>
class PrefillAppend {
 public:
  __device__ PrefillAppend(const GqaParams& params, const PrefillPlan& plan,
                           PrefillCounters* counters)
      : params_(params), plan_(plan), append_(plan.append), counters_(counters) {}

  [[nodiscard]] __device__ bool is_needed() const {
    return !Variant::kQuantized && append_.shares > 0;
  }

  // For the consumer warps. First each block prefetches a share that some block is about to claim.
  __device__ void store_shares() const {
    const int bundle = thread_index() / Bundle<Variant>::kLanes;
    const int lane = thread_index() % Bundle<Variant>::kLanes;
    bundle_of(block_index(), bundle).prefetch(lane * kPanelChannels);
#pragma unroll 1
    for (int round = 0; round <= append_.shares; ++round) {
      const int share = begin_round(round);
      if (share >= append_.shares) break;
      bundle_of(share, bundle).append();
    }
  }

  // For one producer warp, which stays a round ahead.
  __device__ void claim_shares() const {
    int share = claim();
    const bool finishes = share < append_.finishing_blocks;
#pragma unroll 1
    for (int round = 0; round <= append_.shares; ++round) {
      if (lane_index() == 0) Smem::get().claimed_shares[round % 2] = share;
      __syncwarp();
      if (begin_round(round) >= append_.shares) break;
      // The next share to be claimed lies about a grid's length beyond this one.
      const bool goes_on =
          finishes || share + plan_.blocks < shares_read_by(Smem::wait_for_work(0));
      share = goes_on ? claim() : append_.shares;
      prefetch(share);
    }
  }

  // For another producer warp. The start of a round is also the end of the one before.
  __device__ void count_shares() const {
    int share = begin_round(0);
#pragma unroll 1
    for (int round = 1; round <= append_.shares && share < append_.shares; ++round) {
      const int stored = std::exchange(share, begin_round(round));
      if (lane_index() == 0)
        count_up(&counters_->stored_shares[append_.shares_in_segment.divide(stored).quotient]);
      __syncwarp();
    }
  }

  // For the scheduler's warp. Waits until the work tile's keys and values are in the cache, for TMA
  // too. `ready` is how many of the first shares are known to be, and the result is its new value.
  [[nodiscard]] __device__ int wait_for(const PrefillWorkTile& work, int ready) const {
    if (ready >= append_.shares) return ready;
    const int wanted = shares_read_by(work);
    if (ready >= wanted) return ready;
    const int each = append_.shares_in_segment.value();
    const int own = min(append_.shares - lane_index() * each, each);
    // An acquiring load would empty L1 each time.
    const volatile int& stored = counters_->stored_shares[lane_index()];
    do {
      ready = __popc(trailing_ones(ballot(stored >= own))) * each;
    } while (ready < wanted);
    asm volatile("fence.acquire.gpu;" ::: "memory");
    __syncwarp();
    asm volatile("fence.proxy.async.global;" ::: "memory");
    return ready;
  }

  // For the same warp, after the block's last use of the counters. The last block resets them.
  __device__ void leave() const {
    if (!any_lane(lane_index() == 0 && arrives_last(&counters_->blocks_past_append, plan_.blocks)))
      return;
    __syncwarp();
    counters_->stored_shares[lane_index()] = 0;
    if (lane_index() == 0) counters_->claimed_shares = 0;
  }

 private:
  using Smem = PrefillSharedMemory<Variant>;
  static constexpr int kBundles = Smem::kShape.bundles_in_share();
  static_assert(kBundles * Bundle<Variant>::kLanes == kConsumerWarps * kWarpSize);
  static_assert(AppendPlan::kSegments == kWarpSize);

  __device__ static uint32_t trailing_ones(uint32_t bits) { return bits & ~(bits + 1); }

  // NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes through it.
  __device__ static void count_up(int* counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
  }

  // Returns the round's share, which is beyond the last once the block has no more.
  __device__ static int begin_round(int round) {
    named_barrier_sync<kConsumerWarps + 2>(kShareBarrier);
    return uniform(Smem::get().claimed_shares[round % 2]);
  }

  [[nodiscard]] __device__ int claim() const {
    return uniform(lane_index() == 0 ? atomicAdd(&counters_->claimed_shares, 1) : 0);
  }

  [[nodiscard]] __device__ Bundle<Variant> bundle_of(int share, int bundle) const {
    return {params_, append_, share * kBundles + bundle};
  }

  __device__ void prefetch(int share) const {
    if (share >= append_.shares) return;
#pragma unroll 1
    for (int first = 0; first < kBundles * Smem::kPanels; first += kWarpSize) {
      const int line = first + lane_index();
      bundle_of(share, line / Smem::kPanels).prefetch(line % Smem::kPanels * kPanelChannels);
    }
  }

  // How many of the first shares a work tile must wait for. Its request's own tokens suffice,
  // unless its past may lie in rows that another request appends.
  [[nodiscard]] __device__ int shares_read_by(const PrefillWorkTile& work) const {
    const GqaRequest& request = work.request;
    const KvCache& cache = params_.cache;
    const bool may_share =
        (cache.page_table || cache.is_shared) && request.past > request.first_slot;
    const int start = params_.has.packed ? request.offset : request.batch * append_.tokens.value();
    const int bundles = (start + request.span) * append_.bundles_in_token.value();
    return uniform(may_share ? append_.shares : ceil_div(bundles, kBundles));
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  const AppendPlan& append_;
  PrefillCounters* counters_;
};

}  // namespace onepass
