// delta_mixer's main kernel: a cluster takes one head of some sequences from their raw inputs to
// their outputs, and nothing in between leaves shared memory.
//
// Each warpgroup is one stage of a pipeline over chunks of 32 tokens; see mixer/ and docs/delta.md.
//
//   warpgroup             0         1         2         3
//   preparer              factors   factors   q, gates  k, gates
//   lone scanner          state     state     output    v
//   one of two scanners   state     output    output    v
#include <algorithm>

#include "device/launch.cuh"
#include "ops/delta/mixer/factor_warps_sm90a.cuh"
#include "ops/delta/mixer/input_warps_sm90a.cuh"
#include "ops/delta/mixer/output_warps_sm90a.cuh"
#include "ops/delta/mixer/state_warps_sm90a.cuh"

namespace onepass {
namespace {

constexpr int kThreads = 4 * kWarpgroupSize;

// Of a thread. A block's four add up to at most 512.
constexpr int kInputRegisters = 104;
constexpr int kFactorRegisters = 152;
constexpr int kStateRegisters = 152;
constexpr int kOutputRegisters = 104;

// The first sequence of the `part`th of `parts`. Where there are more sequences than parts, each
// goes to the part in whose stretch of the work it has its middle.
__device__ int first_sequence(const PackedOffsets& offsets, int part, int parts) {
  if (part == 0 || parts == offsets.sequences) return part;
  if (part == parts) return offsets.sequences;
  const auto work_before = [&](int i) { return offsets[i] + kSequenceCost * i; };
  const int64_t boundary = 2 * work_before(offsets.sequences) * part;
  return 1 + offsets.find_last([&](int i) {
    return i < offsets.sequences && (work_before(i) + work_before(i + 1)) * parts < boundary;
  });
}

// Offsets that ascend can be out of range only at either end, beyond which all sequences are empty.
// Leaving those out here spares the stages a test for which they have no registers.
__device__ void drop_bad_ends(Share& share, const PackedOffsets& offsets) {
  const auto is_idle = [&](int i) { return offsets.is_bad(i) || offsets[i] == offsets[i + 1]; };
  const auto is_left = [&] { return share.first_sequence < share.end_sequence; };
  while (is_left() && is_idle(share.first_sequence)) ++share.first_sequence;
  while (is_left() && is_idle(share.end_sequence - 1)) --share.end_sequence;
}

__device__ void initialize_barriers(bool scans, int scanners) {
  set_up_barriers([&] {
    if (scans) {
      const ScannerMemory& memory = scanner_memory();
      initialize_pipeline(memory.filled, 1 + kWarpgroupWarps / scanners);
      initialize_pipeline(memory.scanned, kStateWarps);
      initialize_pipeline(memory.stored, kWarpgroupWarps);
    } else {
      const PreparerMemory& memory = preparer_memory();
      initialize_pipeline(memory.filled, 2 * kWarpgroupWarps);
      initialize_pipeline(memory.wanted, kStateWarps + kPanels);
      initialize_pipeline(memory.delivered, kStateWarps);
    }
  });
  publish_to_cluster();
}

template <typename T, MixerRange kRange>
__device__ __forceinline__ void run_stage(const DeltaMixerParams& params, const Share& share,
                                          int rank) {
  const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
  const int warp = uniform_warp_index() % kWarpgroupWarps;
  const int preparer = rank - share.scanners;
  const bool scans = preparer < 0;
  const bool lone = share.scanners == 1;
  if (warpgroup == 3 || (warpgroup == 2 && !scans)) {
    shrink_registers_to<kInputRegisters>();
    run_input_warp<T>(
        params, share,
        scans ? scanner_input_job(share, rank, warp)
              : preparer_input_job(share, preparer, warpgroup == 2 ? kQuery : kKey, warp));
  } else if (!scans) {
    grow_registers_to<kFactorRegisters>();
    run_factor_warp<T, kRange>(params, share, preparer, warp, warpgroup);
  } else if (warpgroup == 0 || (warpgroup == 1 && lone)) {
    grow_registers_to<kStateRegisters>();
    run_state_warp<T, kRange>(params, share,
                              (lone ? warpgroup : rank) * kPanelChannels + warp * 16);
  } else {
    shrink_registers_to<kOutputRegisters>();
    run_output_warp<T>(params, share, lone ? Turns{0, 1} : Turns{2 * (warpgroup - 1) + rank, 4},
                       warp);
  }
}

template <typename T, MixerRange kRange>
__global__ void __launch_bounds__(kThreads, 1)
    delta_mixer_chunks(const __grid_constant__ DeltaMixerParams params, int scanners, int preparers,
                       Divisor heads, int shares) {
  follow_previous_launch();
  const auto [part, head] = heads.divide(cluster_index());
  Share share{.scanners = scanners,
              .preparers = preparers,
              .head = head,
              .first_sequence = first_sequence(params.offsets, part, shares),
              .end_sequence = first_sequence(params.offsets, part + 1, shares)};
  drop_bad_ends(share, params.offsets);
  const int rank = cluster_rank();
  initialize_barriers(rank < scanners, scanners);
  run_stage<T, kRange>(params, share, rank);

  leave_cluster();
}

MixerRange range_of(const DeltaParams& layer) {
  const bool decays_moderately = layer.decay_form == DecayForm::kBounded &&
                                 layer.lower_bound * kLog2E * kRunTokens >= kStrongestModerateRun;
  return decays_moderately && layer.normalize && layer.activate_beta ? MixerRange::kBounded
                                                                     : MixerRange::kAny;
}

}  // namespace

void delta_mixer_chunks_cuda(const DeltaMixerParams& params, const DeltaMixerPlan& plan,
                             void* stream) {
  const int heads = params.layer.heads;
  const int cluster_size = plan.scanners + plan.preparers;
  const LaunchShape shape{
      .blocks = int64_t{plan.shares} * heads * cluster_size,
      .threads = kThreads,
      .cluster_size = cluster_size,
      .shared_bytes = std::max<int>(sizeof(PreparerMemory), sizeof(ScannerMemory))};
  const auto run = [&]<typename T, MixerRange kRange>() {
    launch<delta_mixer_chunks<T, kRange>>(shape, stream, params, plan.scanners, plan.preparers,
                                          Divisor(heads), plan.shares);
  };
  if (params.layer.dtype == ONEPASS_FLOAT16) {
    run.operator()<Float16, MixerRange::kAny>();
  } else if (range_of(params.layer) == MixerRange::kAny) {
    run.operator()<BFloat16, MixerRange::kAny>();
  } else {
    run.operator()<BFloat16, MixerRange::kBounded>();
  }
}

}  // namespace onepass
