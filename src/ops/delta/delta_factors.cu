// The first half of delta_mixer: a block makes the ChunkFactors of one chunk and head.
//
// The products between a chunk's tokens need exp(G_i - G_j) as one factor for each side, and over 64
// tokens those would overflow. So each 16 tokens, one warp's, are scaled about their own middle, and
// powers of two, which are exact, carry the products from one such block to another. Decays are in
// base 2 throughout. A thread holds 8 channels of 8 tokens.
#include <array>

#include "device/launch.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/delta/chunk_solve.cuh"
#include "ops/delta/conv_window.cuh"
#include "ops/delta/delta_mixer.h"

namespace onepass {
namespace {

constexpr int kThreads = kBlocks * kWarpSize;
constexpr int kRun = 8;  // A thread's tokens.
constexpr int kRuns = kChunkTokens / kRun;

// 8 tokens at this decay span 2^112, which leaves float room for the keys themselves.
constexpr float kStrongestDecay = -14;

using Panel = ChunkFactors::Panel;
using Matrix = std::array<Panel, 2>;
using ChannelFloats = std::array<float, kDeltaHeadSize>;
using ChannelHalves = std::array<BFloat16, kDeltaHeadSize>;
using RunFloats = std::array<Floats, kRun>;

// With `middle` and `start` the integers nearest to G at a block's middle and just before it.
struct Shared {
  Matrix queries;       // scale * q * 2^(G - middle); at first, q itself.
  Matrix keys;          // k * 2^(G - middle); at first, k itself.
  Matrix inverse_keys;  // k * 2^(middle - G)
  std::array<ChannelFloats, kRuns> runs;        // Each run's total; then G - middle just before it.
  std::array<ChannelFloats, kBlocks> to_start;  // 2^middle
  std::array<ChannelFloats, kBlocks> to_end;    // 2^(G_end - middle)
  std::array<ChannelHalves, kBlocks> own;       // 2^(middle - start)
  std::array<std::array<ChannelHalves, kBlocks - 1>, kBlocks> earlier;  // 2^(start - its middle)
  std::array<float, kChunkTokens> beta;
};

struct Chunk {
  MixerSequence sequence;
  int first_token;  // In the batch.
  int tokens;       // Not above 0 for a number that no sequence uses.
  int head;
};

__device__ int own_run() { return thread_index() / kLanesPerHead; }
__device__ int own_channel() { return thread_index() % kLanesPerHead * kVectorSize; }

// The thread's vector of its `i`th token.
template <typename T>
__device__ T* own_vector(Matrix& matrix, int i) {
  return reinterpret_cast<T*>(matrix[0].data() + swizzled_offset<kChunkTokens>(own_run() * kRun + i, own_channel()));
}

__device__ Chunk find_chunk(const DeltaMixerParams& params, int number, int head) {
  const int index = params.offsets.find_last([&](int i) { return params.first_chunk(i) <= number; });
  if (index < 0 || index == params.offsets.sequences) return {};
  const MixerSequence sequence = params.sequence(index);
  const int skipped = number - (sequence.start / kChunkTokens + index);
  if (sequence.is_padding() || skipped >= sequence.chunks()) return {};
  return {.sequence = sequence,
          .first_token = sequence.start + skipped * kChunkTokens,
          .tokens = min(sequence.length - skipped * kChunkTokens, kChunkTokens),
          .head = head};
}

// The streams are read one after another, so all but the first are sent for in advance.
template <typename T>
__device__ void prefetch_inputs(const DeltaParams& layer, const Chunk& chunk) {
  const int token = chunk.first_token + min(thread_index() / 2, chunk.tokens - 1);
  const int channel = thread_index() % 2 * (kDeltaHeadSize / 2);
  prefetch_to_l2(layer.inputs[kKey].at<const T>(token, layer.head_of(kKey, chunk.head)) + channel);
  prefetch_to_l2(layer.inputs[kValue].at<const T>(token, chunk.head) + channel);
  prefetch_to_l2(layer.gate.at(token, chunk.head).from(layer.scalar_gate ? 0 : channel).data);
}

// The thread's tokens of q, k or v, convolved and normalised.
template <typename T, bool kAligned>
__device__ std::array<Vector<T>, kRun> prepare_stream(const DeltaParams& layer, const Chunk& chunk, int stream) {
  const int first = chunk.first_token + own_run() * kRun;
  const int end = chunk.first_token + chunk.tokens;
  const int64_t stride = layer.inputs[stream].strides[0];
  const T* source = layer.inputs[stream].at<const T>(first, layer.head_of(stream, chunk.head)) + own_channel();
  const auto load = [&](int i) {
    return first + i < end ? load_vector<kAligned>(source + i * stride) : Vector<T>{};
  };
  std::array<Vector<T>, kRun> vectors;
#pragma unroll
  for (int i = 0; i < kRun; ++i) vectors[i] = load(i);

  if (layer.conv_weight) {
    const int channel = layer.first_conv_channel(stream, chunk.head) + own_channel();
    std::array<Vector<T>, kHistoryLength> preceding{};
    if (first > chunk.sequence.start) {
#pragma unroll
      for (int i = 0; i < kHistoryLength; ++i) preceding[i] = load(i - kHistoryLength);
    } else if (chunk.sequence.has_history) {
#pragma unroll
      for (int i = 0; i < kHistoryLength; ++i) {
        preceding[i] = gather_vector(layer.conv_states.at<const T>(chunk.sequence.conv_slot, channel, i),
                                     layer.conv_states.strides[1]);
      }
    }
    ConvWindow<T> window;
    window.template load_weights<kAligned>(layer.conv_weight, layer.conv_bias, channel);
#pragma unroll
    for (const Vector<T>& input : preceding) window.push(unpack(input));
#pragma unroll
    for (Vector<T>& vector : vectors) {
      Floats values = window.convolve(unpack(vector));
      apply_silu(values);
      vector = pack<T>(values);
    }
  }
  if (layer.normalize && stream != kValue) {
#pragma unroll
    for (Vector<T>& vector : vectors) vector = l2_normalize_head(vector);
  }
  return vectors;
}

// The running sums of the log decay over the thread's own tokens. Past the end, nothing decays.
template <typename T, bool kAligned>
__device__ RunFloats sum_decays(const DeltaParams& layer, const Chunk& chunk) {
  const int live = chunk.tokens - own_run() * kRun;
  std::array<Reals, kRun> rows;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    rows[i] = layer.gate.at(chunk.first_token + min(own_run() * kRun + i, chunk.tokens - 1), chunk.head)
                  .from(layer.scalar_gate ? 0 : own_channel());
  }
  RunFloats sums;
  Floats bias{};
  if (layer.scalar_gate) {
    std::array<StoredReal<T>, kRun> gates;
#pragma unroll
    for (int i = 0; i < kRun; ++i) gates[i].load(rows[i]);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = splat(gates[i].value(layer.gate.first.dtype));
    bias = splat(layer.decay_bias(chunk.head, 0));
  } else {
    sums = load_reals<T, kAligned>(rows);
    if (layer.dt_bias) {
      bias = load_reals<T, kAligned>(std::array{layer.dt_bias.from(chunk.head * kDeltaHeadSize + own_channel())})[0];
    }
  }

  const float rate = layer.decay_rate(chunk.head);
  const auto accumulate = [&]<DecayForm kForm>() {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float to_base_two = i < live ? kLog2E : 0.0F;
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c) {
        const float decay = log_decay<kForm>(sums[i][c] + bias[c], rate, layer.lower_bound);
        sums[i][c] = fmaf(max_or_nan(decay, kStrongestDecay / kLog2E), to_base_two, i > 0 ? sums[i - 1][c] : 0.0F);
      }
    }
  };
  if (layer.decay_form == DecayForm::kBounded) {
    accumulate.template operator()<DecayForm::kBounded>();
  } else if (layer.decay_form == DecayForm::kSoftplus) {
    accumulate.template operator()<DecayForm::kSoftplus>();
  } else {
    accumulate.template operator()<DecayForm::kActivated>();
  }
  return sums;
}

// From the runs' totals, fills in all of Shared's scales. A thread takes a channel.
__device__ void make_scales(Shared& shared, ChunkFactors& factors) {
  const int channel = thread_index();
  std::array<float, kRuns + 1> before{};  // G just before each run.
#pragma unroll
  for (int run = 0; run < kRuns; ++run) before[run + 1] = before[run] + shared.runs[run][channel];
  factors.writes.decay[channel] = exp2_approx(before[kRuns]);

  std::array<float, kBlocks> middle;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int run = 2 * block;
    const float start = rintf(before[run]);
    middle[block] = rintf(before[run + 1]);
    shared.runs[run][channel] = before[run] - middle[block];
    shared.runs[run + 1][channel] = before[run + 1] - middle[block];
    shared.to_start[block][channel] = exp2_approx(middle[block]);
    shared.to_end[block][channel] = exp2_approx(before[kRuns] - middle[block]);
    shared.own[block][channel] = from_float<BFloat16>(exp2_approx(middle[block] - start));
#pragma unroll
    for (int other = 0; other < block; ++other) {
      shared.earlier[block][other][channel] = from_float<BFloat16>(exp2_approx(start - middle[other]));
    }
  }
}

// Turns the thread's q and k into their decayed forms, for this block and for the scan.
template <typename T>
__device__ void apply_decays(Shared& shared, ChunkFactors& factors, const RunFloats& sums, float scale) {
  const auto own_floats = [](const ChannelFloats& row) { return unpack(load_vector(&row[own_channel()])); };
  const Floats before = own_floats(shared.runs[own_run()]);
  const Floats to_start = own_floats(shared.to_start[warp_index()]);
  const Floats to_end = own_floats(shared.to_end[warp_index()]);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    Floats query = unpack(load_vector(own_vector<T>(shared.queries, i)));
    Floats key = unpack(load_vector(own_vector<T>(shared.keys, i)));
    Floats inverse_key;
#pragma unroll
    for (int c = 0; c < kVectorSize; ++c) {
      const float exponent = before[c] + sums[i][c];
      const float decay = exp2_approx(exponent);
      inverse_key[c] = key[c] * exp2_approx(-exponent);
      key[c] *= decay;
      query[c] *= scale * decay;
    }
    const auto store = [&](Floats values, const Floats& factor, Matrix& here, Matrix& for_scan) {
      store_shared(shared_address(own_vector<BFloat16>(here, i)), pack<BFloat16>(values));
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c) values[c] *= factor[c];
      store_vector(own_vector<BFloat16>(for_scan, i), pack<BFloat16>(values));
    };
    store(query, to_start, shared.queries, factors.reads.queries);
    store(key, to_start, shared.keys, factors.reads.keys);
    store(inverse_key, to_end, shared.inverse_keys, factors.writes.keys);
  }
}

// The decayed dot products of the warp's keys and queries with the keys of its own and earlier blocks.
struct Products {
  BlockRow keys;
  BlockRow queries;
};

__device__ Products multiply_tokens(const Shared& shared, int block) {
  Products products{};
#pragma unroll
  for (int channel = 0; channel < kDeltaHeadSize; channel += 16) {
    const uint32_t own_rows = blocks_down<kChunkTokens>(block * kBlock, channel);
    FragmentA keys = load_fragment_a(shared_address(&shared.keys) + own_rows);
    FragmentA queries = load_fragment_a(shared_address(&shared.queries) + own_rows);
    // The scales of the lane's two channels in the left or right half of this step.
    const auto pair_of = [&](const ChannelHalves& scales, int half) {
      return *reinterpret_cast<const uint32_t*>(&scales[channel + half * 8 + lane_index() % 4 * 2]);
    };

#pragma unroll
    for (int distance = 0; distance < kBlocks; ++distance) {
      if (distance > block) break;
      const int other = block - distance;
      FragmentA theirs = load_fragment_a(shared_address(&shared.inverse_keys) +
                                         blocks_across<kChunkTokens>(other * kBlock, channel));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (distance == 1) {
          keys[i] = multiply_pair<BFloat16>(keys[i], pair_of(shared.own[block], i / 2));
          queries[i] = multiply_pair<BFloat16>(queries[i], pair_of(shared.own[block], i / 2));
        }
        if (distance > 0) theirs[i] = multiply_pair<BFloat16>(theirs[i], pair_of(shared.earlier[block][other], i % 2));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const FragmentB columns{theirs[2 * half], theirs[2 * half + 1]};
        mma<BFloat16>(products.keys[distance][half], keys, columns);
        mma<BFloat16>(products.queries[distance][half], queries, columns);
      }
    }
  }
  return products;
}

// Stores the warp's rows of a lower triangular matrix, by way of its own rows of `staging`. The blocks
// beyond its reach are zero, and wrap around to the right of the diagonal.
__device__ void store_rows(Panel& destination, Panel& staging, const BlockRow& blocks, int block) {
  __syncwarp();
#pragma unroll
  for (int distance = 0; distance < kBlocks; ++distance) {
    const int column = ((block - distance) & (kBlocks - 1)) * kBlock;
    store_fragment_a(shared_address(&staging) + blocks_down<kChunkTokens>(block * kBlock, column),
                     to_fragment_a<BFloat16>(blocks[distance][0], blocks[distance][1]));
  }
  __syncwarp();
  constexpr int kVectors = kBlock * kChunkTokens / kVectorSize;
#pragma unroll
  for (int i = 0; i < kVectors; i += kWarpSize) {
    const int element = (block * kVectors + i + lane_index()) * kVectorSize;
    store_vector(reinterpret_cast<BFloat16*>(&destination) + element,
                 load_vector(reinterpret_cast<const BFloat16*>(&staging) + element));
  }
  __syncwarp();
}

__device__ void store_triangles(Shared& shared, ChunkFactors& factors) {
  const int block = uniform_warp_index();
  Products products = multiply_tokens(shared, block);

  // Above the diagonal the products may have overflowed, so they are replaced, not multiplied by 0.
  for_each_element(products.queries[0], [](float& value, int row, int column) { value = column <= row ? value : 0; });
  for_each_element(products.keys[0], [](float& value, int row, int column) { value = column < row ? value : 0; });
  store_rows(factors.writes.mix, shared.queries[0], products.queries, block);

#pragma unroll
  for (Block& each : products.keys) {
    for_each_element(each, [&](float& value, int row, int) { value *= shared.beta[block * kBlock + row]; });
  }
  // A warp is the only reader of its rows of the four panels of queries and keys, and is done.
  BlockRow solve = invert_unit_lower(products.keys, block, [&](int row, int distance) -> SharedBlock& {
    Panel& panel = (distance < 2 ? shared.queries : shared.keys)[distance % 2];
    return *reinterpret_cast<SharedBlock*>(&panel[size_t{128} * kBlock * row]);
  });
#pragma unroll
  for (int distance = 0; distance < kBlocks; ++distance) {
    if (distance > block) break;
    for_each_element(solve[distance], [&](float& value, int, int column) {
      value *= shared.beta[(block - distance) * kBlock + column];
    });
  }
  store_rows(factors.writes.solve, shared.inverse_keys[0], solve, block);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 3)
    delta_factors(const __grid_constant__ DeltaMixerParams params, const __grid_constant__ Slab slab, Divisor heads) {
  const DeltaParams& layer = params.layer;
  const auto [number, head] = heads.divide(block_index());
  const Chunk chunk = find_chunk(params, slab.first_chunk + number, head);
  if (chunk.tokens <= 0) return;
  Shared& shared = *dynamic_shared<Shared>();
  ChunkFactors& factors = slab.factors[block_index()];

  prefetch_inputs<T>(layer, chunk);
  StoredReal<T> beta;
  if (thread_index() < chunk.tokens) beta.load(layer.beta.at(chunk.first_token + thread_index(), head));
#pragma unroll 1
  for (int stream = 0; stream < kStreams; ++stream) {
    const auto vectors = prepare_stream<T, kAligned>(layer, chunk, stream);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (stream == kValue) {
        store_vector(own_vector<T>(factors.reads.values, i), vectors[i]);
      } else {
        store_shared(shared_address(own_vector<T>(stream == kQuery ? shared.queries : shared.keys, i)), vectors[i]);
      }
    }
  }
  // A token past the end writes nothing, whatever its key and value.
  if (thread_index() < kChunkTokens) {
    const float strength = layer.write_strength(beta.value(layer.beta.first.dtype));
    shared.beta[thread_index()] = thread_index() < chunk.tokens ? strength : 0;
  }

  const RunFloats sums = sum_decays<T, kAligned>(layer, chunk);
#pragma unroll
  for (int c = 0; c < kVectorSize; ++c) shared.runs[own_run()][own_channel() + c] = sums[kRun - 1][c];
  __syncthreads();
  make_scales(shared, factors);
  __syncthreads();
  apply_decays<T>(shared, factors, sums, layer.scale);
  __syncthreads();
  store_triangles(shared, factors);
}

}  // namespace

void delta_factors_cuda(const DeltaMixerParams& params, const Slab& slab, bool aligned, void* stream) {
  const int heads = params.layer.heads;
  const LaunchShape shape{.blocks = int64_t{slab.end_chunk - slab.first_chunk} * heads,
                          .threads = kThreads,
                          .shared_bytes = sizeof(Shared)};
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    with_constant<false, true>(aligned, [&]<bool kAligned>() {
      launch<delta_factors<T, kAligned>>(shape, stream, params, slab, Divisor(heads));
    });
  });
}

}  // namespace onepass
