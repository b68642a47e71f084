#pragma once

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "runtime/base/status.h"

namespace eagerpipe {

// Reads typed keys of one object, keeping the first error. A key that is null counts as absent.
class KeyReader {
 public:
  using Json = nlohmann::json;

  KeyReader(const Json& object, absl::Status& status) : object_(object), status_(status) {}

  bool Has(const char* key) const { return object_.contains(key) && !object_[key].is_null(); }

  double Number(const char* key, std::optional<double> otherwise) {
    if (Has(key) && object_[key].is_number()) return object_[key].get<double>();
    if (Has(key) || !otherwise) Refuse(key, "it must be a number");
    return otherwise.value_or(0);
  }

  int Integer(const char* key, int otherwise) {
    const double value = Number(key, otherwise);
    if (value == std::trunc(value) && std::abs(value) <= std::numeric_limits<int>::max()) {
      return static_cast<int>(value);
    }
    Refuse(key, "it must be a whole number below 2^31");
    return otherwise;
  }

  template <typename Value>
  Value Typed(const char* key, const Value& otherwise) {
    const Json& example = otherwise;
    if (Has(key) && object_[key].type() == example.type()) return object_[key].get<Value>();
    if (Has(key)) Refuse(key, absl::StrCat("it must be of type ", example.type_name()));
    return otherwise;
  }

  // For a key with one supported value; null stands for "absent".
  void Require(const char* key, const Json& supported) {
    if (!Has(key) || object_[key] == supported) return;
    Refuse(key, supported.is_null() ? "that is not supported" : "only " + supported.dump() + " is supported");
  }

  void Refuse(const char* key, const std::string& why) {
    status_.Update(Invalid("%s is %s; %s", key, Has(key) ? object_[key].dump() : "missing", why));
  }

 private:
  const Json& object_;
  absl::Status& status_;
};

}  // namespace eagerpipe
