pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
sluice_library(jinja JOINED USES sluice_base nlohmann_json::nlohmann_json PkgConfig::UTF8PROC)
