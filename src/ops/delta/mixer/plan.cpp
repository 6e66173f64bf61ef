#include "ops/delta/mixer/plan.h"

#include <algorithm>
#include <utility>

namespace onepass {
namespace {

struct ClusterShape {
  int recurrence_blocks;
  int intra_chunk_blocks;
  int resident;  // How many such clusters run at once.
};

// A wider cluster is faster on one sequence, and does about as much for each of its blocks. But a
// cluster lies within one GPC, and the GPCs' remainders can be a quarter of the multiprocessors.
ClusterShape choose_cluster(int heads, const Gpu& gpu) {
  ClusterShape cluster{1, 1, gpu.multiprocessors / gpu.require_cluster(2)};
  for (const auto& [recurrence, intra_chunk] :
       {std::pair{1, 2}, {2, 2}, {2, 3}, {2, kMaxIntraChunkBlocks}}) {
    const int resident = gpu.multiprocessors * 3 / 4 / (recurrence + intra_chunk);
    if (heads > resident || recurrence + intra_chunk > gpu.largest_cluster) break;
    cluster = {recurrence, intra_chunk, resident};
  }
  return cluster;
}

// Each cluster pays for filling its pipeline, so there are more clusters than run at once only to
// even out a wave that is far from full.
int count_batch_splits(int heads, int sequences, int tokens, int resident) {
  constexpr int kWaves = 4;
  constexpr int kShortestSplit = 1024;
  const int at_once = resident / heads;
  const bool full = 10 * at_once * heads >= 9 * resident;
  const int64_t work = tokens + kSequenceCost * sequences;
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

}  // namespace

DeltaMixerPlan plan_delta_mixer(const DeltaMixerParams& params, const Gpu& gpu) {
  const int heads = params.layer.heads;
  const int sequences = params.offsets.sequences;
  const ClusterShape cluster = choose_cluster(heads, gpu);
  const int cluster_size = cluster.recurrence_blocks + cluster.intra_chunk_blocks;
  const int splits = count_batch_splits(heads, sequences, params.layer.tokens, cluster.resident);
  return {.range = range_of(params.layer),
          .recurrence_blocks = cluster.recurrence_blocks,
          .intra_chunk_blocks = cluster.intra_chunk_blocks,
          .batch_splits = splits,
          .chunks = gpu.accept({.arch = Arch::kSm90a,
                                .blocks = int64_t{splits} * heads * cluster_size,
                                .threads = kMixerThreads,
                                .cluster_size = cluster_size,
                                .shared_bytes = kMixerSharedBytes}),
          // There is one more row of blocks, for the tokens in no sequence.
          .histories = gpu.accept({.blocks = (int64_t{sequences} + 1) * heads,
                                   .threads = kHistoryThreads,
                                   .overlaps_previous = sequences > 0})};
}

}  // namespace onepass
