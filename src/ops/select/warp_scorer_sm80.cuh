// A block's share of the scores of a chunk of tokens, with mma.sync.
//
// A warp holds two *slots* of 32 query heads in registers: two queries, or one with more heads. The
// warps that hold a query group between them are a *team*. In each step every warp copies a *run*
// of 16 keys, and multiplies all of its team's runs by its own heads. So in a prompt the block is
// one team, and in a decode step each warp works alone.
//
// Where the GPU has no FP8 products, a warp widens its own run, and passes that on to its team.
//
//   Barrier         Arrive and wait   Completes when
//   __syncthreads   all warps         the scheduler has its result
//   __syncthreads   all warps         twice a slot: its heads are staged, and then in registers
//   named, a team   its warps         twice a step: the last step's runs are done with, and then
//                                     this step's are in shared memory
//   __syncthreads   all warps         all teams are done with the group's keys
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/mma.cuh"
#include "device/mma_e4m3.cuh"
#include "device/swizzle.cuh"
#include "ops/select/index_operands.cuh"
#include "ops/select/key_copier.cuh"
#include "ops/select/score_scheduler.cuh"

namespace onepass::warp_scoring {

// ---- Configuration and shared memory ------------------------------------------------------------

inline constexpr int kThreads = WarpScoring::kThreads;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kSlotHeads = 32;
inline constexpr int kSlots = 2;
inline constexpr int kStagedHeads = kWarps * kSlotHeads;
inline constexpr int kTileKeys = SelectKeysPlan::kTileKeys;
inline constexpr int kStepKeys = kWarps * kRunKeys;
inline constexpr int kStages = 3;
static_assert(kSlots * kSlotHeads == WarpScoring::kWarpHeads);

template <typename Element>
struct Memory {
  static constexpr bool kIsFp8 = std::is_same_v<Element, Float8>;
  static constexpr int kRowBytes = kIndexChannels * sizeof(Element);
  static constexpr int kStageBytes = kStepKeys * kRowBytes;

  // Heads are staged in the last two buffers, which for 16-bit keys are also stages. For FP8 keys
  // they follow the stages, and later hold the widened runs.
  static constexpr int kBuffers = kIsFp8 ? kStages + 2 : kStages;
  static constexpr int kEarlyStages = kIsFp8 ? kStages - 1 : 1;  // Copied before the heads.

  // `spare` is the kernel's. Between two shares, the kernel may also use the rest.
  alignas(16) std::array<std::byte, 48> spare;
  std::array<FoundKeys, kWarps> found;
  ScoreScheduler scheduler;
  std::array<float, kIsFp8 ? kStagedHeads : 0> head_scales;
  std::array<std::array<float, kStepKeys>, kIsFp8 ? kStages : 0> key_scales;
  alignas(1024) std::array<std::array<std::byte, kStageBytes>, kBuffers> buffers;

  __device__ static Memory& get() { return *dynamic_shared<Memory>(); }
  __device__ static SharedAddress staging() { return shared_address(&get().buffers[kBuffers - 2]); }

  // A stage is two swizzled tiles of keys.
  __device__ static SharedAddress run(int stage, int index) {
    constexpr int kTileRuns = kTileKeys / kRunKeys;
    return shared_address(&get().buffers) + stage * kStageBytes +
           index / kTileRuns * kTileKeys * kRowBytes + index % kTileRuns * kRunKeys * 128;
  }
};

// A lane's part of the tensor cores' operands, for all channels: 16 keys on the left, and 8 heads
// on the right. Each fragment covers 32 bytes of a row.
template <typename Element>
struct Operands {
  using Word = std::conditional_t<Memory<Element>::kIsFp8, E4m3Word, uint32_t>;
  static constexpr int kFragments = Memory<Element>::kRowBytes / 32;
  static constexpr bool kAreWidened = sizeof(Word) > sizeof(uint32_t);

  using Keys = std::array<std::array<Word, 4>, kFragments>;
  using Heads = std::array<std::array<Word, 2>, kFragments>;

  // 16-bit values pass by `row`.
  __device__ static Word take(uint32_t stored, E4m3Row& row) {
    if constexpr (Memory<Element>::kIsFp8) {
      return row.take(stored);
    } else {
      return stored;
    }
  }

  __device__ static void multiply(FragmentC& sums, const std::array<Word, 4>& keys,
                                  const std::array<Word, 2>& heads) {
    if constexpr (Memory<Element>::kIsFp8) {
      mma_e4m3(sums, keys, heads);
    } else {
      mma<Element>(sums, keys, heads);
    }
  }
};

// ---- The heads ----------------------------------------------------------------------------------

// Which heads the members of a team hold. A query with more than 64 takes a second pass over the
// keys, for those from `first_head` on.
class HeadLayout {
 public:
  __device__ HeadLayout(const SelectKeysParams& params, const QueryGroup& group, int first_head)
      : params_(params),
        first_token_(group.first_token),
        queries_(group.queries),
        first_head_(first_head) {}

  [[nodiscard]] __device__ bool is_first_pass() const { return first_head_ == 0; }

  // Whether a warp's slots hold one query.
  [[nodiscard]] __device__ bool is_wide() const { return params_.heads > kSlotHeads; }
  [[nodiscard]] __device__ int slots() const { return is_wide() || queries_ > 1 ? kSlots : 1; }

  // The members that hold heads.
  [[nodiscard]] __device__ int holders() const {
    return is_wide() ? queries_ : ceil_div(queries_, kSlots);
  }

  // The power of two that covers them.
  [[nodiscard]] __device__ int team_warps() const { return 1 << (32 - __clz(holders() - 1)); }

  [[nodiscard]] __device__ int token(int member, int slot) const {
    return first_token_ + (is_wide() ? member : kSlots * member + slot);
  }
  [[nodiscard]] __device__ bool has_query(int member, int slot) const {
    return token(member, slot) < first_token_ + queries_;
  }

  // `index` counts through this slot of all members. A missing head is null, and has no weight.
  [[nodiscard]] __device__ const std::byte* source(int slot, int index) const {
    return exists(slot, index) ? params_.head(token(index / kSlotHeads, slot), head(slot, index))
                               : nullptr;
  }
  [[nodiscard]] __device__ float weight(int slot, int index) const {
    return exists(slot, index) ? params_.weight(token(index / kSlotHeads, slot), head(slot, index))
                               : 0;
  }

 private:
  [[nodiscard]] __device__ int head(int slot, int index) const {
    return first_head_ + (is_wide() ? slot * kSlotHeads : 0) + index % kSlotHeads;
  }
  [[nodiscard]] __device__ bool exists(int slot, int index) const {
    return has_query(index / kSlotHeads, slot) && head(slot, index) < params_.heads;
  }

  const SelectKeysParams& params_;
  int first_token_;
  int queries_;
  int first_head_;
};

// The block copies one slot of all holders into shared memory, or quantises it on the way.
template <typename Element>
__device__ __forceinline__ void stage_heads(const SelectKeysParams& params,
                                            const HeadLayout& layout, int slot) {
  using Shared = Memory<Element>;
  constexpr int kLanes = 8;  // For each head.
  constexpr int kHeadsAtOnce = kThreads / kLanes;
  const int first = not_negative(opaque(thread_index())) / kLanes;
  const int end = layout.holders() * kSlotHeads;
  const auto address = [](int index, int vector) {
    return Shared::staging() + swizzled_offset<kStagedHeads>(index, 8 * vector);
  };
  if constexpr (Shared::kIsFp8) {
    if (params.q_dtype != ONEPASS_FLOAT8_E4M3) {
      constexpr int kPartBytes = kIndexChannels * sizeof(Float16) / kLanes;
      const std::byte* next = layout.source(slot, first);
#pragma unroll 1
      for (int index = first; index < end; index += kHeadsAtOnce) {
        const HeadPart<kLanes> part(next);
        next = layout.source(slot, index + kHeadsAtOnce);
        if (next != nullptr) prefetch_to_l1(next + lane_index() % kLanes * kPartBytes);
        const float scale =
            part.quantize(params, [&](int vector) { return address(index, vector); });
        if (lane_index() % kLanes == 0) Shared::get().head_scales[index] = scale;
      }
      return;
    }
    Shared::get().head_scales[thread_index()] = 1;
  }
#pragma unroll 1
  for (int index = first; index < end; index += kHeadsAtOnce) {
    const std::byte* row = layout.source(slot, index);
#pragma unroll
    for (int i = 0; i < Shared::kRowBytes / 16; i += kLanes) {
      const int vector = i + lane_index() % kLanes;
      copy_async(address(index, vector), row + vector * 16, row != nullptr);
    }
  }
  wait_for_all_copies();
}

// 32 heads, as the right operands of four products with 8 columns.
template <typename Element>
struct Slot {
  using Ops = Operands<Element>;
  static constexpr int kProducts = kSlotHeads / 8;
  using Products = std::array<FragmentC, kProducts>;

  std::array<typename Ops::Heads, kProducts> heads;
  std::array<std::array<float, 2>, kProducts> weights;  // Of the lane's columns.

  // The whole block calls this.
  __device__ __forceinline__ void load(const SelectKeysParams& params, const HeadLayout& layout,
                                       int slot, int member) {
    using Shared = Memory<Element>;
    const int own = member * kSlotHeads + lane_index();
    const float given = layout.weight(slot, own);
    stage_heads<Element>(params, layout, slot);
    __syncthreads();
    const float weight = Shared::kIsFp8 ? given * Shared::get().head_scales[own] : given;
    std::array<E4m3Row, kProducts> rows;
#pragma unroll
    for (int first = 0; first < kProducts; first += 2) {
#pragma unroll
      for (int i = 0; i < Ops::kFragments; ++i) {
        const FragmentA stored = load_fragment_a(Shared::staging() + member * kSlotHeads * 128 +
                                                 blocks_across<kStagedHeads>(8 * first, 16 * i));
#pragma unroll
        for (int e = 0; e < 4; ++e)
          heads[first + e / 2][i][e % 2] = Ops::take(stored[e], rows[first + e / 2]);
      }
    }
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const int column = 8 * product + lane_index() % 4 * 2;
      FragmentC own_weights{from_lane(weight, column), from_lane(weight, column + 1)};
      // To finish the weights is to finish all of their sums, but for NaN in a key.
      if constexpr (Shared::kIsFp8) finish_e4m3_sums(own_weights, {}, {}, rows[product]);
      weights[product] = {own_weights[0], own_weights[1]};
    }
    __syncthreads();
  }

  __device__ __forceinline__ void multiply(Products& products, const Ops::Keys& keys,
                                           int fragment) const {
#pragma unroll
    for (int product = 0; product < kProducts; ++product)
      Ops::multiply(products[product], keys[fragment], heads[product][fragment]);
  }

  // ReLU, and the weighted sum over the heads of two neighbouring lanes. The even lane gets that of
  // their key in the top half of the run, and the odd one that of their key in the bottom half.
  [[nodiscard]] __device__ __forceinline__ float weigh(const Products& products) const {
    std::array<float, 2> sums{};
#pragma unroll
    for (int e = 0; e < 4 * kProducts; ++e) {
      float& sum = sums[e / 2 % 2];
      sum = fmaf(weights[e / 4][e % 2], max_or_nan(products[e / 4][e % 4], 0), sum);
    }
    return exchange_and_add<1>(sums[0], sums[1]);
  }

  // Adds over two lanes. The one without kBit gets the sum of `low`, and the other that of `high`.
  template <int kBit>
  __device__ static float exchange_and_add(float low, float high) {
    const bool is_high = (lane_index() & kBit) != 0;
    return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, kBit);
  }
};

// ---- The keys -----------------------------------------------------------------------------------

// Where a lane's scores go. Of four adjacent lanes, the first two have those of the first slot.
class Output {
 public:
  // Without opaque(), the compiler would work out the row's address again for each run.
  __device__ Output(const HeadLayout& layout, const ScoreChunk& chunk, int member, int end_key)
      : scores_(std::bit_cast<float*>(opaque(
            std::bit_cast<uint64_t>(chunk.of(layout.token(member, own_slot())) + own_key())))),
        end_key_(layout.has_query(member, own_slot()) && (!layout.is_wide() || own_slot() == 0)
                     ? end_key
                     : 0),
        adds_(!layout.is_first_pass()) {}

  // In a run.
  __device__ static int own_key() { return lane_index() % 2 * 8 + lane_index() / 4; }

  // For the run that starts at key `first`. An earlier pass's score is this thread's own.
  __device__ void store(int first, float score) const {
    const bool exists = first < end_key_;
    float* place = scores_ + first;
    const float earlier = exists && adds_ ? __ldcg(place) : 0;
    if (exists) __stcg(place, earlier + score);
  }

 private:
  __device__ static int own_slot() { return lane_index() / 2 % 2; }

  float* scores_;
  int end_key_;  // 0 in a lane that stores nothing.
  bool adds_;
};

// One warp's pass over a group's keys.
template <typename Element>
class Scorer {
 public:
  __device__ Scorer(const SelectKeysParams& params, const HeadLayout& layout, int request,
                    int first_key, int end_key)
      : params_(params),
        layout_(layout),
        warp_(uniform_warp_index()),
        team_warps_(uniform(layout.team_warps())),
        copier_(params, Shared::get().found[warp_]),
        request_(request),
        first_key_(uniform(first_key)),
        end_key_(uniform(end_key)) {}

  // The whole block calls this.
  __device__ __forceinline__ void run(const ScoreChunk& chunk) const {
    copy_steps(0, Shared::kEarlyStages);
    Slots slots{};
#pragma unroll 1
    for (int slot = layout_.slots() - 1; slot >= 0; --slot) {
      slots[1] = slots[0];  // Registers cannot be indexed.
      slots[0].load(params_, layout_, slot, warp_ & (team_warps_ - 1));
    }
    copy_steps(Shared::kEarlyStages, kStages - 1);
    layout_.slots() == 1 ? score<1>(slots, chunk) : score<kSlots>(slots, chunk);
    wait_for_all_copies();  // The groups past the last key.
    __syncthreads();
  }

 private:
  using Shared = Memory<Element>;
  using Ops = Operands<Element>;
  using Keys = Ops::Keys;
  using Slots = std::array<Slot<Element>, kSlots>;
  template <int kUsedSlots>
  using Products = std::array<typename Slot<Element>::Products, kUsedSlots>;

  // Each step is a group of copies, even past the last key.
  __device__ __forceinline__ void copy_step(int step, int stage) const {
    const KeyWalk walk{request_, first_key_ + warp_ * kRunKeys, kStepKeys, end_key_};
    if (walk.first + step * kStepKeys < end_key_) {
      copier_.copy(walk, step, Shared::run(stage, warp_),
                   shared_address(&Shared::get().key_scales) +
                       (stage * kStepKeys + warp_ * kRunKeys) * sizeof(float));
    }
    commit_copies();
  }

  __device__ __forceinline__ void copy_steps(int first, int end) const {
#pragma unroll 1
    for (int step = first; step < end; ++step) copy_step(step, step);
  }

  // Widening loses NaN, so such a key gets it as its scale.
  __device__ __forceinline__ static Keys load_run(int stage, int run) {
    Keys keys;
    std::array<E4m3Row, 2> rows;
#pragma unroll
    for (int i = 0; i < Ops::kFragments; ++i) {
      const FragmentA stored =
          load_fragment_a(Shared::run(stage, run) + blocks_down<kTileKeys>(0, 16 * i));
#pragma unroll
      for (int e = 0; e < 4; ++e) keys[i][e] = Ops::take(stored[e], rows[e % 2]);
    }
    if constexpr (Ops::kAreWidened) {
      float* scales = &Shared::get().key_scales[stage][run * kRunKeys + lane_index() / 4];
      if (rows[0].nan_or_zero() != 0) scales[0] = NAN;
      if (rows[1].nan_or_zero() != 0) scales[8] = NAN;
    }
    return keys;
  }

  // A vector of a widened run is a lane's left operand for one float16 product.
  __device__ static SharedAddress widened(int run, int vector) {
    return Shared::staging() + run * sizeof(Keys) * kWarpSize +
           (vector * kWarpSize + lane_index()) * sizeof(uint4);
  }

  __device__ __forceinline__ void share_own_run(const Keys& keys) const {
    if constexpr (Ops::kAreWidened) {
#pragma unroll
      for (int i = 0; i < 2 * Ops::kFragments; ++i) {
        const E4m3Word& top = keys[i / 2][i % 2 * 2];
        const E4m3Word& bottom = keys[i / 2][i % 2 * 2 + 1];
        store_shared(widened(warp_, i),
                     uint4{top.front(), bottom.front(), top.back(), bottom.back()});
      }
    }
  }

  __device__ __forceinline__ static Keys load_shared_run(int stage, int run) {
    if constexpr (Ops::kAreWidened) {
      Keys keys;
#pragma unroll
      for (int i = 0; i < 2 * Ops::kFragments; ++i) {
        const auto vector = load_shared_words<uint4>(widened(run, i));
        keys[i / 2][i % 2 * 2] = {vector.x, vector.z};
        keys[i / 2][i % 2 * 2 + 1] = {vector.y, vector.w};
      }
      return keys;
    } else {
      return load_run(stage, run);
    }
  }

  template <int kUsedSlots>
  __device__ __forceinline__ static Products<kUsedSlots> multiply(const Slots& slots,
                                                                  const Keys& keys) {
    Products<kUsedSlots> products{};
#pragma unroll
    for (int i = 0; i < Ops::kFragments; ++i) {
#pragma unroll
      for (int slot = 0; slot < kUsedSlots; ++slot) slots[slot].multiply(products[slot], keys, i);
    }
    return products;
  }

  // The epilogue, which leaves each lane the sum that Output expects of it.
  template <int kUsedSlots>
  [[nodiscard]] __device__ __forceinline__ float weigh(const Slots& slots,
                                                       const Products<kUsedSlots>& products) const {
    const float first = slots[0].weigh(products.front());
    if constexpr (kUsedSlots == 1) return sum_lanes<4, 2>(first);
    const float second = slots[1].weigh(products.back());
    const float both = first + second;
    return Slot<Element>::template exchange_and_add<2>(layout_.is_wide() ? both : first,
                                                       layout_.is_wide() ? both : second);
  }

  // The main loop. A run past the last key holds stale values, and its scores are not stored.
  template <int kUsedSlots>
  __device__ __forceinline__ void score(const Slots& slots, const ScoreChunk& chunk) const {
    const int team_warps = kUsedSlots == 1 ? 1 : team_warps_;
    const int member = warp_ & (team_warps - 1);
    const int leader = warp_ - member;
    const auto sync_team = [&] {
      team_warps > 1 ? named_barrier_sync(leader, team_warps) : __syncwarp();
    };
    const bool holds_heads = kUsedSlots == 1 || member < layout_.holders();
    const Output output(layout_, chunk, member, end_key_);

    int stage = 0;
#pragma unroll 1
    for (int step = 0, first = first_key_; first + leader * kRunKeys < end_key_;
         ++step, first += kStepKeys, stage = stage + 1 < kStages ? stage + 1 : 0) {
      sync_team();
      copy_step(step + kStages - 1, stage > 0 ? stage - 1 : kStages - 1);
      wait_for_copies<kStages - 1>();
      __syncwarp();
      Keys keys = load_run(stage, warp_);
      if (team_warps > 1) share_own_run(keys);
      sync_team();
      if (!holds_heads) continue;

      // A *turn* multiplies one of the team's runs. Its epilogue begins the loop's next iteration,
      // so that the compiler cannot mix it into the products. A gap in those would hand the tensor
      // cores to the other warp that shares them, and then both would leave them idle together.
      Products<kUsedSlots> products;
      float scale = 1;
      const auto start_turn = [&](int turn) {
        const int key = (warp_ ^ turn) * kRunKeys + Output::own_key();
        scale = Shared::kIsFp8 ? Shared::get().key_scales[stage][key] : 1;
        products = multiply<kUsedSlots>(slots, keys);
        if (turn + 1 < team_warps) keys = load_shared_run(stage, warp_ ^ (turn + 1));
      };
      start_turn(0);
#pragma unroll 1
      for (int turn = 1;; ++turn) {
        output.store(first + (warp_ ^ (turn - 1)) * kRunKeys,
                     weigh<kUsedSlots>(slots, products) * scale);
        if (turn == team_warps) break;
        start_turn(turn);
      }
    }
  }

  const SelectKeysParams& params_;
  const HeadLayout& layout_;
  int warp_;
  int team_warps_;
  KeyCopier<Element, kRunKeys, /*kIsReadOnce=*/false> copier_;
  int request_;
  int first_key_;
  int end_key_;
};

// ---- The block ----------------------------------------------------------------------------------

// The whole block calls this, and passes a barrier before it takes another share. There are as many
// shares as blocks.
template <typename Element>
__device__ __forceinline__ void score_share(const SelectKeysParams& params, const GroupShape& shape,
                                            const ScoreChunk& chunk, int share) {
  static_assert(sizeof(Memory<Element>) == WarpScoring::memory_bytes(Memory<Element>::kIsFp8));
  ScoreScheduler& scheduler = Memory<Element>::get().scheduler;
  const QueryGroups groups(params, shape, chunk);
  scheduler.find(groups, share);
  __syncthreads();
  scheduler.for_each_group(groups, [&](const QueryGroup& group, int first_tile, int end_tile) {
#pragma unroll 1
    for (int first_head = 0; first_head < params.heads; first_head += WarpScoring::kWarpHeads) {
      const HeadLayout layout(params, group, first_head);
      Scorer<Element>(params, layout, group.request, first_tile * kTileKeys,
                      min(end_tile * kTileKeys, group.keys))
          .run(chunk);
    }
  });
}

}  // namespace onepass::warp_scoring
