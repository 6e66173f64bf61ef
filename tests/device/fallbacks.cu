// Compares one instruction wrapper with the CPU's definition, on every input. Each of them has a
// fallback, so the target that this is compiled for decides what is tested.
//
// A check maps a row and a column, of 16 bits each, to a word. Billions of words would take long to
// copy, so each side sums a row's, with a weight for each column.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <map>
#include <string_view>
#include <vector>

#include "device/cluster.cuh"
#include "device/mma_e4m3.cuh"
#include "device/mma_results.cuh"
#include "device/pairs.cuh"
#include "math/elementary.h"

namespace onepass {
namespace {

constexpr uint32_t kColumns = 1 << 16;
constexpr int kThreads = 256;

ONEPASS_INLINE uint32_t join(uint32_t first, uint32_t second) { return first | second << 16; }

template <typename T>
ONEPASS_INLINE float value_of(uint32_t bits) {
  return to_float(T{static_cast<uint16_t>(bits)});
}

// The wrappers promise nothing of a NaN's sign or payload.
template <typename T>
ONEPASS_INLINE uint32_t canonical(uint32_t pair) {
  const auto half = [](uint32_t bits) { return std::isnan(value_of<T>(bits)) ? 0x7FFF : bits; };
  return join(half(pair & 0xFFFF), half(pair >> 16));
}

ONEPASS_INLINE uint32_t canonical(float value) {
  return std::isnan(value) ? 0x7FFFFFFF : bits_of(value);
}

// The row is two codes, which are converted in the low bytes and in the high ones. The columns vary
// the other two bytes, and which two are looked at.
struct DequantizeE4m3 {
  static constexpr uint32_t kRows = 1 << 16;

  __device__ static uint32_t on_gpu(uint32_t row, uint32_t column) {
    return canonical<Float16>(column % 2 == 0 ? dequantize_e4m3(join(row, column)).x
                                              : dequantize_e4m3(join(column, row)).y);
  }

  static uint32_t on_cpu(uint32_t row, uint32_t /*column*/) {
    return join(from_float<Float16>(from_e4m3(row & 0xFF)).bits,
                from_float<Float16>(from_e4m3(row >> 8)).bits);
  }
};

// Every float is the first or the second of a pair.
struct QuantizeE4m3 {
  static constexpr uint32_t kRows = 1 << 15;

  __device__ static uint32_t on_gpu(uint32_t row, uint32_t column) {
    return to_e4m3_pair(float_of(join(column, row)), float_of(~join(column, row)));
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) {
    return to_e4m3(float_of(join(column, row))) | to_e4m3(float_of(~join(column, row))) << 8;
  }
};

// The two halves take one sign of the first factor each.
struct MultiplyBFloat16 {
  static constexpr uint32_t kRows = 1 << 15;

  __device__ static uint32_t on_gpu(uint32_t row, uint32_t column) {
    return canonical<BFloat16>(
        multiply_pair<BFloat16>(join(row, row | 0x8000), join(column, column)));
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) {
    const float product = value_of<BFloat16>(row) * value_of<BFloat16>(column);
    return join(from_float<BFloat16>(product).bits, from_float<BFloat16>(-product).bits);
  }
};

// The row is a limit, which is never negative.
template <typename T>
struct ClampPair {
  static constexpr uint32_t kRows = 1 << 15;

  __device__ static uint32_t on_gpu(uint32_t row, uint32_t column) {
    return canonical<T>(clamp_magnitude_pair<T>(join(column, column ^ 0x8000), join(row, row)));
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) {
    const float clamped = clamp_magnitude(value_of<T>(column), value_of<T>(row));
    return join(from_float<T>(clamped).bits, from_float<T>(-clamped).bits);
  }
};

// Pairs of floats are too many. These have every high half, and the other's as their low one.
struct ClampFloat {
  static constexpr uint32_t kRows = 1 << 15;

  ONEPASS_INLINE static uint32_t on_gpu(uint32_t row, uint32_t column) {
    return canonical(clamp_magnitude(float_of(join(row, column)), float_of(join(column, row))));
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) { return on_gpu(row, column); }
};

// Every finite float, but that a tie becomes the next one, since the targets break ties
// differently.
struct RoundToTf32 {
  static constexpr uint32_t kRows = 1 << 16;
  static constexpr uint32_t kDropped = 0x1FFF;

  ONEPASS_INLINE static uint32_t input(uint32_t row, uint32_t column) {
    const uint32_t bits = join(column, row);
    return std::isfinite(float_of(bits)) ? bits + ((bits & kDropped) == 0x1000 ? 1 : 0) : 0;
  }

  __device__ static uint32_t on_gpu(uint32_t row, uint32_t column) {
    return to_tf32(float_of(input(row, column))) & ~kDropped;
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) {
    return (input(row, column) + 0x1000) & ~kDropped;
  }
};

// Every pair of codes, at eight places along K. The operands are zero elsewhere.
struct MultiplyE4m3 {
  static constexpr uint32_t kRows = 1 << 8;

  __device__ static uint32_t on_gpu(uint32_t row, uint32_t column) {
    const uint32_t place = column >> 13;
    const auto word = [&](uint32_t code, uint32_t half) {
      return column % 4 == place % 4 && half == place / 4 ? code << 8 * (place % 4) : 0;
    };
    E4m3Row top;
    E4m3Row bottom;
    E4m3Row right;
    const uint32_t other = column / kWarpSize % 256;
    FragmentC sums{};
    mma_e4m3(sums,
             {top.take(word(row, 0)), bottom.take(word(row, 0)), top.take(word(row, 1)),
              bottom.take(word(row, 1))},
             {right.take(word(other, 0)), right.take(word(other, 1))});
    finish_e4m3_sums(sums, top, bottom, right);
    return canonical((sums[0] + sums[1]) + (sums[2] + sums[3]) + 0.0F);
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) {
    return canonical(4 * from_e4m3(row) * from_e4m3(column / kWarpSize % 256) + 0.0F);
  }
};

// Each element is its index in the fragment. A lane reads one word of the row that it has placed.
template <bool kTransposed>
struct StoreFragment {
  static constexpr uint32_t kRows = 4;

  __device__ static uint32_t on_gpu(uint32_t row, uint32_t /*column*/) {
    const auto pair = [](int block) {
      const uint32_t first = 64 * block + 2 * lane_index();
      return join(first, first + 1);
    };
    const SharedAddress place = shared_address(dynamic_shared<uint4>() + (threadIdx.x ^ 13));
    const FragmentA fragment{pair(0), pair(1), pair(2), pair(3)};
    __syncwarp();
    kTransposed ? store_fragment_a_transposed(place, fragment) : store_fragment_a(place, fragment);
    __syncwarp();
    return load_shared_word(place + 4 * row);
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) {
    const uint32_t lane = column % kWarpSize;
    const auto element = [lane](uint32_t at) {
      return kTransposed ? lane / 8 * 64 + 8 * at + lane % 8 : 8 * lane + at;
    };
    return join(element(2 * row), element(2 * row + 1));
  }
};

// In a plain launch, each thread reads what one of another warp has published, by each kind of
// load.
struct ClusterOfOne {
  static constexpr uint32_t kRows = 1 << 8;

  __device__ static uint32_t on_gpu(uint32_t /*row*/, uint32_t column) {
    auto* const slots = dynamic_shared<uint4>();
    slots[threadIdx.x] = {column, 2 * column, 3 * column, 4 * column};
    publish_to_cluster();
    const ClusterAddress other(shared_address(&slots[kThreads - 1 - threadIdx.x]), cluster_rank());
    const uint32_t sum = other.load_int() + other.load_int2().y + other.load_words(0).w;
    finish_cluster_reads();
    wait_for_cluster_reads();
    return sum * cluster_size() + cluster_index();
  }

  static uint32_t on_cpu(uint32_t row, uint32_t column) {
    return 7 * (column ^ (kThreads - 1)) + row;
  }
};

// No weight is even, so a single wrong word always changes its row's sum.
ONEPASS_INLINE uint64_t weighted(uint32_t word, uint32_t column) {
  return word * (2 * uint64_t{column} * column + 1);
}

template <typename Check>
__global__ void sum_rows(unsigned long long* sums) {
  uint64_t sum = 0;
  for (uint32_t column = threadIdx.x; column < kColumns; column += kThreads)
    sum += weighted(Check::on_gpu(blockIdx.x, column), column);
  atomicAdd(&sums[blockIdx.x], sum);
}

template <typename Check>
bool agrees() {
  std::vector<uint64_t> theirs(Check::kRows);
  const size_t bytes = theirs.size() * sizeof(uint64_t);
  unsigned long long* sums = nullptr;
  cudaMalloc(&sums, bytes);
  cudaMemset(sums, 0, bytes);
  const cudaLaunchConfig_t config{
      .gridDim = Check::kRows, .blockDim = kThreads, .dynamicSmemBytes = kThreads * sizeof(uint4)};
  cudaLaunchKernelEx(&config, sum_rows<Check>, sums);
  cudaMemcpy(theirs.data(), sums, bytes, cudaMemcpyDeviceToHost);
  cudaFree(sums);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    std::cout << cudaGetErrorString(error) << '\n';
    return false;
  }

  std::vector<uint64_t> ours(Check::kRows);
#pragma omp parallel for schedule(dynamic, 64)
  for (uint32_t row = 0; row < Check::kRows; ++row) {
    uint64_t sum = 0;
    for (uint32_t column = 0; column < kColumns; ++column)
      sum += weighted(Check::on_cpu(row, column), column);
    ours[row] = sum;
  }
  const auto first = std::ranges::mismatch(ours, theirs).in1;
  if (first != ours.end()) std::cout << "row " << std::hex << first - ours.begin() << " differs\n";
  return first == ours.end();
}

}  // namespace
}  // namespace onepass

// Runs the check that is named, or lists them.
int main(int argc, char** argv) {
  using onepass::agrees;
  const std::map<std::string_view, bool (*)()> checks{
      {"dequantize-e4m3", agrees<onepass::DequantizeE4m3>},
      {"quantize-e4m3", agrees<onepass::QuantizeE4m3>},
      {"multiply-bfloat16", agrees<onepass::MultiplyBFloat16>},
      {"clamp-bfloat16", agrees<onepass::ClampPair<onepass::BFloat16>>},
      {"clamp-float16", agrees<onepass::ClampPair<onepass::Float16>>},
      {"clamp-float32", agrees<onepass::ClampFloat>},
      {"round-to-tf32", agrees<onepass::RoundToTf32>},
      {"multiply-e4m3", agrees<onepass::MultiplyE4m3>},
      {"store-fragment", agrees<onepass::StoreFragment<false>>},
      {"store-transposed", agrees<onepass::StoreFragment<true>>},
      {"cluster-of-one", agrees<onepass::ClusterOfOne>}};
  if (const auto check = checks.find(argc == 2 ? argv[1] : ""); check != checks.end())
    return check->second() ? 0 : 1;
  for (const auto& [name, check] : checks) std::cout << name << '\n';
  return 2;
}
