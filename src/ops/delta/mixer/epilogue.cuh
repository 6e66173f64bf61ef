// The mixer's epilogue, which applies the output's norm and gate.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "device/cluster.cuh"
#include "device/float_array.cuh"
#include "ops/delta/mixer/operands.cuh"

namespace onepass {

__device__ inline bool gates_by_silu(const DeltaParams& layer) {
  return layer.z.data != nullptr && !layer.sigmoid_gate;
}

// Four warps divide a chunk. A lane takes two tokens, a run apart, and of each one vector from
// either panel. A `Slot` has the `values` and `output_units` of a RecurrenceSlot. Where two
// recurrence blocks of a cluster divide the values, each panel is in the shared memory of the block
// of its rank.
template <typename T>
class EpilogueTile {
 public:
  static constexpr int kLanesPerRow = kPanelChannels / kVectorSize;
  static constexpr int kRows = 2;

  using Row = std::array<uint4, kPanels>;

  // An absent norm has weights of 1, and absent gates a sigmoid of exactly 1.
  __device__ EpilogueTile(const DeltaParams& layer, int head, int warp)
      : z_(layer.z.at<const T>(0, head), layer.z.strides[0], channel()),
        out_(layer.out.at<T>(0, head), layer.out.strides[0], channel()),
        first_row_(warp / 2 * kSubchunkTokens + warp % 2 * kRunTokens / 2 +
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

  [[nodiscard]] __device__ bool allows_fast_path(const DeltaParams& layer) const {
    return layer.z.data != nullptr && z_.aligned() && out_.aligned();
  }

  template <Path kPath>
  __device__ void load_gates(const DeltaParams& layer, const Chunk& chunk) {
    if (kPath == Path::kGeneral && layer.z.data == nullptr) [[unlikely]] {
      const uint32_t open = pack_pair<T>(INFINITY, INFINITY);
      const uint4 vector{open, open, open, open};
      gates_ = {{{vector, vector}, {vector, vector}}};
      return;
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      gates_[panel] =
          z_.template load<kPath, kRows, kRunTokens>(chunk, first_row_, panel * kPanelBytes);
    z_.prefetch(chunk.later_token(layer, first_row_ + lane_index() % kRows * kRunTokens),
                late_lane_index() / kRows % kPanels * kPanelBytes);
  }

  // The fast path, which also issues the loads of the next chunk's gates.
  template <typename Slot>
  __device__ void finish_whole(const DeltaParams& layer, const Chunk& chunk, const Slot& slot,
                               int recurrence_blocks, bool silu) {
    const Row units = load_units(slot, recurrence_blocks);
    std::array<Row, kRows> outputs;
#pragma unroll
    for (int row = 0; row < kRows; ++row) outputs[row] = load_output(slot, recurrence_blocks, row);
    std::array<Results, kRows> results;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      results[row] = norm_and_gate<Path::kFast>(layer, outputs[row], units, row, silu);
    load_gates<Path::kFast>(layer, chunk.next());  // No load passes a store.
#pragma unroll
    for (int row = 0; row < kRows; ++row) store<Path::kFast>(results[row], chunk, row);
  }

  // The general path.
  template <typename Slot>
  __device__ void finish_any(const DeltaParams& layer, const Chunk& chunk, const Slot& slot,
                             int recurrence_blocks, bool silu) {
    const Row units = load_units(slot, recurrence_blocks);
#pragma unroll 1
    for (int row = 0; row < kRows; ++row) {
      const Row output = load_output(slot, recurrence_blocks, row);
      store<Path::kGeneral>(norm_and_gate<Path::kGeneral>(layer, output, units, 0, silu), chunk,
                            row);
#pragma unroll
      for (auto& panel : gates_) panel[0] = panel[1];
    }
  }

 private:
  using Results = std::array<Vector<T>, kPanels>;

  static constexpr int kPanelBytes = kPanelChannels * sizeof(T);  // Of one row.

  __device__ static int channel() { return lane_index() % kLanesPerRow * kVectorSize; }

  template <typename Slot>
  [[nodiscard]] __device__ Row load_output(const Slot& slot, int recurrence_blocks, int row) const {
    const SharedAddress start =
        shared_address(&slot.values) + swizzled_offset<kChunkTokens>(first_row_, channel());
    Row output;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      output[panel] = ClusterAddress(start, panel * (recurrence_blocks - 1))
                          .load_words(panel * sizeof(Panel) + row * kRunTokens * 128);
    }
    return output;
  }

  // Only float16 has them; see operands.cuh.
  template <typename Slot>
  __device__ static Row load_units(const Slot& slot, int recurrence_blocks) {
    Row units{};
#pragma unroll
    for (int panel = 0; kIsScaled<T> && panel < kPanels; ++panel) {
      units[panel] = ClusterAddress(shared_address(&slot.output_units[channel()]),
                                    panel * (recurrence_blocks - 1))
                         .load_words(panel * kPanelBytes);
    }
    return units;
  }

  template <Path kPath>
  [[nodiscard]] __device__ Results norm_and_gate(const DeltaParams& layer, const Row& output,
                                                 const Row& units, int gate_row, bool silu) const {
    std::array<Floats, kPanels> values;
    float squares = 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      values[panel] = unpack(to_vector<T>(output[panel]));
      if constexpr (kIsScaled<T>) {
        const Floats factors = unpack(to_vector<BFloat16>(units[panel]));
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c) values[panel][c] *= factors[c];
      }
      squares = sum_of_squares(values[panel], squares);
    }
    const float inverse_rms = layer.norm.inverse_rms(sum_lanes<kLanesPerRow>(squares));
    const float factor = kPath == Path::kFast || layer.norm_weight ? inverse_rms : 1.0F;
    Results results;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const Floats z = unpack(to_vector<T>(gates_[panel][gate_row]));
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c) {
        const float gate = weighted_[panel][c].of_exponent(z[c] * -kLog2E);
        values[panel][c] *= factor * (silu ? z[c] * gate : gate);
      }
      results[panel] = pack<T>(values[panel]);
    }
    return results;
  }

  template <Path kPath>
  __device__ void store(const Results& results, const Chunk& chunk, int row) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      out_.template store<kPath>(results[panel], chunk, first_row_ + row * kRunTokens,
                                 panel * kPanelBytes);
    }
  }

  TokenRows<const T, uint4> z_;
  TokenRows<T, uint4> out_;
  int first_row_;
  std::array<std::array<ScaledSigmoid, kVectorSize>, kPanels> weighted_;
  std::array<std::array<uint4, kRows>, kPanels> gates_;
};

}  // namespace onepass
