// The first half of delta_mixer: a block makes the ChunkFactors of one chunk and head.
//
// The products between a chunk's tokens need exp(G_i - G_j) as one factor for each side, and over
// 64 tokens those would overflow. So each 16 tokens, one warp's, are scaled about their own middle,
// and powers of two, which are exact, carry the products from one such block to another. Decays are
// in base 2 throughout. A thread takes 8 channels of 8 tokens.
//
// The loops over tokens stay rolled, with their data in the thread's own places in shared memory.
// Unrolled, the kernel outgrows the instruction cache and runs at the speed of fetching itself.
#include <array>

#include "device/async_copy.cuh"
#include "device/dependent_launch_hopper.cuh"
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

// Decays wait in shared memory as float16, times this, which keeps the weakest out of the
// denormals.
constexpr float kDecayScale = 1024;

using Panel = ChunkFactors::Panel;
using Matrix = std::array<Panel, 2>;
using ChannelFloats = std::array<float, kDeltaHeadSize>;
using ChannelHalves = std::array<BFloat16, kDeltaHeadSize>;

// With `middle` and `start` the integers nearest to G at a block's middle and just before it.
struct Shared {
  Matrix queries;                         // scale * q * 2^(G - middle); at first, q itself.
  Matrix keys;                            // k * 2^(G - middle); at first, k itself.
  Matrix inverse_keys;                    // k * 2^(middle - G); at first v, and then the decays.
  std::array<ChannelFloats, kRuns> runs;  // Each run's total; then G - middle just before it.
  ChannelFloats total;                    // G_end
  std::array<std::array<Float16, kDeltaHeadSize>, kBlocks> middle;  // Exact, being below 2048.
  std::array<ChannelHalves, kBlocks - 1> own_scales;
  std::array<ChannelHalves, kBlocks*(kBlocks - 1) / 2> earlier_scales;
  std::array<float, kChunkTokens> beta;

  // For all blocks but the first: 2^(middle - start), and 2^(start - an earlier block's middle).
  __device__ ChannelHalves& own(int block) { return own_scales[block - 1]; }
  __device__ ChannelHalves& earlier(int block, int other) {
    return earlier_scales[block * (block - 1) / 2 + other];
  }

  __device__ Matrix& of_stream(int stream) {
    return *reinterpret_cast<Matrix*>(reinterpret_cast<std::byte*>(this) + stream * sizeof(Matrix));
  }
};

constexpr int kResidentBlocks = 4;
static_assert(kResidentBlocks * (sizeof(Shared) + 1024) <= size_t{228} * 1024);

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
  return reinterpret_cast<T*>(matrix[0].data() +
                              swizzled_offset<kChunkTokens>(own_run() * kRun + i, own_channel()));
}

__device__ void add_decays(Floats& sums, const Vector<Float16>& stored) {
  const Floats decays = unpack(stored);
#pragma unroll
  for (int c = 0; c < kVectorSize; ++c) sums[c] = fmaf(decays[c], 1 / kDecayScale, sums[c]);
}

__device__ Chunk find_chunk(const DeltaMixerParams& params, int number, int head) {
  const int index =
      params.offsets.find_last([&](int i) { return params.first_chunk(i) <= number; });
  if (index < 0 || index == params.offsets.sequences) return {};
  const MixerSequence sequence = params.sequence(index);
  const int skipped = number - (sequence.start / kChunkTokens + index);
  if (sequence.is_padding() || skipped >= sequence.chunks()) return {};
  return {.sequence = sequence,
          .first_token = sequence.start + skipped * kChunkTokens,
          .tokens = min(sequence.length - skipped * kChunkTokens, kChunkTokens),
          .head = head};
}

// Starts copying the thread's q, k and v to shared memory, a group of copies each, and its gates to
// L2.
template <typename T, bool kAligned>
__device__ void fetch_inputs(Shared& shared, const DeltaParams& layer, const Chunk& chunk) {
  const int first = own_run() * kRun;
#pragma unroll 1
  for (int stream = 0; stream < kStreams; ++stream) {
    const Strided& input = layer.inputs[stream];
    const T* source =
        input.at<const T>(chunk.first_token + first, layer.head_of(stream, chunk.head)) +
        own_channel();
#pragma unroll
    for (int i = 0; i < kRun; ++i, source += input.strides[0]) {
      const SharedAddress place = shared_address(own_vector<T>(shared.of_stream(stream), i));
      const bool exists = first + i < chunk.tokens;
      if constexpr (kAligned) {
        copy_async(place, source, exists);
      } else {
        store_shared(place, exists ? load_vector<false>(source) : Vector<T>{});
      }
    }
    commit_copies();
  }
  const Reals gates =
      layer.gate.at(chunk.first_token + min(thread_index() / 2, chunk.tokens - 1), chunk.head);
  prefetch_to_l2(
      gates.from(layer.scalar_gate ? 0 : thread_index() % 2 * (kDeltaHeadSize / 2)).data);
}

// The convolution, ready for the thread's first token.
template <typename T, bool kAligned>
__device__ void open_window(ConvWindow<T>& window, const DeltaParams& layer, const Chunk& chunk,
                            int stream) {
  const int first = chunk.first_token + own_run() * kRun;
  const int channel = layer.first_conv_channel(stream, chunk.head) + own_channel();
  std::array<Vector<T>, kHistoryLength> preceding{};
  if (first == chunk.sequence.start && chunk.sequence.has_history) [[unlikely]] {
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i) {
      preceding[i] =
          gather_vector(layer.conv_states.at<const T>(chunk.sequence.conv_slot, channel, i),
                        layer.conv_states.strides[1]);
    }
  } else if (first > chunk.sequence.start && own_run() * kRun < chunk.tokens) {
    const Strided& input = layer.inputs[stream];
    const T* source = input.at<const T>(first - kHistoryLength, layer.head_of(stream, chunk.head)) +
                      own_channel();
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i)
      preceding[i] = load_vector<kAligned>(source + i * input.strides[0]);
  }
  window.template load_weights<kAligned>(layer.conv_weight, layer.conv_bias, channel);
#pragma unroll
  for (const Vector<T>& input : preceding) window.push(unpack(input));
}

// Convolves and normalises the thread's q or k in place, or its v on the way to the scan.
template <typename T, bool kAligned>
__device__ void prepare_stream(Shared& shared, ChunkFactors& factors, const DeltaParams& layer,
                               const Chunk& chunk, int stream) {
  constexpr int kBatch = 2;
  ConvWindow<T> window;
  if (layer.conv_weight) open_window<T, kAligned>(window, layer, chunk, stream);
  wait_for_copies<kStreams - 1>();
  commit_copies();  // So that the same wait serves the next stream.

#pragma unroll 1
  for (int first = 0; first < kRun; first += kBatch) {
    std::array<Vector<T>, kBatch> vectors;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      vectors[i] = load_vector(own_vector<T>(shared.of_stream(stream), first + i));
    if (layer.conv_weight) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Floats values = window.convolve(unpack(vectors[i]));
        apply_silu(values);
        // Past the end, part of a window could overflow where no whole one does.
        vectors[i] = own_run() * kRun + first + i < chunk.tokens ? pack<T>(values) : Vector<T>{};
      }
    }
    if (stream == kValue) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        store_vector(own_vector<T>(factors.reads.values, first + i), vectors[i]);
    } else if (layer.normalize) {
#pragma unroll
      for (Vector<T>& vector : vectors) vector = l2_normalize_head(vector);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      store_shared(shared_address(own_vector<T>(shared.of_stream(stream), first + i)), vectors[i]);
  }
}

// Leaves the thread's log decays in shared memory, with their total. Past the end, nothing decays.
template <typename T, bool kAligned>
__device__ void prepare_decays(Shared& shared, const DeltaParams& layer, const Chunk& chunk) {
  const auto load = [&](Reals row) {
    RealVector<T, kAligned> vector;
    if (layer.scalar_gate) {
      vector.load_repeated(row);
    } else {
      vector.load(row.from(own_channel()));
    }
    return vector;
  };
  const auto load_gate = [&](int i) {
    return load(
        layer.gate.at(chunk.first_token + min(own_run() * kRun + i, chunk.tokens - 1), chunk.head));
  };
  RealVector<T, kAligned> next = load_gate(0);
  Floats bias{};
  if (layer.dt_bias) {
    bias = load(layer.dt_bias.from(layer.scalar_gate ? chunk.head : chunk.head * kDeltaHeadSize))
               .unpack(layer.dt_bias.dtype);
  }
  const float rate = layer.decay_rate(chunk.head);

  Floats total{};
#pragma unroll 1
  for (int i = 0; i < kRun; ++i) {
    Floats decays = next.unpack(layer.gate.first.dtype);
    next = load_gate(min(i + 1, kRun - 1));
    const auto activate = [&]<DecayForm kForm>() {
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c)
        decays[c] = log_decay<kForm>(decays[c] + bias[c], rate, layer.lower_bound);
    };
    if (layer.decay_form == DecayForm::kBounded)
      activate.template operator()<DecayForm::kBounded>();
    if (layer.decay_form == DecayForm::kSoftplus)
      activate.template operator()<DecayForm::kSoftplus>();
    const float factor = own_run() * kRun + i < chunk.tokens ? kLog2E * kDecayScale : 0.0F;
#pragma unroll
    for (float& decay : decays) decay = max_or_nan(decay, kStrongestDecay / kLog2E) * factor;

    const Vector<Float16> stored = pack<Float16>(decays);
    store_shared(shared_address(own_vector<Float16>(shared.inverse_keys, i)), stored);
    add_decays(total, stored);
  }
#pragma unroll
  for (int c = 0; c < kVectorSize; ++c) shared.runs[own_run()][own_channel() + c] = total[c];
}

// From the runs' totals, fills in all of Shared's scales. A thread takes a channel.
__device__ void make_scales(Shared& shared, ChunkFactors& factors) {
  const int channel = thread_index();
  std::array<float, kRuns + 1> before{};  // G just before each run.
#pragma unroll
  for (int run = 0; run < kRuns; ++run) before[run + 1] = before[run] + shared.runs[run][channel];
  shared.total[channel] = before[kRuns];
  factors.reads.decay[ChunkFactors::decay_place(channel)] = exp2_approx(before[kRuns]);

  std::array<float, kBlocks> middle;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int run = 2 * block;
    const float start = rintf(before[run]);
    middle[block] = rintf(before[run + 1]);
    shared.runs[run][channel] = before[run] - middle[block];
    shared.runs[run + 1][channel] = before[run + 1] - middle[block];
    shared.middle[block][channel] = from_float<Float16>(middle[block]);
    if (block > 0)
      shared.own(block)[channel] = from_float<BFloat16>(exp2_approx(middle[block] - start));
#pragma unroll
    for (int other = 0; other < block; ++other) {
      shared.earlier(block, other)[channel] =
          from_float<BFloat16>(exp2_approx(start - middle[other]));
    }
  }
}

// Turns the thread's q and k into their decayed forms, for this block and for the scan.
template <typename T>
__device__ void apply_decays(Shared& shared, ChunkFactors& factors, float scale) {
  const auto own_floats = [](const auto& row) { return unpack(load_vector(&row[own_channel()])); };
  Floats exponents = own_floats(shared.runs[own_run()]);
  Floats to_start = own_floats(shared.middle[warp_index()]);
  Floats to_end = own_floats(shared.total);
#pragma unroll
  for (int c = 0; c < kVectorSize; ++c) {
    to_end[c] = exp2_approx(to_end[c] - to_start[c]);
    to_start[c] = exp2_approx(to_start[c]);
  }
#pragma unroll 1
  for (int i = 0; i < kRun; ++i) {
    add_decays(exponents, load_vector(own_vector<Float16>(shared.inverse_keys, i)));
    Floats query = unpack(load_vector(own_vector<T>(shared.queries, i)));
    Floats key = unpack(load_vector(own_vector<T>(shared.keys, i)));
    Floats inverse_key;
#pragma unroll
    for (int c = 0; c < kVectorSize; ++c) {
      const float decay = exp2_approx(exponents[c]);
      inverse_key[c] = key[c] * exp2_approx(-exponents[c]);
      key[c] *= decay;
      query[c] *= scale * decay;
    }
    const auto store = [&](Floats values, const Floats& factor, float sign, Matrix& here,
                           Matrix& for_scan) {
      store_shared(shared_address(own_vector<BFloat16>(here, i)), pack<BFloat16>(values));
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c) values[c] *= sign * factor[c];
      store_vector(own_vector<BFloat16>(for_scan, i), pack<BFloat16>(values));
    };
    store(query, to_start, 1, shared.queries, factors.reads.queries);
    store(key, to_start, -1, shared.keys, factors.reads.keys);
    store(inverse_key, to_end, 1, shared.inverse_keys, factors.writes.keys);
  }
}

// The decayed dot products of the warp's keys and queries with the keys of its own and earlier
// blocks.
struct Products {
  BlockRow keys;
  BlockRow queries;
};

__device__ Products multiply_tokens(Shared& shared, int block) {
  Products products{};
#pragma unroll 1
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
          keys[i] = multiply_pair<BFloat16>(keys[i], pair_of(shared.own(block), i / 2));
          queries[i] = multiply_pair<BFloat16>(queries[i], pair_of(shared.own(block), i / 2));
        }
        if (distance > 0)
          theirs[i] =
              multiply_pair<BFloat16>(theirs[i], pair_of(shared.earlier(block, other), i % 2));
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

// Stores the warp's rows of a lower triangular matrix, by way of its own rows of `staging`. The
// blocks beyond its reach are zero, and wrap around to the right of the diagonal.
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
  for_each_element(products.queries[0],
                   [](float& value, int row, int column) { value = column <= row ? value : 0; });
  for_each_element(products.keys[0],
                   [](float& value, int row, int column) { value = column < row ? value : 0; });
  store_rows(factors.writes.mix, shared.queries[0], products.queries, block);

#pragma unroll
  for (Block& each : products.keys) {
    for_each_element(
        each, [&](float& value, int row, int) { value *= shared.beta[block * kBlock + row]; });
  }
  // A warp is the only reader of its rows of the four panels of queries and keys, and is done.
  BlockRow solve =
      invert_unit_lower(products.keys, block, [&](int row, int distance) -> SharedBlock& {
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
__device__ void make_factors(const DeltaParams& layer, const Chunk& chunk, ChunkFactors& factors) {
  Shared& shared = *dynamic_shared<Shared>();

  fetch_inputs<T, kAligned>(shared, layer, chunk);
  const Reals beta =
      layer.beta.at(chunk.first_token + min(thread_index(), chunk.tokens - 1), chunk.head);
  prefetch_to_l2(beta.data);
#pragma unroll 1
  for (int stream = 0; stream < kStreams; ++stream) {
    prepare_stream<T, kAligned>(shared, factors, layer, chunk, stream);
  }
  StoredReal<T> raw_beta;
  raw_beta.load(beta);
  prepare_decays<T, kAligned>(shared, layer, chunk);
  // A token past the end writes nothing.
  if (thread_index() < kChunkTokens) {
    shared.beta[thread_index()] =
        thread_index() < chunk.tokens ? layer.write_strength(raw_beta.value(beta.dtype)) : 0;
  }
  __syncthreads();
  make_scales(shared, factors);
  __syncthreads();
  apply_decays<T>(shared, factors, layer.scale);
  __syncthreads();
  store_triangles(shared, factors);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    delta_factors(const __grid_constant__ DeltaMixerParams params,
                  const __grid_constant__ Slab slab, Divisor heads) {
  const auto [number, head] = heads.divide(block_index());
  const Chunk chunk = find_chunk(params, slab.first_chunk + number, head);
  if (chunk.tokens > 0) make_factors<T, kAligned>(params.layer, chunk, slab.factors[block_index()]);
  // This runs beside the previous slab's scan, and must not end first: the next scan follows both.
  if (blockIdx.x + 1 == gridDim.x) wait_for_previous_launch();
}

}  // namespace

void delta_factors_cuda(const DeltaMixerParams& params, const Slab& slab, bool aligned,
                        void* stream) {
  const int heads = params.layer.heads;
  const LaunchShape shape{.blocks = int64_t{slab.end_chunk - slab.first_chunk} * heads,
                          .threads = kThreads,
                          .shared_bytes = sizeof(Shared),
                          .overlaps_previous = slab.first_chunk > 0};
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    with_constant<false, true>(aligned, [&]<bool kAligned>() {
      launch<delta_factors<T, kAligned>>(shape, stream, params, slab, Divisor(heads));
    });
  });
}

}  // namespace onepass
