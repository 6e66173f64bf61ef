// A call on "CUDA" tensors of any size, from the choices of tests/fuzz/valid_calls.cpp by name.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include "stand_in_runtime.h"
#include "valid_calls.h"

namespace onepass {

using Form = std::map<std::string_view, int64_t>;

// Whatever `form` leaves open takes its first value.
class NamedCall : Choices {
 public:
  NamedCall(std::string_view op, Form form) : form_(std::move(form)), draft_(*this) {
    std::ranges::find(valid_calls(), op, &ValidCall::op)->write(draft_);
    draft_.move_to({.backend = ONEPASS_CUDA});
    draft_.place_nowhere();
    EXPECT_EQ(used_.size(), form_.size()) << op << " lacks one of the choices";
  }

  Draft& draft() { return draft_; }

  // "ok", or the message.
  std::string query() { return text_of(draft_.query(&needs)); }

  // Only for a call that is refused, as there is no memory behind its tensors.
  std::string run(const onepass_context* context = nullptr) { return text_of(draft_.run(context)); }

  onepass_needs needs{.struct_size = sizeof(needs)};
  onepass_status status = ONEPASS_OK;

 private:
  int64_t pick(std::string_view name, Values values) override {
    const auto found = form_.find(name);
    if (found == form_.end()) return *values.begin();
    used_.insert(name);
    return found->second;
  }

  int64_t size(std::string_view name, Values usual) override { return pick(name, usual); }

  std::string text_of(onepass_status result) {
    status = result;
    return result == ONEPASS_OK ? "ok" : onepass_last_error();
  }

  Form form_;
  std::set<std::string_view> used_;
  Draft draft_;
};

// Starts each test on a whole H100.
struct StandInTest : testing::Test {
  StandInTest() {
    stand_in() = {};
    onepass_set_gpu_limits(0, 0);
  }
};

}  // namespace onepass
