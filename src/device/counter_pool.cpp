// Lends zeroed counter blocks to streams and to graphs.
//
// A graph cannot use its capture stream's block: two graphs captured on one stream may later be
// replayed side by side. Kernels leave their counters at zero, so a returned block is ready again.
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "device/cuda_check.h"
#include "device/relaxed_capture.h"
#include "device/runtime.h"

namespace onepass {
namespace {

constexpr size_t kBlocksPerSlab = 256;

struct Borrower {
  int device;
  uintptr_t stream;
  std::thread::id thread;  // Set only for the per-thread stream, whose handle all threads share.
  uint64_t capture;        // 0 outside a capture.

  auto operator<=>(const Borrower&) const = default;
};

std::byte* allocate_zeroed(size_t bytes) {
  const RelaxedCaptureScope relaxed;
  void* memory = nullptr;
  cuda_check(cudaMalloc(&memory, bytes), "allocate counters");
  cudaStream_t side = nullptr;
  cuda_check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), "create a stream");
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(side, cudaStreamDestroy);
  cuda_check(cudaMemsetAsync(memory, 0, bytes, side), "zero the counters");
  cuda_check(cudaStreamSynchronize(side), "zero the counters");
  return static_cast<std::byte*>(memory);
}

// No CUDA call is made under the lock, because CUDA's own thread takes it to return blocks.
class CounterPool {
 public:
  // Never destroyed: a graph may outlive static destructors.
  static CounterPool& instance() {
    static auto* const kPool = new CounterPool;
    return *kPool;
  }

  struct Loan {
    void* block;
    bool is_new;
  };

  Loan lend(const Borrower& borrower) {
    std::unique_lock lock(mutex_);
    while (!loans_.contains(borrower)) {
      std::vector<void*>& spare = spare_[borrower.device];
      if (!spare.empty()) {
        void* block = loans_[borrower] = spare.back();
        spare.pop_back();
        return {block, true};
      }
      lock.unlock();
      std::byte* slab = allocate_zeroed(kBlocksPerSlab * ONEPASS_COUNTER_BYTES);
      lock.lock();
      for (size_t i = 0; i < kBlocksPerSlab; ++i) spare.push_back(slab + i * ONEPASS_COUNTER_BYTES);
    }
    return {loans_[borrower], false};
  }

  void take_back(const Borrower& borrower) {
    const std::scoped_lock lock(mutex_);
    spare_[borrower.device].push_back(loans_.extract(borrower).mapped());
  }

 private:
  std::mutex mutex_;
  std::map<Borrower, void*> loans_;
  std::map<int, std::vector<void*>> spare_;
};

void take_back_when_destroyed(cudaGraph_t graph, const Borrower& borrower) {
  const auto take_back = [](void* pointer) {
    const std::unique_ptr<Borrower> finished(static_cast<Borrower*>(pointer));
    CounterPool::instance().take_back(*finished);
  };
  cudaUserObject_t object = nullptr;
  cuda_check(cudaUserObjectCreate(&object, new Borrower(borrower), take_back, 1,
                                  cudaUserObjectNoDestructorSync),
             "tie the counters to the graph");
  cuda_check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
             "tie the counters to the graph");
}

}  // namespace

void* lend_counters(int device, void* stream) {
  auto* const handle = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  cuda_check(cudaStreamGetCaptureInfo(handle, &status, &capture, &graph), "query the stream");
  const bool capturing = status == cudaStreamCaptureStatusActive;

  const Borrower borrower{
      .device = device,
      .stream = reinterpret_cast<uintptr_t>(stream),
      .thread = handle == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id(),
      .capture = capturing ? capture + 1 : 0};
  const auto [block, is_new] = CounterPool::instance().lend(borrower);
  if (capturing && is_new) take_back_when_destroyed(graph, borrower);
  return block;
}

}  // namespace onepass
