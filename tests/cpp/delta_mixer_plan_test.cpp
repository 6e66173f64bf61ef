// What the mixer's kernels rely on in any plan, and what its Python tests assume of an H100's.
#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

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

void expect_runnable(const DeltaMixerPlan& plan, int sequences) {
  EXPECT_TRUE(plan.recurrence_blocks == 1 || plan.recurrence_blocks == 2);
  EXPECT_TRUE(plan.intra_chunk_blocks >= 1 && plan.intra_chunk_blocks <= kMaxIntraChunkBlocks);
  EXPECT_LE(plan.batch_splits, sequences);
  EXPECT_EQ(static_cast<bool>(plan.chunks), sequences > 0);
}

void expect_launches(const DeltaMixerPlan& plan, int heads, int sequences) {
  const LaunchShape& chunks = plan.chunks.shape();
  EXPECT_EQ(chunks.cluster_size, plan.recurrence_blocks + plan.intra_chunk_blocks);
  EXPECT_EQ(chunks.blocks, plan.batch_splits * heads * chunks.cluster_size);
  EXPECT_EQ(plan.histories.shape().blocks, (sequences + 1) * heads);
  // Without a main kernel before it, the second one would overlap the caller's work.
  EXPECT_EQ(plan.histories.shape().overlaps_previous, sequences > 0);
}

TEST(DeltaMixerPlan, SuitsTheKernelsOnAnyGpu) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int heads : {1, 8, 12, 24, 32, 48, 64, 96, 1 << 16}) {
      for (const int sequences : {0, 1, 6, 1000}) {
        const DeltaMixerPlan plan = plan_delta_mixer(mixer(heads, sequences, 1 << 20), gpu);
        expect_runnable(plan, sequences);
        expect_launches(plan, heads, sequences);
        EXPECT_LE(plan.chunks.shape().cluster_size, std::max(gpu.largest_cluster, 2));
      }
    }
  }
}

TEST(DeltaMixerPlan, RefusesAGpuThatCannotRunTheKernel) {
  const auto is_refused = [](const Gpu& gpu) {
    try {
      plan_delta_mixer(mixer(8, 1, 64), gpu);
    } catch (const Error& error) {
      return error.status() == ONEPASS_UNSUPPORTED;
    }
    return false;
  };
  EXPECT_TRUE(is_refused({.multiprocessors = 132, .arch = Arch::kSm90}));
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
    const DeltaMixerPlan plan = plan_delta_mixer(mixer(heads, 1, 8192), kH100);
    return std::pair{plan.recurrence_blocks, plan.intra_chunk_blocks};
  };
  EXPECT_EQ(shape(3), std::pair(2, 4));
  EXPECT_EQ(shape(18), std::pair(2, 3));
  EXPECT_EQ(shape(22), std::pair(2, 2));
  EXPECT_EQ(shape(30), std::pair(1, 2));
  EXPECT_EQ(shape(64), std::pair(1, 1));
}

TEST(DeltaMixerPlan, SplitsTheBatchOnlyWhereAWaveIsNotFull) {
  const auto splits = [](int heads, int sequences, int tokens) {
    return plan_delta_mixer(mixer(heads, sequences, tokens), kH100).batch_splits;
  };
  EXPECT_EQ(splits(64, 6, 8192), 1);
  EXPECT_EQ(splits(16, 256, 256), 1);
  EXPECT_GT(splits(48, 6, 8192), 1);
  EXPECT_GT(splits(8, 6, 100), 1);
  EXPECT_GT(splits(17, 256, 256), 1);
}

}  // namespace
}  // namespace onepass
