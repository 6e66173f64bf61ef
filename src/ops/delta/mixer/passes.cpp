#include "ops/delta/mixer/passes.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/targets.h"

namespace onepass {
namespace {

constexpr int kStateElements = kDeltaHeadSize * kDeltaHeadSize;

// The chunks of a pass, over all its heads. Each pass fills and drains its kernels' pipelines,
// which takes as long as some hundreds of chunks.
constexpr int kPassChunks = (128 << 20) / kWyFactorsBytes;

}  // namespace

MixerPasses plan_passes(const DeltaMixerParams& params, const Gpu& gpu) {
  const DeltaParams& layer = params.layer;
  const int sequences = params.offsets.sequences;
  const int batch_chunks = layer.tokens / kChunkTokens + sequences;

  // More heads than multiprocessors would only shorten the passes, between which states move.
  const int heads =
      std::min(layer.heads, std::max(gpu.multiprocessors, kPassChunks / batch_chunks));
  const int chunks =
      ceil_div(batch_chunks, ceil_div(batch_chunks, std::max(kPassChunks / heads, 1)));

  // Many sequences would fill the GPU too, but all except one of them may be padding or short.
  const int recurrence_blocks = 2 * heads <= gpu.multiprocessors ? 2 : 1;
  const int places = heads * chunks;
  const int segments = heads * std::min(sequences, chunks);

  MixerPasses passes{.heads = heads,
                     .chunks = chunks,
                     .batch_chunks = batch_chunks,
                     .recurrence_blocks = recurrence_blocks};
  passes.factors = gpu.accept({.blocks = std::min(places, gpu.multiprocessors),
                               .threads = kFactorsThreads,
                               .shared_bytes = kFactorsSharedBytes});
  passes.recurrence = gpu.accept({.blocks = int64_t{segments} * recurrence_blocks,
                                  .threads = recurrence_threads(recurrence_blocks),
                                  .shared_bytes = kRecurrenceSharedBytes,
                                  .overlaps_previous = true});
  passes.outputs_offset = passes.states_offset = size_t{kWyFactorsBytes} * places;
  if (recurrence_blocks > 1) {
    passes.epilogue =
        gpu.accept({.blocks = places, .threads = kEpilogueThreads, .overlaps_previous = true});
    passes.states_offset += size_t{kRawOutputBytes} * places;
  }
  passes.workspace_bytes = passes.states_offset;
  if (chunks < batch_chunks) passes.workspace_bytes += 2 * sizeof(float) * kStateElements * heads;
  return passes;
}

void run_passes(const DeltaMixerParams& params, MixerRange range, const MixerPasses& passes,
                const onepass_context& context) {
  auto* workspace = static_cast<std::byte*>(context.workspace);
  MixerPass pass{.heads = Divisor(passes.heads),
                 .range = range,
                 .factors = workspace,
                 .outputs = workspace + passes.outputs_offset};
  if (passes.chunks < passes.batch_chunks) {
    pass.entering_states = reinterpret_cast<float*>(workspace + passes.states_offset);
    pass.leaving_states = pass.entering_states + size_t{kStateElements} * passes.heads;
  }
  for (; pass.first_head < params.layer.heads; pass.first_head += passes.heads) {
    for (pass.first_chunk = 0; pass.first_chunk < passes.batch_chunks;
         pass.first_chunk = pass.end_chunk) {
      pass.end_chunk = pass.first_chunk + passes.chunks;
      if_built<Suffix::kSm80, delta_mixer_factors_cuda>(params, passes, pass, context.stream);
      if_built<Suffix::kSm80, delta_mixer_recurrence_cuda>(params, passes, pass, context.stream);
      if (passes.epilogue)
        if_built<Suffix::kSm80, delta_mixer_epilogue_cuda>(params, passes, pass, context.stream);
      std::swap(pass.entering_states, pass.leaving_states);
    }
  }
}

}  // namespace onepass
