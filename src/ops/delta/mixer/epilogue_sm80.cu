// The last kernel of a pass in which two recurrence blocks share each head: a block joins their
// halves of one chunk's output, and applies the norm and gate.
#include "device/launch.cuh"
#include "ops/delta/mixer/epilogue.cuh"
#include "ops/delta/mixer/pass_sm80.cuh"

namespace onepass {
namespace {

static_assert(kEpilogueThreads == kChunkWarps * kWarpSize);

struct alignas(128) OutputSlot {
  ValuePanels values;
  OutputUnits output_units;
};

template <typename T>
__global__ void __launch_bounds__(kEpilogueThreads, 5)
    delta_mixer_epilogue(const __grid_constant__ DeltaMixerParams params,
                         const __grid_constant__ MixerPass pass) {
  __shared__ OutputSlot slot;
  follow_previous_launch();
  const auto [offset, head_in_pass] = pass.heads.divide(block_index());
  const int number = pass.first_chunk + offset;
  const Segment segment = Segment::of(params, pass, sequence_at(params.offsets, number),
                                      head_in_pass, number, number + 1);
  if (segment.chunks == 0) return;
  const DeltaParams& layer = params.layer;

  const RawOutput& raw = segment.output(pass);
  std::array<ChunkOperands, kStateWarps / kChunkWarps> strips;
#pragma unroll
  for (int i = 0; i < strips.size(); ++i) strips[i] = raw.load(i * kChunkWarps + warp_index());
  if constexpr (kIsScaled<T>) slot.output_units[thread_index()] = raw.units[thread_index()];
  EpilogueTile<T> tile(layer, segment.head, warp_index());
  tile.template load_gates<Path::kGeneral>(layer, segment.first);
#pragma unroll
  for (int i = 0; i < strips.size(); ++i)
    slot.values.store((i * kChunkWarps + warp_index()) * kStripValues, strips[i]);
  __syncthreads();

  tile.finish_any(layer, segment.first, slot, 1, gates_by_silu(layer));
}

}  // namespace

void delta_mixer_epilogue_cuda(const DeltaMixerParams& params, const MixerPasses& passes,
                               const MixerPass& pass, void* stream) {
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    launch<delta_mixer_epilogue<T>>(passes.epilogue, stream, params, pass);
  });
}

}  // namespace onepass
