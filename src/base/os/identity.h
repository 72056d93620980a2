#pragma once

// Who runs this process, and which build it is.

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace sluice::os {

// Tells this user's files from those of others in a shared folder.
std::string user_number();

// Makes the folder if it is absent, and closes it to other users. Fails, saying why, if it is not this user's own.
void claim_private_folder(const std::filesystem::path& folder);

// The linker's hash of the program or shared library that holds sluice.
std::span<const std::byte> build_id();

}  // namespace sluice::os
