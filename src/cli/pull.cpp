#include "cli/commands.h"
#include "cli/console.h"
#include "cli/loading.h"

namespace sluice::cli {

void execute(const PullArguments& arguments) {
  require(!arguments.repository.empty(), "name a repository, as OWNER/NAME[:QUANT]");
  print("{}\n", locate({.repository = arguments.repository}).string());
}

}  // namespace sluice::cli
