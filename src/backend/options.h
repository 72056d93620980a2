#pragma once

// How a back end is asked to work. Each declares its own features and settings in its settings.h; here they are names.

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>

namespace sluice {

// Each is an option of the table too, as --NAME.
struct BackendSetting {
  std::string_view name;
  std::string_view values;  // between bars, the default first; empty for a switch, which is "off" or "on"
  std::string_view help;
  std::string_view needs_device;  // the kind without which it is an error; empty: other back ends ignore it
};

struct BackendOptions {
  int threads = 0;                                           // 0: as many as the machine gives
  std::set<std::string, std::less<>> disabled;               // a back end ignores the features that it does not have
  std::map<std::string, std::string, std::less<>> settings;  // those that were given

  // A Feature is a back end's enumeration, for which it has a name_of.
  template <class Feature>
  bool enabled(Feature feature) const {
    return !disabled.contains(name_of(feature));
  }
  template <class Feature>
  void disable(Feature feature) {
    disabled.emplace(name_of(feature));
  }

  std::string_view value(const BackendSetting& setting) const {
    if (const auto given = settings.find(setting.name); given != settings.end()) return given->second;
    return setting.values.empty() ? "off" : setting.values.substr(0, setting.values.find('|'));
  }
  bool is_on(const BackendSetting& setting) const { return value(setting) == "on"; }
  void set(const BackendSetting& setting, std::string_view value) { settings[std::string(setting.name)] = value; }
};

}  // namespace sluice
