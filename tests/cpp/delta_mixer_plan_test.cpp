// What the mixer's kernels rely on in any plan, and what its Python tests assume of an H100's.
#include <gtest/gtest.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/error.h"
#include "gpus.h"
#include "ops/delta/mixer/plan.h"

namespace onepass {
namespace {

constexpr Gpu kH100{.multiprocessors = 132};

// A bfloat16 layer with Kimi Delta Attention's usual options.
DeltaMixerParams mixer(int heads, int sequences, int tokens) {
  DeltaMixerParams params{};
  params.offsets.sequences = sequences;
  params.layer.heads = heads;
  params.layer.tokens = tokens;
  params.layer.dtype = ONEPASS_BFLOAT16;
  params.layer.decay_form = DecayForm::kBounded;
  params.layer.lower_bound = -5;
  params.layer.normalize = true;
  params.layer.activate_beta = true;
  return params;
}

void expect_runnable(const MixerLaunch& chunks, int heads, int sequences, const Gpu& gpu) {
  const MixerGrid& grid = chunks.grid;
  const LaunchShape& shape = chunks.launch.shape();
  EXPECT_TRUE(grid.recurrence_blocks == 1 || grid.recurrence_blocks == 2);
  EXPECT_TRUE(grid.intra_chunk_blocks >= 1 && grid.intra_chunk_blocks <= kMaxIntraChunkBlocks);
  EXPECT_LE(grid.batch_splits, sequences);
  EXPECT_LT(grid.epilogue_blocks, grid.recurrence_blocks);
  EXPECT_EQ(shape.cluster_size,
            grid.recurrence_blocks + grid.intra_chunk_blocks + grid.epilogue_blocks);
  EXPECT_LE(shape.cluster_size, std::max(gpu.largest_cluster, 2));
  EXPECT_EQ(shape.blocks, grid.batch_splits * heads * shape.cluster_size);
}

void expect_launches(const DeltaMixerPlan& plan, int heads, int sequences) {
  EXPECT_EQ(static_cast<bool>(plan.first.launch), sequences > 0);
  EXPECT_EQ(static_cast<bool>(plan.short_ones.launch),
            plan.first.grid.takes == SequenceClass::kLong);
  EXPECT_EQ(plan.histories.shape().blocks, (sequences + 1) * heads);
  // Without a main kernel before it, the last one would overlap the caller's work.
  EXPECT_EQ(plan.histories.shape().overlaps_previous, sequences > 0);
  EXPECT_FALSE(plan.first.launch.shape().overlaps_previous);
  EXPECT_LE(plan.workspace_bytes, 32 << 20);
}

TEST(DeltaMixerPlan, SuitsTheKernelsOnAnyHopper) {
  for (const Gpu& gpu : every_hopper()) {
    for (const int heads : {1, 8, 12, 24, 32, 48, 64, 96, 1 << 16}) {
      for (const int sequences : {0, 1, 6, 1000}) {
        const DeltaMixerPlan plan = plan_delta_mixer(mixer(heads, sequences, 1 << 20), gpu);
        expect_runnable(plan.first, heads, sequences, gpu);
        if (plan.short_ones.launch) expect_runnable(plan.short_ones, heads, sequences, gpu);
        expect_launches(plan, heads, sequences);
      }
    }
  }
}

void expect_runnable(const MixerPasses& passes, int sequences) {
  const int64_t places = int64_t{passes.heads} * passes.chunks;
  const bool is_shared = passes.recurrence_blocks == 2;
  EXPECT_LE(passes.factors.shape().blocks, places);
  EXPECT_EQ(passes.recurrence.shape().blocks,
            std::min(sequences, passes.chunks) * passes.heads * passes.recurrence_blocks);
  EXPECT_EQ(passes.epilogue.shape().blocks, is_shared ? places : 0);
  EXPECT_FALSE(passes.factors.shape().overlaps_previous);
  EXPECT_EQ(passes.outputs_offset, places * kWyFactorsBytes);
  EXPECT_EQ(passes.states_offset - passes.outputs_offset, is_shared ? places * kRawOutputBytes : 0);
  EXPECT_EQ(passes.workspace_bytes - passes.states_offset,
            passes.chunks < passes.batch_chunks ? passes.heads * 2 * 128 * 128 * sizeof(float) : 0);
}

TEST(DeltaMixerPlan, TakesPassesInABoundedWorkspaceOnEveryOtherGpu) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int heads : {1, 8, 12, 64, 96, 200, 1 << 16}) {
      for (const auto& [sequences, tokens] :
           {std::pair{0, 5}, {1, 1}, {1, INT32_MAX}, {6, 8192}, {(1 << 30) / heads, INT32_MAX}}) {
        if (gpu.arch == Arch::kSm90a) continue;
        const DeltaMixerPlan plan = plan_delta_mixer(mixer(heads, sequences, tokens), gpu);
        EXPECT_FALSE(plan.first.launch);
        EXPECT_EQ(plan.histories.shape().overlaps_previous, sequences > 0);
        EXPECT_LE(plan.workspace_bytes, 192 << 20);
        if (sequences > 0) expect_runnable(plan.passes, sequences);
      }
    }
  }
}

TEST(DeltaMixerPlan, SharesAHeadBetweenTwoBlocksWhileAllRunAtOnce) {
  const Gpu ampere{.multiprocessors = 132, .arch = Arch::kSm80};
  EXPECT_EQ(plan_delta_mixer(mixer(66, 1, 8192), ampere).passes.recurrence_blocks, 2);
  EXPECT_EQ(plan_delta_mixer(mixer(67, 1, 8192), ampere).passes.recurrence_blocks, 1);
}

TEST(DeltaMixerPlan, RefusesAHopperThatCannotRunTheKernel) {
  const auto is_refused = [](const Gpu& gpu) {
    try {
      plan_delta_mixer(mixer(8, 1, 64), gpu);
    } catch (const Error& error) {
      return error.status() == ONEPASS_UNSUPPORTED;
    }
    return false;
  };
  EXPECT_TRUE(is_refused({.multiprocessors = 132, .block_shared_bytes = 99 << 10}));
  EXPECT_TRUE(is_refused({.multiprocessors = 132, .largest_cluster = 1, .hardware_cluster = 1}));
}

TEST(DeltaMixerPlan, TakesTheBoundedInstanceOnlyWhereTheOptionsBoundTheRange) {
  const auto range = [](auto change) {
    DeltaMixerParams params = mixer(8, 1, 64);
    change(params.layer);
    return plan_delta_mixer(params, kH100).range;
  };
  EXPECT_EQ(range([](DeltaParams&) {}), MixerRange::kBounded);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.lower_bound = -6; }), MixerRange::kAny);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.dtype = ONEPASS_FLOAT16; }), MixerRange::kAny);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.normalize = false; }), MixerRange::kAny);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.activate_beta = false; }), MixerRange::kAny);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.decay_form = DecayForm::kSoftplus; }),
            MixerRange::kAny);
}

TEST(DeltaMixerPlan, TakesTheScalarGatesInstanceForAnyDecayButNoWriteThatOvershoots) {
  const auto range = [](auto change) {
    DeltaMixerParams params = mixer(8, 1, 64);
    params.layer.scalar_gate = true;
    change(params.layer);
    return plan_delta_mixer(params, kH100).range;
  };
  EXPECT_EQ(range([](DeltaParams&) {}), MixerRange::kScalarGate);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.decay_form = DecayForm::kSoftplus; }),
            MixerRange::kScalarGate);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.dtype = ONEPASS_FLOAT16; }), MixerRange::kAny);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.normalize = false; }), MixerRange::kAny);
  EXPECT_EQ(range([](DeltaParams& layer) { layer.activate_beta = false; }), MixerRange::kAny);
}

TEST(DeltaMixerPlan, WidensTheClusterForFewHeads) {
  const auto shape = [](int heads) {
    const MixerGrid grid = plan_delta_mixer(mixer(heads, 1, 8192), kH100).first.grid;
    return std::pair{grid.recurrence_blocks, grid.intra_chunk_blocks};
  };
  EXPECT_EQ(shape(3), std::pair(2, 4));
  EXPECT_EQ(shape(18), std::pair(2, 3));
  EXPECT_EQ(shape(22), std::pair(2, 2));
  EXPECT_EQ(shape(30), std::pair(1, 2));
  EXPECT_EQ(shape(64), std::pair(1, 1));
}

TEST(DeltaMixerPlan, AddsAnEpilogueBlockUnlessThatCostsASequenceItsOwnCluster) {
  const auto blocks = [](int heads, int sequences) {
    return plan_delta_mixer(mixer(heads, sequences, 8192), kH100).first.grid.epilogue_blocks;
  };
  EXPECT_EQ(blocks(14, 1), 1);
  EXPECT_EQ(blocks(15, 1), 0);
  EXPECT_EQ(blocks(8, 2), 0);
  EXPECT_EQ(blocks(8, 128), 1);
}

TEST(DeltaMixerPlan, SplitsTheBatchOnlyWhereAWaveIsNotFull) {
  const auto splits = [](int heads, int sequences, int tokens) {
    const DeltaMixerPlan plan = plan_delta_mixer(mixer(heads, sequences, tokens), kH100);
    return (plan.short_ones.launch ? plan.short_ones : plan.first).grid.batch_splits;
  };
  EXPECT_EQ(splits(64, 6, 8192), 1);
  EXPECT_EQ(splits(16, 256, 256), 4);
  EXPECT_GT(splits(48, 6, 8192), 1);
  EXPECT_GT(splits(17, 256, 256), 3);
}

// As the kernel counts them, for 16 heads on an H100.
int count_long(const std::vector<int>& lengths) {
  const BatchDivision division = plan_delta_mixer(mixer(16, 128, 8192), kH100).first.grid.division;
  const auto cost_above = [&](int least) {
    BatchCost costs{};
    for (const int length : lengths) {
      const int own = length > least ? sequence_cost(length) : 0;
      costs = {costs.total + own, std::max(costs.largest, own)};
    }
    return costs;
  };
  const int longest_short = division.longest_short(cost_above(0));
  if (!division.pays(cost_above(longest_short))) return 0;
  return static_cast<int>(
      std::ranges::count_if(lengths, [&](int length) { return length > longest_short; }));
}

TEST(DeltaMixerPlan, GivesWideClustersOnlyTheSequencesThatWouldHoldUpTheBatch) {
  EXPECT_EQ(count_long({8192}), 1);
  EXPECT_EQ(count_long({INT32_MAX}), 1);
  EXPECT_EQ(count_long({4096, 4096}), 2);
  EXPECT_EQ(count_long({1, 4000, 1, 300, 1}), 1);
  EXPECT_EQ(count_long({2048, 2048, 2048, 2048}), 0);
  EXPECT_EQ(count_long(std::vector(16, 500)), 0);
  EXPECT_EQ(count_long({}), 0);
}

}  // namespace
}  // namespace onepass
