#pragma once

#include <string>
#include <string_view>

namespace sluice::hub {

// A model as a user names it.
struct Reference {
  std::string repository;
  std::string quant;  // may be empty
  std::string file;   // if not empty, the GGUF file itself

  // OWNER/NAME[:QUANT], or the address of a repository's page or of a GGUF file in it.
  static Reference parse(std::string_view text);

  std::string text() const;
};

// Whether a name from the hub stays inside the folder it is put in, and can be printed.
bool is_safe_name(std::string_view name);

}  // namespace sluice::hub
