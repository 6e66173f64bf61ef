// A call of any operation, with its fields listed by name so that they can be changed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "onepass/onepass.h"

namespace onepass {

// Decides among the valid forms of a call.
class Choices {
 public:
  using Values = std::initializer_list<int64_t>;

  virtual ~Choices() = default;

  // One of `values`.
  virtual int64_t pick(std::string_view name, Values values) = 0;

  // One of `usual`, or any other number up to about 2^31.
  virtual int64_t size(std::string_view name, Values usual) = 0;

  bool flag(std::string_view name) { return pick(name, {0, 1}) != 0; }
};

template <typename Value>
struct Field {
  std::string_view name;
  Value* value;
};

struct TensorField : Field<onepass_tensor> {
  bool may_be_written;
  size_t buffer;   // Tensors with the same number share memory.
  int64_t offset;  // In bytes, from its start.
  bool is_null;
};

// The argument struct, or one that it points to.
struct StructField {
  std::string_view name;
  std::vector<std::byte> bytes;  // With room for the fields of a later release.
  size_t pointer_offset;         // In the argument struct.
  bool is_null;

  [[nodiscard]] size_t& struct_size() { return *reinterpret_cast<size_t*>(bytes.data()); }
};

class Draft {
 public:
  using Shape = std::vector<int64_t>;

  explicit Draft(Choices& choices) : choose(choices) {}

  template <typename Args>
  Args& start(onepass_status (*query)(const Args*, onepass_needs*),
              onepass_status (*run)(const Args*, const onepass_context*)) {
    query_ = [query](const void* args, onepass_needs* needs) {
      return query(static_cast<const Args*>(args), needs);
    };
    run_ = [run](const void* args, const onepass_context* context) {
      return run(static_cast<const Args*>(args), context);
    };
    return *static_cast<Args*>(add_struct("args", sizeof(Args), nullptr));
  }

  template <typename Struct>
  Struct& nest(std::string_view name, const Struct*& pointer) {
    return *static_cast<Struct*>(
        add_struct(name, sizeof(Struct), reinterpret_cast<std::byte*>(&pointer)));
  }

  // Contiguous, unless the choice "broadcast" gives what is read a stride of 0 between its rows. A
  // tensor that is not given keeps its shape, which the library must ignore.
  void reads(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape,
             bool is_given = true);
  void writes(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape,
              bool is_given = true);

  // Always contiguous.
  void reads_whole(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape,
                   bool is_given = true);

  // A tensor that only some forms of the call write.
  void updates(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape,
               bool is_written, bool is_given = true);

  // Gives the latest tensor the memory and strides of the one before.
  void lay_over_previous();

  // Given if the choice of the same name says so, which is returned.
  bool may_read(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape);
  bool may_write(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape);

  void option(std::string_view name, int32_t& field, int64_t value);
  void option(std::string_view name, float& field, float value);
  void option(std::string_view name, bool& field, bool value);
  void may_set(std::string_view name, bool& field) { option(name, field, choose.flag(name)); }

  void move_to(onepass_device device);

  // Gives the tensors addresses that lie far apart, with nothing behind them.
  void place_nowhere();

  [[nodiscard]] bool has_field(std::string_view name) const;

  // The library gets copies of the structs that are exactly as long as they claim to be.
  onepass_status query(onepass_needs* needs);
  onepass_status run(const onepass_context* context);

  Choices& choose;
  std::deque<StructField> structs;
  std::vector<TensorField> tensors;
  std::vector<Field<int32_t>> integers;
  std::vector<Field<float>> float_array;
  std::vector<Field<bool>> flags;

 private:
  void* add_struct(std::string_view name, size_t size, const std::byte* pointer);
  const void* copy_structs();

  std::function<onepass_status(const void*, onepass_needs*)> query_;
  std::function<onepass_status(const void*, const onepass_context*)> run_;
  std::vector<std::vector<std::byte>> copies_;
  bool broadcasts_ = choose.flag("broadcast");
};

// How much longer than this release's a struct may claim to be, and have the memory for it.
inline constexpr size_t kSpareStructBytes = 32;

// An address that is never read or written.
void* nowhere(size_t buffer, int64_t offset = 0);

}  // namespace onepass
