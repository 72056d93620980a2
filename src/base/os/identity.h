#pragma once

// Who runs this process, and which build it is.

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace sluice::os {

// Tells this user's files from those of others in a shared folder.
std::string user_number();

// Makes the folder if it is absent, and closes it to other users. Fails, saying why, if it is not this user's own.
void claim_private_folder(const std::filesystem::path& folder);

// The code and constants of the program or shared library that holds sluice. They are the same at every start.
std::vector<std::span<const std::byte>> own_code();

}  // namespace sluice::os
