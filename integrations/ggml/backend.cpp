// A loadable ggml backend that computes attention and nothing else, so that ggml's own tests run
// against onepass. It takes every node that the translation does, fast or not.
#include <memory>
#include <vector>

#include "attention.h"
#include "device.h"
#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "ggml-impl.h"

namespace onepass_ggml {
namespace {

Device& device_of(ggml_backend_dev_t handle) { return *static_cast<Device*>(handle->context); }

bool is_free(const ggml_tensor& node) {
  return node.op == GGML_OP_NONE || node.op == GGML_OP_VIEW || node.op == GGML_OP_RESHAPE ||
         node.op == GGML_OP_PERMUTE || node.op == GGML_OP_TRANSPOSE;
}

class Backend {
 public:
  explicit Backend(ggml_backend_dev_t device) : device_(device_of(device)) {}

  ggml_status compute(ggml_cgraph* graph) {
    ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < ggml_graph_n_nodes(graph) && status == GGML_STATUS_SUCCESS; ++i) {
      const ggml_tensor& node = *ggml_graph_node(graph, i);
      if (!is_free(node)) status = enqueue(node);
    }
    device_.synchronize();
    return status;
  }

 private:
  ggml_status enqueue(const ggml_tensor& node) {
    const std::optional<Attention> attention =
        Attention::translate(node, device_.where, device_.stream());
    if (!attention) {
      GGML_LOG_ERROR("onepass: cannot compute %s (%s)\n", node.name, ggml_op_desc(&node));
      return GGML_STATUS_FAILED;
    }
    if (!reserve(attention->workspace_bytes())) return GGML_STATUS_ALLOC_FAILED;
    void* const workspace = workspace_ ? ggml_backend_buffer_get_base(workspace_.get()) : nullptr;
    if (attention->run(workspace) != ONEPASS_OK) {
      GGML_LOG_ERROR("onepass: %s\n", onepass_last_error());
      return GGML_STATUS_FAILED;
    }
    return GGML_STATUS_SUCCESS;
  }

  bool reserve(size_t bytes) {
    if (bytes <= (workspace_ ? ggml_backend_buffer_get_size(workspace_.get()) : 0)) return true;
    device_.synchronize();  // Earlier nodes may still be using the old one.
    workspace_.reset(ggml_backend_buft_alloc_buffer(device_.buffer_type(), bytes));
    return workspace_ != nullptr;
  }

  Device& device_;
  ggml_backend_buffer_ptr workspace_;
};

constexpr ggml_backend_i kBackend{
    .get_name = [](ggml_backend_t backend) { return device_of(backend->device).name.c_str(); },
    .free =
        [](ggml_backend_t backend) {
          delete static_cast<Backend*>(backend->context);
          delete backend;
        },
    .graph_compute =
        [](ggml_backend_t backend, ggml_cgraph* graph) {
          return static_cast<Backend*>(backend->context)->compute(graph);
        }};

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* /*params*/) {
  static ggml_guid guid = {0x6f, 0x6e, 0x65, 0x70, 0x61, 0x73, 0x73, 0x9c,
                           0x41, 0xd2, 0x07, 0xb8, 0x5e, 0xa3, 0x1f, 0xc6};
  return new ggml_backend{
      .guid = &guid, .iface = kBackend, .device = device, .context = new Backend(device)};
}

// Even the GPUs are accelerators: llama.cpp would put a model's layers on a device of type GPU.
void get_props(ggml_backend_dev_t handle, ggml_backend_dev_props* props) {
  const Device& device = device_of(handle);
  *props = {.name = device.name.c_str(),
            .description = device.description.c_str(),
            .type = GGML_BACKEND_DEVICE_TYPE_ACCEL};
  device.get_memory(&props->memory_free, &props->memory_total);
}

bool supports_op(ggml_backend_dev_t handle, const ggml_tensor* node) {
  const Device& device = device_of(handle);
  return is_free(*node) || Attention::translate(*node, device.where, device.stream()).has_value();
}

constexpr ggml_backend_device_i kDevice{
    .get_name = [](ggml_backend_dev_t device) { return device_of(device).name.c_str(); },
    .get_description =
        [](ggml_backend_dev_t device) { return device_of(device).description.c_str(); },
    .get_memory = [](ggml_backend_dev_t device, size_t* free,
                     size_t* total) { device_of(device).get_memory(free, total); },
    .get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; },
    .get_props = get_props,
    .init_backend = init_backend,
    .get_buffer_type = [](ggml_backend_dev_t device) { return device_of(device).buffer_type(); },
    .supports_op = supports_op,
    .supports_buft =
        [](ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
          return type == device_of(device).buffer_type();
        }};

class Registry {
 public:
  static Registry& instance() {
    static Registry registry;
    return registry;
  }

  ggml_backend_reg_t handle() { return &handle_; }

 private:
  Registry() {
    devices_.push_back(
        std::make_unique<Device>(onepass_device{}, "ONEPASS_CPU", "onepass's CPU backend"));
#ifdef ONEPASS_WITH_CUDA
    add_gpus(devices_);
#endif
    for (const std::unique_ptr<Device>& device : devices_) {
      device->handle = {.iface = kDevice, .reg = &handle_, .context = device.get()};
    }
  }

  std::vector<std::unique_ptr<Device>> devices_;
  ggml_backend_reg handle_{
      .api_version = GGML_BACKEND_API_VERSION,
      .iface = {.get_name = [](ggml_backend_reg_t) { return "onepass"; },
                .get_device_count = [](ggml_backend_reg_t) { return instance().devices_.size(); },
                .get_device = [](ggml_backend_reg_t,
                                 size_t index) { return &instance().devices_[index]->handle; }}};
};

}  // namespace
}  // namespace onepass_ggml

extern "C" ONEPASS_API ggml_backend_reg_t ggml_backend_init() {
  return onepass_ggml::Registry::instance().handle();
}
