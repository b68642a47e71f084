#include "launch/flags/flag_table.h"

namespace eagerpipe {

std::vector<Flag> DataFlags() {
  return {
      {"data-path", &Settings::data_path,
       "Megatron token files by prefix, llm.c or nanoGPT .bin files, or text read as bytes. Commas or spaces "
       "separate "
       "several; a quoted glob names many; 0.7,a,0.3,b is a weighted blend"},
      Choice({"data-format", &Settings::data_format, "How to read the data; auto tells all but nanogpt"},
             {"auto", "text", "megatron", "llmc", "nanogpt"}),
      {"mock-data", &Settings::mock_data, "Use random tokens; bench does so without --data-path"},
      {"split", &Settings::split,
       "Shares of each file for training, validation and test, as in 949,50,1 (default: all training)"},
      {"valid-data-path", &Settings::valid_data_path, "Validation data, named as --data-path is"},
      {"shuffle", &Settings::shuffle, "Take each epoch's samples in an order drawn from --seed"},
      {"reset-attention-mask", &Settings::reset_attention_mask,
       "Documents in one sample do not see each other (default: on for chat data)"},
  };
}

}  // namespace eagerpipe
