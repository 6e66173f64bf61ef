// Lends zeroed counter blocks to streams and to graphs.
//
// A graph cannot use its capture stream's block: two graphs captured on one stream may later be
// replayed side by side. Kernels leave their counters at zero, so a returned block is ready again.
// A stream never returns its block, since CUDA tells nobody when a destroyed stream's work is done.
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/stream_context.h"

namespace onepass {
namespace {

constexpr size_t kBlocksPerSlab = 256;

struct Borrower {
  Context context;   // Which owns the memory.
  uint64_t capture;  // 0 outside a capture.
  uint64_t stream;

  auto operator<=>(const Borrower&) const = default;
};

// A handle does not identify a stream. The default streams have the same handles in every context
// and thread, and CUDA reuses that of a destroyed stream while its work is still pending.
uint64_t id_of(cudaStream_t stream) {
  const RelaxedCaptureScope relaxed;  // Another stream may be under capture.
  unsigned long long id = 0;
  cuda_check(cudaStreamGetId(stream, &id), "identify the stream");
  return id;
}

std::byte* allocate_zeroed(const Context& context, size_t bytes) {
  const SideStream side(context);
  void* memory = nullptr;
  cuda_check(cudaMalloc(&memory, bytes), "allocate counters");
  cuda_check(cudaMemsetAsync(memory, 0, bytes, side.get()), "zero the counters");
  cuda_check(cudaStreamSynchronize(side.get()), "zero the counters");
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
      std::vector<void*>& spare = spare_[borrower.context];
      if (!spare.empty()) {
        void* block = loans_[borrower] = spare.back();
        spare.pop_back();
        return {block, true};
      }
      lock.unlock();
      std::byte* slab = allocate_zeroed(borrower.context, kBlocksPerSlab * ONEPASS_COUNTER_BYTES);
      lock.lock();
      for (size_t i = 0; i < kBlocksPerSlab; ++i) spare.push_back(slab + i * ONEPASS_COUNTER_BYTES);
    }
    return {loans_[borrower], false};
  }

  void take_back(const Borrower& borrower) {
    const std::scoped_lock lock(mutex_);
    spare_[borrower.context].push_back(loans_.extract(borrower).mapped());
  }

 private:
  std::mutex mutex_;
  std::map<Borrower, void*> loans_;
  std::map<Context, std::vector<void*>> spare_;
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

void* lend_counters(void* stream) {
  auto* const handle = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  cuda_check(cudaStreamGetCaptureInfo(handle, &status, &capture, &graph), "query the stream");
  const bool capturing = status == cudaStreamCaptureStatusActive;

  // Asking for a stream's id would end its capture. Within one capture, handles tell branches
  // apart.
  const Borrower borrower{
      .context = current_context(),
      .capture = capturing ? capture + 1 : 0,
      .stream = capturing ? reinterpret_cast<uintptr_t>(stream) : id_of(handle)};
  const auto [block, is_new] = CounterPool::instance().lend(borrower);
  if (capturing && is_new) take_back_when_destroyed(graph, borrower);
  return block;
}

}  // namespace onepass
