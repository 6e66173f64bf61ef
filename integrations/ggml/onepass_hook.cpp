#include "onepass_hook.h"

#include <cstdlib>
#include <mutex>
#include <optional>
#include <string_view>

#include "attention.h"
#include "ggml-impl.h"

namespace onepass_ggml {
namespace {

enum class Scope : uint8_t { kNone, kFaster, kAll };

Scope scope_from_environment() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing here writes the environment.
  const char* const setting = std::getenv("ONEPASS_GGML");
  const std::string_view name = setting == nullptr ? "faster" : setting;
  if (name == "none") return Scope::kNone;
  if (name == "all") return Scope::kAll;
  if (name != "faster") {
    GGML_LOG_WARN("onepass: ignoring ONEPASS_GGML=%s: expected faster, all or none\n", setting);
  }
  return Scope::kFaster;
}

// Of a node that has a hint.
struct Work {
  explicit Work(const ggml_tensor& node)
      : sparsity(node.src[1]->ne[1] / visible_keys_hint(node)),
        tokens(node.src[0]->ne[1] * node.src[0]->ne[3]),
        group(node.src[0]->ne[2] / node.src[1]->ne[2]) {}

  int64_t sparsity;  // Keys for each that a query may see.
  int64_t tokens;
  int64_t group;  // Heads on one KV head.
};

// Where onepass keeps up with ggml-cuda on an H100, under independent random rows. The host cannot
// see the mask, so the hint is all that tells a sparse one from a dense one.
bool is_faster(const ggml_tensor& node) {
  if (visible_keys_hint(node) <= 0) return false;
  const ggml_tensor& k = *node.src[1];
  const ggml_tensor& v = *node.src[2];
  const auto [sparsity, tokens, group] = Work(node);

  // ggml converts the whole cache once, and onepass each row whenever it gathers it.
  if (ggml_is_quantized(k.type)) {
    if (tokens == 1 && group <= 64) return sparsity >= 4;
    return tokens * group <= 128 && sparsity >= 24;
  }
  // Here ggml gathers too, and with so few heads only once for each query.
  if (k.ne[0] >= 512 && group <= 16 && tokens > 32 && sparsity >= 8) return false;
  if (tokens == 1 || v.data == k.data) return sparsity >= 2;
  return sparsity >= (k.ne[0] >= 256 ? 4 : 8);
}

bool is_worth_taking(const ggml_tensor& node, onepass_device device) {
  constexpr int32_t kHopper = 90;
  if (device.backend != ONEPASS_CUDA) return is_faster(node);
  int32_t capability = 0;
  if (onepass_compute_capability(device, &capability) != ONEPASS_OK) return false;
  return capability == kHopper ? is_faster(node) : is_far_ahead(node);
}

}  // namespace

bool is_far_ahead(const ggml_tensor& node) {
  if (!is_faster(node)) return false;
  const auto [sparsity, tokens, group] = Work(node);
  const bool is_quantized = ggml_is_quantized(node.src[1]->type);
  return sparsity >= 24 && (tokens == 1 || (group <= 16 && !is_quantized));
}

bool take_over(const ggml_tensor& node, onepass_device device, void* stream,
               const std::function<void*(size_t)>& allocate) {
  static const Scope kScope = scope_from_environment();
  if (kScope == Scope::kNone || (kScope == Scope::kFaster && !is_worth_taking(node, device)))
    return false;
  const std::optional<Attention> attention = Attention::translate(node, device, stream);
  if (!attention || (kScope == Scope::kFaster && attention->call_count() > 1)) return false;

  const size_t bytes = attention->workspace_bytes();

  // Whatever the failure, ggml then computes the whole node. That includes the report of an earlier
  // bad value, which can only come from another user of onepass: a mask has no bad values.
  if (attention->run(bytes > 0 ? allocate(bytes) : nullptr) != ONEPASS_OK) {
    GGML_LOG_ERROR("onepass: %s\n", onepass_last_error());
    return false;
  }
  static std::once_flag first;
  std::call_once(first, [] { GGML_LOG_INFO("onepass %s runs attention\n", onepass_version()); });
  return true;
}

}  // namespace onepass_ggml
