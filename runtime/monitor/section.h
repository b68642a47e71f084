#pragma once

#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/key_reader.h"
#include "runtime/base/text.h"
#include "runtime/monitor/config.h"

namespace eagerpipe::monitor {

// Without case or the spaces around it, and with `_` for `-` and spaces.
inline std::string PlainWord(const std::string& word) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripAsciiWhitespace(word)),
                             {{"-", "_"}, {" ", "_"}});
}

// One object of a monitor file. Like `KeyReader` it keeps the first error, and it refuses unread keys.
class Section {
 public:
  using Json = nlohmann::json;

  // `where` names the object in messages, and is empty for the whole file. The references outlive this.
  Section(const Json& object, std::string where, absl::Status& status)
      : where_(std::move(where)), file_status_(status) {
    if (!object.is_object()) {
      if (!object.is_null())
        file_status_.Update(Invalid("%s is %s; it must be an object", where_, object.dump()));
      return;
    }
    for (const auto& [key, value] : object.items()) {
      if (!object_.emplace(PlainWord(key), value).second)
        status_.Update(Invalid("%s appears twice", PlainWord(key)));
    }
  }

  // Null if it is absent.
  Json Value(const char* key) { return Read(key).Has(key) ? object_[key] : Json(); }

  bool Switch(const char* key, bool otherwise = false) { return Read(key).Typed(key, otherwise); }

  // One value stands for a list of one.
  Json List(const char* key) {
    const Json value = Value(key);
    return value.is_array() ? value : value.is_null() ? Json::array() : Json::array({value});
  }

  std::optional<double> Magnitude(const char* key) {
    if (!Read(key).Has(key)) return std::nullopt;
    const double value = Read(key).Number(key, 0);
    if (value < 0) Refuse(key, "it cannot be negative");
    return value;
  }

  std::optional<int> Whole(const char* key, int least, int most = std::numeric_limits<int>::max()) {
    if (!Read(key).Has(key)) return std::nullopt;
    const int value = Read(key).Integer(key, least);
    if (value < least || value > most)
      Refuse(key, value < least ? absl::StrCat("the least is ", least) : absl::StrCat("the most is ", most));
    return value;
  }

  // A key of msprobe's that means nothing here. It may stay in the file while it is switched off.
  void Unsupported(const char* key, const char* why) {
    const Json value = Value(key);
    if (!value.empty() && value != false) Refuse(key, absl::StrCat(why, ", so remove that key"));
  }

  void Refuse(const char* key, const std::string& why) { Read(key).Refuse(key, why); }

  // Call it once every key has been read. A misspelt key is the likeliest cause of other errors.
  void Close() {
    absl::Status status;
    for (const auto& [key, value] : object_.items()) {
      if (std::ranges::find(known_, key) == known_.end())
        status.Update(Invalid("unknown key '%s'; the nearest is '%s'", key, Nearest(key, known_)));
    }
    status.Update(status_);
    file_status_.Update(where_.empty() ? status : WithContext("in " + where_, status));
  }

 private:
  KeyReader Read(const char* key) {
    known_.emplace_back(key);
    return {object_, status_};
  }

  Json object_ = Json::object();
  std::string where_;
  absl::Status status_;
  absl::Status& file_status_;
  std::vector<std::string> known_;
};

}  // namespace eagerpipe::monitor
