// delta_mixer's kernel for Hopper. A cluster takes one head of some sequences from their raw inputs
// to their outputs, in chunks of 32 tokens, and nothing in between need reach DRAM.
// docs/kernels/delta.md has the algorithm.
//
// *Intra-chunk* blocks take the chunks in turn and compute their WY factors. One or two
// *recurrence* blocks hold the state, and take every chunk in order. The widest clusters also have
// an *epilogue* block. Each warpgroup has one role:
//
//   warpgroup                      0             1             2                  3
//   intra-chunk block              intra-chunk   intra-chunk   producer: q, gate  producer: k, gate
//   single recurrence block        state         state         epilogue           producer: v
//   one of two recurrence blocks   state         epilogue      epilogue           producer: v
//   the same, beside the next      state         -             -                  producer: v
//   epilogue block                 epilogue      epilogue      epilogue           epilogue
//
// An epilogue block has its `output_full` barriers where a recurrence block has them.
// scheduler.cuh chooses a cluster's sequences, and each role has a header of its own.
//
// Each slot of a block's pipeline holds a chunk and has three mbarriers. A warp arrives once.
//
//   barrier        who arrives                                        count    who waits
//   in an intra-chunk block:
//     full         the producer warps of q and k                      8        the chunk's pair
//     sendable     all state warps, once the factors' destination     8        the pair's first
//                  is free                                                     warp
//     empty        all state warps, once the factors have reached     8        the producer warps
//                  them
//   in a recurrence block:
//     full         the pair's first warp, with its copy's bytes, and  1 + 4,   the state warps
//                  the chunk's producer warps of v (2 if there are    or 1 + 2
//                  two recurrence blocks)
//     output_full  all state warps, in the block whose epilogue       8        the chunk's epilogue
//                  takes the chunk                                             warps
//     empty        the chunk's epilogue warps, in each recurrence     4        the producer warps
//                  block
//
// "All state warps" are the cluster's eight. Each of them also has an mbarrier for its staged
// state. Each warp pair has a named barrier, at which it meets after the sums of squares and,
// unless the chunk is sequential, after the products. At another, its first warp waits for the
// second's part of the factors. The whole cluster meets once the mbarriers are initialised, and
// again before any block exits.
#include <cstddef>

#include "device/launch.cuh"
#include "ops/delta/mixer/config_sm90a.cuh"
#include "ops/delta/mixer/epilogue_sm90a.cuh"
#include "ops/delta/mixer/intra_chunk_sm90a.cuh"
#include "ops/delta/mixer/plan.h"
#include "ops/delta/mixer/producer_sm90a.cuh"
#include "ops/delta/mixer/scheduler.cuh"
#include "ops/delta/mixer/state_warp_sm90a.cuh"

namespace onepass {
namespace {

static_assert(kMixerThreads == 4 * kWarpgroupSize);

__device__ void initialize_barriers(BlockKind kind, int recurrence_blocks) {
  set_up_barriers([&] {
    if (kind == BlockKind::kIntraChunk) {
      const IntraChunkMemory& memory = intra_chunk_memory();
      initialize_pipeline(memory.full, 2 * kWarpgroupWarps);
      initialize_pipeline(memory.sendable, kStateWarps);
      initialize_pipeline(memory.empty, kStateWarps);
    } else {
      const RecurrenceMemory& memory = recurrence_memory();
      initialize_pipeline(memory.full, 1 + kWarpgroupWarps / recurrence_blocks);
      initialize_pipeline(memory.output_full, kStateWarps);
      initialize_pipeline(memory.empty, kWarpgroupWarps);
      initialize_pipeline(memory.strip_full, 1);
    }
  });
  publish_to_cluster();
}

template <typename T, MixerRange kRange, int kRecurrenceBlocks>
__device__ __forceinline__ void run_role(const DeltaMixerParams& params, const StagedPool& pool,
                                         const WorkTile& work, std::byte* relay, int rank) {
  const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
  const int warp = uniform_warp_index() % kWarpgroupWarps;
  const int intra_chunk_rank = rank - work.recurrence_blocks;
  const bool is_recurrence = work.kind_of(rank) == BlockKind::kRecurrence;
  const bool is_intra_chunk = work.kind_of(rank) == BlockKind::kIntraChunk;
  constexpr bool kIsSingle = kRecurrenceBlocks == 1;
  if (is_intra_chunk ? warpgroup >= 2 : is_recurrence && warpgroup == 3) {
    shrink_registers_to<kProducerRegisters>();
    run_producer_warp<T>(params, work,
                         is_recurrence ? v_producer_job(work, rank, warp)
                                       : qk_producer_job(work, intra_chunk_rank,
                                                         warpgroup == 2 ? kQuery : kKey, warp));
  } else if (is_intra_chunk) {
    grow_registers_to<kIntraChunkRegisters>();
    run_intra_chunk_warp<T, kRange>(params, work, relay, intra_chunk_rank, warp, warpgroup);
  } else if (is_recurrence && warpgroup < kPanels / kRecurrenceBlocks) {
    grow_registers_to<kIsSingle ? kStateRegisters : kLoneStateRegisters>();
    run_state_warp<T, kRange, !kIsSingle>(
        params, pool, work, (kIsSingle ? warpgroup : rank) * kPanelChannels + warp * kStripValues);
  } else {
    shrink_registers_to<kIsSingle ? kEpilogueRegisters : kPairedEpilogueRegisters>();
    if (is_recurrence && work.epilogue_blocks > 0) return;
    const int turn = is_recurrence ? 2 * (warpgroup - 1) + rank : warpgroup;
    run_epilogue_warp<T>(params, work, kIsSingle ? ChunkSlice{0, 1} : ChunkSlice{turn, 4}, warp);
  }
}

template <typename T, MixerRange kRange, int kRecurrenceBlocks>
__global__ void __launch_bounds__(kMixerThreads, 1)
    delta_mixer_chunks(const __grid_constant__ DeltaMixerParams params,
                       const __grid_constant__ MixerGrid grid,
                       const __grid_constant__ StagedPool pool, std::byte* relay) {
  // The short sequences' launch runs beside the long ones', which has waited for the inputs.
  const bool is_second = grid.takes == SequenceClass::kShort;
  if (!is_second) wait_for_previous_launch();
  allow_next_launch();
  const WorkTile work = MixerScheduler(params, grid).work_tile(cluster_index(), kRecurrenceBlocks);
  if (any_lane(work.first_sequence < work.end_sequence)) {
    const int rank = cluster_rank();
    initialize_barriers(work.kind_of(rank), kRecurrenceBlocks);
    run_role<T, kRange, kRecurrenceBlocks>(params, pool, work, relay, rank);
    sync_cluster();
  }
  // The next kernel waits for this launch alone. Any earlier block would keep a later one out.
  if (is_second && blockIdx.x + 1 == gridDim.x) wait_for_previous_launch();
}

// The map counts a float as two of its 16-bit elements.
StagedPool map_pool(const DeltaParams& layer, StagedLayout layout) {
  if (layout == StagedLayout::kNone) return {};
  constexpr auto kBytes = static_cast<int64_t>(sizeof(float));
  const StatePool& pool = layer.states;
  const auto [slot_stride, head_stride, key_stride] = pool.keys.strides;
  const bool values_last = layout == StagedLayout::kValuesLast;
  const int64_t row_stride = values_last ? key_stride : pool.value_stride;
  return {make_tensor_map(
              {pool.keys.data, {slot_stride * kBytes, head_stride * kBytes, row_stride * kBytes}},
              {pool.slots, layer.heads, kDeltaHeadSize, 2 * kDeltaHeadSize},
              values_last ? TensorBox{.rows = kDeltaHeadSize, .channels = 2 * kStripValues}
                          : TensorBox{.rows = kStripValues}),
          layout};
}

}  // namespace

void delta_mixer_chunks_cuda(const DeltaMixerParams& params, MixerRange range,
                             const MixerLaunch& chunks, const onepass_context& context) {
  auto* relay = static_cast<std::byte*>(context.workspace);
  const StagedPool pool = map_pool(params.layer, chunks.staging);
  with_instance(params.layer.dtype, range, [&]<typename T, MixerRange kRange>() {
    with_constant<1, 2>(chunks.grid.recurrence_blocks, [&]<int kRecurrenceBlocks>() {
      launch<delta_mixer_chunks<T, kRange, kRecurrenceBlocks>>(chunks.launch, context.stream,
                                                               params, chunks.grid, pool, relay);
    });
  });
}

}  // namespace onepass
