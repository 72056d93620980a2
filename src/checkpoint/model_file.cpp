#include "checkpoint/model_file.h"

#include "base/error.h"

namespace sluice {

namespace fs = std::filesystem;

bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

MappedFile map_model_file(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_symlink(path, ignored) && fs::status(path, ignored).type() == fs::file_type::not_found) {
    fail("{} is a link to {}, which is missing; download it again, or copy the model with cp -L", path.string(),
         fs::read_symlink(path, ignored).string());
  }
  MappedFile file(path);
  require(!file.text().starts_with("version https://git-lfs"), "{} is a Git LFS pointer; run git lfs pull",
          path.string());
  return file;
}

}  // namespace sluice
