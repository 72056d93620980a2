pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
sluice_library(tokenizer JOINED USES sluice_checkpoint PkgConfig::PCRE2 PkgConfig::UTF8PROC)
