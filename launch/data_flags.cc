#include "launch/flag_table.h"

namespace eagerpipe {

std::vector<Flag> DataFlags() {
  return {
      {"data-path", &Settings::data_path,
       "Megatron token files by prefix, or text files read as bytes; commas separate several"},
      Choice({"data-format", &Settings::data_format, "How to read --data-path; auto goes by its name"},
             {"auto", "text", "megatron"}),
      {"mock-data", &Settings::mock_data, "Use random tokens; bench does so without --data-path"},
      {"shuffle", &Settings::shuffle, "Take each epoch's samples in an order drawn from --seed"},
  };
}

}  // namespace eagerpipe
