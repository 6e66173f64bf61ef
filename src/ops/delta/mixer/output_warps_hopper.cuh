// The mixer's last stage: the output's norm and gate, from shared to global memory.
//
// A warp takes a run of tokens, with 16 lanes to each. Where two scanners share the values, half of
// those lanes read the other's shared memory.
#pragma once

#include <array>

#include "ops/delta/mixer/pipeline_hopper.cuh"

namespace onepass {

template <typename T>
class OutputTile {
 public:
  static constexpr int kLanesPerRow = kDeltaHeadSize / kVectorSize;
  static constexpr int kRows = kRunTokens * kLanesPerRow / kWarpSize;  // Of a lane.
  static constexpr int kBatch = kRows / 2;  // Computed at a time, which keeps the code small.

  using Gates = std::array<Vector<T>, kRows>;
  using Batch = std::array<Vector<T>, kBatch>;

  __device__ OutputTile(const DeltaParams& layer, int head, int run)
      : z_(layer.z.at<const T>(0, head) + channel(), layer.z.strides[0], sizeof(Vector<T>)),
        out_(layer.out.at<T>(0, head) + channel(), layer.out.strides[0], sizeof(Vector<T>)),
        first_row_(run * kRunTokens + lane_index() / kLanesPerRow * kRows) {
    if (layer.norm_weight) weight_ = load_reals<T, false>(std::array{layer.norm_weight.from(channel())})[0];
  }

  [[nodiscard]] __device__ Gates load_gates(const DeltaParams& layer, const Chunk& chunk) const {
    Gates gates;
    if (z_.plain() && chunk.tokens_from(0) >= kChunkTokens) [[likely]] {
      const T* row = z_.plain_at(chunk.token(first_row_));
#pragma unroll
      for (int i = 0; i < kRows; ++i) gates[i] = stream_vector(i == 0 ? row : z_.after(row, i));
      prefetch_to_l2(z_.plain_at(chunk.later_token(layer, first_row_ + lane_index() % kRows)));
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) gates[i] = load_vector<false>(z_.at(chunk.nearest_token(first_row_ + i)));
    }
    return gates;
  }

  // The lane's rows from its `first` on.
  [[nodiscard]] __device__ Batch load_outputs(const ScannerMemory::Slot& slot, int scanners, int first) const {
    const int holder = channel() / kPanelChannels & (scanners - 1);
    const SharedAddress start =
        shared_address(&slot.values) + swizzled_offset<kChunkTokens>(first_row_ + first, channel());
    Batch rows;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      rows[i] = ClusterAddress((start ^ i * 16) + i * 128, holder).template load_vector<T>();
    return rows;
  }

  // Uses up the first of `gates`, and moves the others to the front.
  __device__ void normalize_and_gate(const DeltaParams& layer, Batch& rows, Gates& gates) const {
    std::array<Floats, kBatch> values;
    std::array<Floats, kBatch> scales;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      values[i] = unpack(rows[i]);
      const float inverse_rms =
          layer.norm.inverse_rms(sum_lanes<kLanesPerRow>(sum_of_squares(values[i])));
      const Floats z = unpack(gates[i]);
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c) values[i][c] *= inverse_rms * (weight_[c] * sigmoid_approx(z[c]));
      scales[i] = z;
      gates[i] = gates[kBatch + i];
    }
    if (!layer.sigmoid_gate && layer.z.data != nullptr) {
      __syncwarp();  // Keeps this a branch.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c) values[i][c] *= scales[i][c];
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = pack<T>(values[i]);
  }

  __device__ void store(const Batch& rows, const Chunk& chunk, int first) const {
    const int count = chunk.tokens_from(first_row_ + first);
    const int token = chunk.token(first_row_ + first);
    if (out_.plain()) [[likely]] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) store_vector(out_.plain_at(token + i), rows[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) store_vector<false>(out_.at(token + i), rows[i]);
      }
    }
  }

  // Gates whose sigmoid is exactly 1.
  __device__ static Gates open_gates() {
    Gates gates;
#pragma unroll
    for (Vector<T>& row : gates) {
#pragma unroll
      for (uint32_t& word : row.words) word = pack_pair<T>(INFINITY, INFINITY);
    }
    return gates;
  }

 private:
  __device__ static int channel() { return lane_index() % kLanesPerRow * kVectorSize; }

  TokenRows<const T> z_;
  TokenRows<T> out_;
  int first_row_;
  Floats weight_{};
};

template <typename T>
__device__ void run_output_warp(const DeltaMixerParams& params, const Share& share, int scanner,
                                int run) {
  using Tile = OutputTile<T>;
  const DeltaParams& layer = params.layer;
  ScannerMemory& memory = scanner_memory();
  const Tile tile(layer, share.head, run);
  RingCursor ring(kScannerSlots, scanner, share.scanners);
  auto gates = Tile::open_gates();
  for_each_sequence(params, share, {scanner, share.scanners}, [&](Chunk chunk) {
    for (; chunk.exists(); chunk = chunk.next(), ring.advance()) {
      if (layer.z.data != nullptr) gates = tile.load_gates(layer, chunk);
      RingBarriers(memory.scanned).wait(ring);
      acquire_shared_memory();
#pragma unroll 1
      for (int first = 0; first < Tile::kRows; first += Tile::kBatch) {
        auto rows = tile.load_outputs(memory.slots[ring.slot()], share.scanners, first);
        if (layer.norm_weight) tile.normalize_and_gate(layer, rows, gates);
        tile.store(rows, chunk, first);
      }
      __syncwarp();
      RemoteBarrier(RingBarriers(memory.stored)[ring.slot()], lane_index() & (share.scanners - 1))
          .arrive_if(lane_index() < share.scanners);
    }
  });
}

}  // namespace onepass
