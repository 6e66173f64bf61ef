// gqa's prefill kernel for every GPU but Hopper: flash attention on mma.sync and cp.async.
//
// The kernel is persistent, with one block of eight warps on a multiprocessor. A block takes one
// *work tile* after another: up to 256 query rows of one KV head, and the keys that they see. A
// *step* takes one K tile and one V tile:
//
//   S = Q K^T    P = exp2(S * factor - running maximum)    O += P V
//
// Up to head size 128 a warp has two slabs of 16 rows, so that each fragment of K or V that it
// loads serves two products. S and O then fill its registers, and Q stays in shared memory. That
// leaves room for one K tile and one V tile, and each is refilled while the block reads the other:
//
//   barrier   K has landed, and no warp reads V any more
//             copy this step's V, and look up the next step's rows      S = Q K^T
//   barrier   V has landed, and no warp reads K any more
//             copy the next step's K                                    P, and O += P V
//
// The sections are: main loop, the end of a work tile, kernel.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/mma_results.cuh"
#include "device/unaligned_barrier.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/prefill_config_sm80.cuh"
#include "ops/attention/gqa/prefill_epilogue.cuh"
#include "ops/attention/gqa/prefill_loader_sm80.cuh"
#include "ops/attention/gqa/prefill_rows.cuh"

namespace onepass {
namespace {

constexpr int kWarps = MmaPrefillShape::kWarps;

// The warps do not all reach the block's barriers at the same instruction.
__device__ void sync_block() { unaligned_barrier_sync<kWarps>(0); }

// A slab's unnormalised output, and the state of its softmax.
template <typename Variant>
struct SlabResult {
  WarpRows<Variant>::Output output{};
  PrefillSoftmax softmax;
};

template <typename Variant>
using WarpResult = std::array<SlabResult<Variant>, Variant::Smem::kShape.slabs()>;

// ---- Main loop ----------------------------------------------------------------------------------

// A warp's steps in one work tile.
template <typename Variant>
class MmaMainloop {
  using T = Variant::T;
  using Smem = Variant::Smem;
  using Rows = WarpRows<Variant>;
  using Modifiers = ScoreModifiers<Variant>;
  static constexpr int kKeys = Smem::kKeys;
  static constexpr int kSlabs = Smem::kShape.slabs();
  using Scores = std::array<typename Modifiers::Scores, kSlabs>;
  using Factors = std::array<RowPair, kSlabs>;  // They turn scores into exponents.

 public:
  // `rows` are the warp's first slab.
  __device__ MmaMainloop(const Rows& rows, WarpResult<Variant>& result)
      : rows_(rows), params_(rows.params), loader_(rows.params, rows.work), result_(result) {}

  __device__ __forceinline__ void run() {
    start();
#pragma unroll 1
    for (int step = 0; step < rows_.work.steps; ++step) {
      const SlotRange seen = warp_keys().seen;
      loader_.finish(Operand::kKeys, step);
      sync_block();
      loader_.look_up(step + 1);
      if (step * kKeys < seen.end && (step + 1) * kKeys > seen.begin) [[likely]] {
        attend(step);
      } else {
        only_load(step);
      }
    }
    // The zeros after the last step must not land on the next work tile's keys.
    wait_for_all_copies();
  }

 private:
  [[nodiscard]] __device__ Rows slab_rows(int slab) const {
    return {params_, rows_.plan, rows_.work, rows_.slab + slab};
  }

  [[nodiscard]] __device__ WarpKeys& warp_keys() const {
    return Smem::get().warp_keys[rows_.slab / kSlabs];
  }

  // ---- Before the first step --------------------------------------------------------------------

  // Stages the queries while the first K tile arrives. A warp without rows sees no keys.
  __device__ __forceinline__ void start() {
    const bool has_rows = rows_.first() < uniform(rows_.work.real_rows);
    if (has_rows) prefetch_queries();
    loader_.look_up(0);
    sync_block();
    loader_.copy(Operand::kKeys, 0);

    WarpKeys keys{};
    if (has_rows) {
      constexpr int kLast = 16 * kSlabs - 1;
      stage_queries();
      keys = {.seen = rows_.keys_between(0, kLast), .unmasked = rows_.keys_between(kLast, 0)};
    }
    if (lane_index() == 0) warp_keys() = keys;
    __syncwarp();
  }

  // The slabs are staged one after the other, but their trips to memory overlap.
  __device__ void prefetch_queries() const {
    const auto [token, head] = rows_.identify_real(rows_.lane % (16 * kSlabs));
    const T* query = rows_.work.request.template in<const T>(params_.attention.q, token, head);
#pragma unroll
    for (int channel = 0; channel < Variant::kSize; channel += kPanelChannels) {
      if (channel < params_.attention.sizes.key) prefetch_to_l2(query + channel);
    }
  }

  __device__ void stage_queries() {
    // The stager branches on this. Unless ptxas knows that it is uniform, it takes all of the
    // kernel's loops for divergent.
    const float key_factor = from_lane(score_factor(params_, rows_.work.kv_head), 0);
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Rows rows = slab_rows(slab);
      factor_ = QueryStager<Variant>(rows).stage_with(key_factor);
    }
  }

  // ---- A step, after its first barrier ----------------------------------------------------------

  // A taken branch leaves the tensor cores idle, so a usual step skips all options with one.
  __device__ __forceinline__ void attend(int step) {
    const int key = step * kKeys;
    Scores scores = multiply_keys(step);
    Factors factors;
    factors.fill(times({factor_, factor_}, kLog2E));
    const std::array<bool, 2> reasons{outgrows_max(scores, factors), needs_modifiers(key)};
    const bool needs_update = reasons[0] || reasons[1];
    wait_for_all_copies();
    if (needs_update || params_.cache.is_quantized()) [[unlikely]] {
      loader_.finish(Operand::kValues, step);
      if (needs_update) factors = update_softmax(scores, key);
    }
    sync_block();
    multiply_values(scores, factors, step);
  }

  // In its place, for a warp whose rows see none of the step's keys.
  __device__ void only_load(int step) const {
    loader_.copy(Operand::kValues, step);
    loader_.finish(Operand::kValues, step);
    sync_block();
    loader_.copy(Operand::kKeys, step + 1);
  }

  // The address of the kth 16 channels of a matrix, given that of its first 16.
  __device__ static SharedAddress across(SharedAddress first, int k, int panel_bytes) {
    return (first ^ k % 4 * 32) + k / 4 * panel_bytes;
  }

  // Both products start their copies only once they are under way, or their first matrix loads
  // would queue behind those.
  [[nodiscard]] __device__ __forceinline__ Scores multiply_keys(int step) const {
    const SharedAddress queries =
        shared_address(&Smem::get().queries) + blocks_down<Smem::kRows>(rows_.first(), 0);
    const SharedAddress keys = Smem::tile(Operand::kKeys) + blocks_across<kKeys>(0, 0);
    Scores scores{};
#pragma unroll
    for (int k = 0; k < Variant::kSize / 16; ++k) {
      if (k == 2) loader_.copy(Operand::kValues, step);
      std::array<FragmentA, kSlabs> query;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        query[slab] = load_fragment_a(across(queries, k, Smem::kQueryPanelBytes) + slab * 16 * 128);
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const FragmentA key = load_fragment_a(across(keys, k, Smem::kKeyPanelBytes) + n * 16 * 128);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma<T>(scores[slab][2 * n], query[slab], {key[0], key[1]});
          mma<T>(scores[slab][2 * n + 1], query[slab], {key[2], key[3]});
        }
      }
    }
    return scores;
  }

  __device__ static RowPair highest_exponents(Modifiers::Scores& scores, const RowPair& factors) {
    return times(PrefillSoftmax::highest(std::span(scores)), factors);
  }

  __device__ __forceinline__ bool outgrows_max(Scores& scores, const Factors& factors) const {
    bool is_outgrown = false;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      is_outgrown |=
          result_[slab].softmax.is_outgrown(highest_exponents(scores[slab], factors[slab]));
    return any_lane(is_outgrown);
  }

  [[nodiscard]] __device__ bool needs_modifiers(int key) const {
    const SlotRange unmasked = warp_keys().unmasked;
    const bool has_options = params_.attention.softcap > 0 || params_.has.bias;
    return has_options || key < unmasked.begin || key + kKeys > unmasked.end;
  }

  // Applies any soft cap, mask and bias, and raises the running maxima if need be.
  __device__ __forceinline__ Factors update_softmax(Scores& scores, int key) {
    Factors factors;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Rows rows = slab_rows(slab);
      auto& [output, softmax] = result_[slab];
      factors[slab] =
          Modifiers(rows, {factor_, factor_}, warp_keys().unmasked).apply(scores[slab], key);
      softmax.update_max(highest_exponents(scores[slab], factors[slab]), scores[slab],
                         factors[slab], output);
    }
    return factors;
  }

  // P is made 16 keys at a time and without a branch, so the exponentials overlap the products.
  __device__ __forceinline__ void multiply_values(Scores& scores, const Factors& factors,
                                                  int step) {
    constexpr int kBlocks = Smem::kChannels / 16;
    const SharedAddress values =
        Smem::tile(Operand::kValues) + blocks_down<kKeys>(0, rows_.first_channel());
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      std::array<FragmentA, kSlabs> probabilities;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const std::span<FragmentC, 2> pair(&scores[slab][2 * k], 2);
        PrefillSoftmax& softmax = result_[slab].softmax;
        softmax.exponentiate(pair, factors[slab], softmax.sum);
        probabilities[slab] = to_fragment_a<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
        if (k == 0 && n == std::min(kBlocks, 8) - 1) loader_.copy(Operand::kKeys, step + 1);
        const FragmentA value =
            load_fragment_a_transposed(across(values, n, Smem::kKeyPanelBytes) + k * 16 * 128);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma<T>(result_[slab].output[2 * n], probabilities[slab], {value[0], value[1]});
          mma<T>(result_[slab].output[2 * n + 1], probabilities[slab], {value[2], value[3]});
        }
      }
    }
  }

  const Rows& rows_;
  const GqaParams& params_;
  MmaTileLoader<Variant> loader_;
  WarpResult<Variant>& result_;
  float factor_ = 1;  // Of Q K^T.
};

// ---- The end of a work tile ---------------------------------------------------------------------

// Merges any KV splits, and stores the output. `first` is the warp's first slab.
template <typename Variant>
__device__ __forceinline__ void finish_work_tile(const WarpRows<Variant>& first,
                                                 MergeScratch scratch,
                                                 WarpResult<Variant>& result) {
  using Smem = Variant::Smem;
  constexpr int kSlabs = Smem::kShape.slabs();
  using Partials = PartialResults<Smem::kChannels, Smem::kShape.quads()>;
  const PrefillWorkTile& work = first.work;
  const auto partials = [&](int slab) {
    return Partials(scratch, work, warp_index() / 4 * kSlabs + slab);
  };
  const int rows_left = uniform(work.rows) - first.first();
  const bool is_split = uniform(work.kv_splits) > 1;
  if (is_split) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab * 16 < rows_left) partials(slab).store(result[slab].output, result[slab].softmax);
    }
    const bool is_last =
        block_arrives_last(merge_counter(scratch, work.first_partial), work.kv_splits);
    if (!any_lane(is_last)) return;
  }

  // Each slab in turn moves to the front, so that there is one copy of this code.
#pragma unroll 1
  for (int slab = 0; slab < kSlabs && slab * 16 < rows_left; ++slab) {
    auto& [output, softmax] = result.front();
    if (is_split) partials(slab).merge(output, softmax);
    const WarpRows<Variant> rows{first.params, first.plan, work, first.slab + slab};
    const Epilogue<Variant> epilogue(rows);
    epilogue.stage(output, softmax, [&](int block, const FragmentA& fragment) {
      store_fragment_a(rows.staged_block(block), fragment);
    });
    epilogue.store();
    result.front() = result.back();
  }
}

// ---- Kernel -------------------------------------------------------------------------------------

template <typename Variant>
__global__ void __launch_bounds__(MmaPrefillShape::kThreads, 1)
    gqa_mma_prefill(const __grid_constant__ PrefillPlan plan, MergeScratch scratch,
                    const __grid_constant__ GqaParams params) {
  using Smem = Variant::Smem;
  static_assert(sizeof(Smem) == Smem::kShape.shared_bytes());
  follow_previous_launch();

  // The last warp is the likeliest to have no rows.
  const int warp = uniform_warp_index();
  const bool is_scheduler = warp == kWarps - 1;
  const PrefillScheduler<Variant> scheduler(params, plan, /*alignment=*/1,
                                            reinterpret_cast<PrefillCounters*>(scratch.counters));
  if (is_scheduler) {
    scheduler.survey();
  } else {
    poison_bad_requests<typename Variant::T, kWarps - 1>(params, plan, warp);
  }

  // The bound is never reached. Without one, ptxas takes this for a spin loop.
  for (uint32_t index = 0; index < UINT32_MAX; ++index) {
    PrefillWorkTile& work = Smem::get().work_tiles[index % 2];
    if (is_scheduler) {
      const PrefillWorkTile claimed = scheduler.claim(index);
      if (lane_index() == 0) work = claimed;
    }
    __syncthreads();
    if (uniform(work.rows) == 0) return;

    const WarpRows<Variant> rows{params, plan, work,
                                 not_negative(opaque(warp)) * Smem::kShape.slabs()};
    WarpResult<Variant> result{};
    if (uniform(work.steps) > 0) MmaMainloop<Variant>(rows, result).run();
    finish_work_tile(rows, scratch, result);
  }
}

}  // namespace

void gqa_mma_prefill_cuda(const GqaParams& params, const GqaPlan& plan,
                          const onepass_context& context) {
  with_gqa_variant(params.attention, [&]<typename T, int kSize>() {
    launch<gqa_mma_prefill<MmaPrefillVariant<T, kSize>>>(
        plan.attention, context.stream, plan.prefill, MergeScratch::of(context), params);
  });
}

}  // namespace onepass
