#include "ops/delta/mixer/plan.h"

#include <algorithm>

namespace onepass {
namespace {

struct ClusterShape {
  int recurrence_blocks;
  int intra_chunk_blocks;
  int epilogue_blocks;
  int percent;  // Its time for a long sequence on Hopper, against a narrow cluster's.

  [[nodiscard]] int size() const {
    return recurrence_blocks + intra_chunk_blocks + epilogue_blocks;
  }

  // A cluster lies within one GPC, whose remainder may be a quarter of its multiprocessors.
  [[nodiscard]] int resident(const Gpu& gpu) const {
    return size() == 2 ? gpu.multiprocessors / gpu.require_cluster(2)
                       : gpu.multiprocessors * 3 / 4 / size();
  }
};

constexpr ClusterShape kNarrow{1, 1, 0, 100};

// The widest shape of which so many clusters run at once.
ClusterShape widest_cluster(int64_t clusters, const Gpu& gpu) {
  ClusterShape widest = kNarrow;
  for (const ClusterShape& shape : {ClusterShape{1, 2, 0, 86},
                                    {2, 2, 0, 56},
                                    {2, 3, 0, 45},
                                    {2, kMaxIntraChunkBlocks, 0, 44},
                                    {2, kMaxIntraChunkBlocks, 1, 37}}) {
    if (clusters <= shape.resident(gpu) && shape.size() <= gpu.largest_cluster) widest = shape;
  }
  return widest;
}

// The widest that fits for every head. An epilogue block gains less than a cluster for each
// sequence would.
ClusterShape wide_cluster(int heads, int sequences, const Gpu& gpu) {
  const ClusterShape for_all = widest_cluster(int64_t{heads} * sequences, gpu);
  return for_all.intra_chunk_blocks == kMaxIntraChunkBlocks ? for_all : widest_cluster(heads, gpu);
}

// Each cluster pays for filling its pipeline, so there are more clusters than run at once only to
// even out a wave that is far from full.
int count_batch_splits(int heads, int sequences, int tokens, int resident) {
  constexpr int kWaves = 4;
  constexpr int kShortestSplit = 32;  // In chunks.
  const int at_once = resident / heads;
  const bool full = 10 * at_once * heads >= 9 * resident;
  const int64_t work = tokens / kChunkTokens + int64_t{kStateCost} * sequences;
  const int64_t more =
      full ? 0 : std::min<int64_t>(kWaves * resident / heads, work / kShortestSplit);
  return std::min(sequences, std::max({1, at_once, static_cast<int>(more)}));
}

MixerRange range_of(const DeltaParams& layer) {
  const bool may_overshoot = !layer.normalize || !layer.activate_beta;
  if (may_overshoot || layer.dtype != ONEPASS_BFLOAT16) return MixerRange::kAny;
  if (layer.scalar_gate) return MixerRange::kScalarGate;
  const bool decays_moderately = layer.decay_form == DecayForm::kBounded &&
                                 layer.lower_bound * kLog2E * kRunTokens >= kStrongestModerateRun;
  return decays_moderately ? MixerRange::kBounded : MixerRange::kAny;
}

StagedLayout staged_layout(const StatePool& pool) {
  if (pool.dtype != ONEPASS_FLOAT32 || pool.slots == 0) return StagedLayout::kNone;
  return pool.value_stride == 1 ? StagedLayout::kValuesLast : StagedLayout::kKeysLast;
}

MixerLaunch plan_chunks(const ClusterShape& cluster, int splits, const DeltaParams& layer,
                        SequenceClass takes, const BatchDivision& division, const Gpu& gpu) {
  const int heads = layer.heads;
  return {
      .grid = {.recurrence_blocks = cluster.recurrence_blocks,
               .intra_chunk_blocks = cluster.intra_chunk_blocks,
               .epilogue_blocks = cluster.epilogue_blocks,
               .batch_splits = splits,
               .heads = Divisor(heads),
               .takes = takes,
               .division = division},
      .staging = cluster.recurrence_blocks == 1 ? staged_layout(layer.states) : StagedLayout::kNone,
      .launch = gpu.accept({.arch = Arch::kSm90a,
                            .blocks = int64_t{splits} * heads * cluster.size(),
                            .threads = kMixerThreads,
                            .cluster_size = cluster.size(),
                            .shared_bytes = kMixerSharedBytes,
                            .overlaps_previous = takes == SequenceClass::kShort})};
}

void plan_clusters(DeltaMixerPlan& plan, const DeltaMixerParams& params, const Gpu& gpu) {
  using enum SequenceClass;
  const int heads = params.layer.heads;
  const int sequences = params.offsets.sequences;
  const ClusterShape wide = wide_cluster(heads, std::max(sequences, 1), gpu);
  const BatchDivision division{kNarrow.resident(gpu) / heads, wide.resident(gpu) / heads,
                               wide.percent};
  const auto plan_narrow = [&](SequenceClass takes) {
    const int splits =
        count_batch_splits(heads, sequences, params.layer.tokens, kNarrow.resident(gpu));
    return plan_chunks(kNarrow, splits, params.layer, takes, division, gpu);
  };

  if (wide.size() == kNarrow.size()) {
    plan.first = plan_narrow(kAll);
  } else if (sequences <= division.wide_clusters) {
    plan.first = plan_chunks(wide, sequences, params.layer, kAll, division, gpu);
  } else {
    plan.first = plan_chunks(wide, division.wide_clusters, params.layer, kLong, division, gpu);
    plan.short_ones = plan_narrow(kShort);
  }
  if (wide.recurrence_blocks > 1) {
    plan.workspace_bytes = size_t{kWyFactorsBytes} * kIntraChunkSlots * wide.intra_chunk_blocks *
                           plan.first.grid.batch_splits * heads;
  }
}

}  // namespace

DeltaMixerPlan plan_delta_mixer(const DeltaMixerParams& params, const Gpu& gpu) {
  const int heads = params.layer.heads;
  const int sequences = params.offsets.sequences;
  DeltaMixerPlan plan{.range = range_of(params.layer)};
  if (gpu.arch == Arch::kSm90a) {
    plan_clusters(plan, params, gpu);
  } else if (sequences > 0) {
    plan.passes = plan_passes(params, gpu);
    plan.workspace_bytes = plan.passes.workspace_bytes;
  }
  // There is one more row of blocks, for the tokens in no sequence.
  plan.histories = gpu.accept({.blocks = (int64_t{sequences} + 1) * heads,
                               .threads = kHistoryThreads,
                               .overlaps_previous = sequences > 0});
  return plan;
}

}  // namespace onepass
