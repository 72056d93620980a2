#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/loading.h"

namespace sluice::cli {

void execute(const TokenizeArguments& arguments) {
  const Checkpoint checkpoint = Checkpoint::open(locate(arguments.source));
  const Tokenizer tokenizer(checkpoint);
  const std::vector<Token> tokens = tokenizer.encode(
      read_bytes(arguments.text), {.add_special = !arguments.no_bos, .parse_special = !arguments.no_parse_special});
  print("[{}]\n", join(tokens, [](Token token) { return std::to_string(token); }));
}

}  // namespace sluice::cli
