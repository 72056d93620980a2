#include <exception>
#include <new>

#include "base/os/process.h"
#include "base/os/signals.h"
#include "base/overloaded.h"
#include "cli/command_line.h"
#include "cli/commands.h"
#include "cli/console.h"

int main(int argc, char** argv) {
  using namespace sluice;
  os::hold_standard_streams();
  os::end_if_stopped();
  try {
    const auto execute = [](const auto& arguments) {
      cli::execute(arguments);
      return 0;
    };
    return std::visit(Overloaded{[](const cli::Exit& exit) { return exit.status; }, execute},
                      cli::parse_command_line({argv + 1, argv + argc}));
  } catch (const UsageError& error) {
    cli::print_error(fmt::format("{}; see --help", error.what()));
    return cli::kWrongUsage;
  } catch (const std::bad_alloc&) {
    cli::print_error("out of memory; lower -c or -ub, or use a smaller model");
  } catch (const std::exception& error) {
    cli::print_error(error.what());
  }
  return 1;
}
