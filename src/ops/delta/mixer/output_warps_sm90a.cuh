// The mixer's last stage: the output's norm and gate, from shared to global memory.
//
// A lane takes two tokens, a run apart, and of each one vector from either panel.
// Where two scanners share the values, one panel is in the other's shared memory.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "ops/delta/mixer/pipeline_sm90a.cuh"
#include "ops/delta/mixer/token_rows.cuh"

namespace onepass {

template <typename T>
class OutputTile {
 public:
  static constexpr int kLanesPerRow = kPanelChannels / kVectorSize;
  static constexpr int kRows = 2;

  using Vectors = std::array<std::array<uint4, kRows>, kPanels>;

  struct Outputs {
    Vectors vectors;
    std::array<uint4, kPanels> units;  // Only for float16; see range.cuh.

    [[nodiscard]] __device__ Floats unpacked(int panel, int row) const {
      Floats values = unpack(to_vector<T>(vectors[panel][row]));
      if constexpr (kIsScaled<T>) {
        const Floats factors = unpack(to_vector<BFloat16>(units[panel]));
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c) values[c] *= factors[c];
      }
      return values;
    }
  };

  // An absent norm has weights of 1, and absent gates a sigmoid of exactly 1.
  __device__ OutputTile(const DeltaParams& layer, int head, int warp)
      : z_(layer.z.at<const T>(0, head), layer.z.strides[0], channel()),
        out_(layer.out.at<T>(0, head), layer.out.strides[0], channel()),
        first_row_(warp / 2 * kBlockTokens + warp % 2 * kRunTokens / 2 +
                   lane_index() / kLanesPerRow) {
    std::array<Floats, kPanels> weights{};
    if (layer.norm_weight) {
      const FloatArray first = layer.norm_weight.from(channel());
      weights = load_float_vectors<T, false>(std::array{first, first.from(kPanelChannels)});
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c)
        weighted_[panel][c] = ScaledSigmoid(layer.norm_weight ? weights[panel][c] : 1.0F);
    }
  }

  [[nodiscard]] __device__ bool can_be_steady(const DeltaParams& layer) const {
    return layer.z.data != nullptr && z_.aligned() && out_.aligned();
  }

  template <Pace kPace>
  __device__ void load_gates(const DeltaParams& layer, const Chunk& chunk) {
    if (kPace == Pace::kAny && layer.z.data == nullptr) {
      const uint32_t open = pack_pair<T>(INFINITY, INFINITY);
      const uint4 row{open, open, open, open};
      gates_ = {{{row, row}, {row, row}}};
      return;
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      gates_[panel] =
          z_.template load<kPace, kRows, kRunTokens>(chunk, first_row_, panel * kPanelBytes);
    z_.prefetch(chunk.later_token(layer, first_row_ + lane_index() % kRows * kRunTokens),
                lane_index() / kRows % kPanels * kPanelBytes);
  }

  [[nodiscard]] __device__ Outputs load_outputs(const ScannerMemory::Slot& slot,
                                                int scanners) const {
    const SharedAddress start =
        shared_address(&slot.values) + swizzled_offset<kChunkTokens>(first_row_, channel());
    Outputs outputs{};
#pragma unroll
    for (int i = 0; i < kPanels * kRows; ++i) {
      const int panel = i / kRows;
      const int row = i % kRows;
      outputs.vectors[panel][row] = ClusterAddress(start, panel * (scanners - 1))
                                        .load_words(panel * sizeof(Panel) + row * kRunTokens * 128);
    }
#pragma unroll
    for (int panel = 0; kIsScaled<T> && panel < kPanels; ++panel) {
      outputs.units[panel] =
          ClusterAddress(shared_address(&slot.output_units[channel()]), panel * (scanners - 1))
              .load_words(panel * kPanelBytes);
    }
    return outputs;
  }

  // At the steady pace, it also sends for the next chunk's gates.
  template <Pace kPace>
  __device__ void finish(const DeltaParams& layer, const Chunk& chunk, const Outputs& outputs,
                         bool silu) {
    std::array<Vector<T>, size_t{kRows} * kPanels> results;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      std::array<Floats, kPanels> values;
      float squares = 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        values[panel] = outputs.unpacked(panel, row);
        squares = sum_of_squares(values[panel], squares);
      }
      const float inverse_rms = layer.norm.inverse_rms(sum_lanes<kLanesPerRow>(squares));
      const float factor = kPace == Pace::kSteady || layer.norm_weight ? inverse_rms : 1.0F;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Floats z = unpack(to_vector<T>(gates_[panel][row]));
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c) {
          const float gate = weighted_[panel][c].of_exponent(z[c] * -kLog2E);
          values[panel][c] *= factor * (silu ? z[c] * gate : gate);
        }
        results[row * kPanels + panel] = pack<T>(values[panel]);
      }
    }
    if (kPace == Pace::kSteady) load_gates<kPace>(layer, chunk.next());  // No load passes a store.
#pragma unroll
    for (int i = 0; i < kRows * kPanels; ++i) {
      out_.template store<kPace>(results[i], chunk, first_row_ + i / kPanels * kRunTokens,
                                 i % kPanels * kPanelBytes);
    }
  }

 private:
  static constexpr int kPanelBytes = kPanelChannels * sizeof(T);  // Of one row.

  __device__ static int channel() { return lane_index() % kLanesPerRow * kVectorSize; }

  TokenRows<const T, uint4> z_;
  TokenRows<T, uint4> out_;
  int first_row_;
  std::array<std::array<ScaledSigmoid, kVectorSize>, kPanels> weighted_;
  Vectors gates_;
};

// `turns` have a stride that is a multiple of the number of scanners.
template <typename T>
__device__ void run_output_warp(const DeltaMixerParams& params, const Share& share, Turns turns,
                                int warp) {
  const DeltaParams& layer = params.layer;
  ScannerMemory& memory = scanner_memory();
  OutputTile<T> tile(layer, share.head, warp);
  PipelineState ring(kScannerSlots, turns.first, turns.stride);
  const bool silu = layer.z.data != nullptr && !layer.sigmoid_gate;
  for_each_sequence(params, share, turns, [&](Chunk chunk) {
    const auto take_chunk = [&]<Pace kPace>(bool with_silu) {
      PipelineBarriers(memory.scanned).wait(ring);
      acquire_shared_memory();
      tile.template finish<kPace>(
          layer, chunk, tile.load_outputs(memory.slots[ring.slot()], share.scanners), with_silu);
      __syncwarp();
      RemoteMbarrier(PipelineBarriers(memory.stored)[ring.slot()],
                     lane_index() & (share.scanners - 1))
          .arrive_if(lane_index() < share.scanners);
      ring.advance();
      chunk = chunk.next();
    };
    do {
      tile.template load_gates<Pace::kAny>(layer, chunk);
#pragma unroll
      for (const bool with_silu : {false, true}) {
        if (with_silu != silu || !tile.can_be_steady(layer)) continue;
        while (chunk.next().is_whole()) take_chunk.template operator()<Pace::kSteady>(with_silu);
      }
      take_chunk.template operator()<Pace::kAny>(silu);
    } while (chunk.exists());
  });
}

}  // namespace onepass
