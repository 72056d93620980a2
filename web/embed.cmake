# cmake -DTEMPLATE=FILE -DOUTPUT=FILE "-DFILES=URL_PATH=FILE;..." -P embed.cmake
# Each file becomes a string literal, which a compiler reads far faster than a list of numbers.

cmake_minimum_required(VERSION 3.25)

set(type.html "text/html; charset=utf-8")
set(type.css "text/css; charset=utf-8")
set(type.js "text/javascript; charset=utf-8")
set(type.txt "text/plain; charset=utf-8")
set(type.svg image/svg+xml)
set(type.woff2 font/woff2)

set(entries "")
foreach(entry ${FILES})
  string(REGEX MATCH "^([^=]*)=(.*)" entry "${entry}")
  set(path ${CMAKE_MATCH_1})
  file(READ ${CMAKE_MATCH_2} bytes HEX)
  string(REGEX REPLACE ".." "\\\\x\\0" bytes "${bytes}")
  cmake_path(GET path EXTENSION LAST_ONLY extension)
  string(REPLACE index.html "" path /${path})
  string(APPEND entries "{\"${path}\", \"${type${extension}}\", \"${bytes}\"sv},\n")
endforeach()
file(READ ${TEMPLATE} source)
string(REPLACE @entries@ "${entries}" source "${source}")
file(WRITE ${OUTPUT} "${source}")
