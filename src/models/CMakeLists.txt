sluice_library(models RECURSE STARTUP JOINED USES sluice_plan sluice_image)

# families/NAME.cpp defines `Family NAME()`, so adding the file adds the family.
file(GLOB family_files CONFIGURE_DEPENDS families/*.cpp)
# Families and image encoders use the same private names, such as `forward`.
file(GLOB vision_files CONFIGURE_DEPENDS vision/*.cpp)
set_source_files_properties(${family_files} ${vision_files} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
foreach(file IN LISTS family_files)
  cmake_path(GET file STEM name)
  string(APPEND declarations "Family ${name}();\n")
  string(APPEND calls "${name}(), ")
endforeach()
file(CONFIGURE OUTPUT all_families.cpp @ONLY CONTENT [[
#include "models/family.h"

namespace sluice::models {

@declarations@
const std::vector<Family>& all_families() {
  static const std::vector<Family> families = {@calls@};
  return families;
}

}  // namespace sluice::models
]])
target_sources(sluice_models PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/all_families.cpp)
