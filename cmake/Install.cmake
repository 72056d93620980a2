# What `cmake --install`, CPack and a Python wheel hold.

if(SKBUILD)
  install(TARGETS sluice DESTINATION ${SKBUILD_SCRIPTS_DIR})
  # A wheel cannot hold links, so the library goes in once.
  install(PROGRAMS $<TARGET_FILE:sluice_shared> DESTINATION sluice RENAME libsluice.so)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS sluice)
install(TARGETS sluice_shared EXPORT sluice INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY docs examples TYPE DOC)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md LICENSE TYPE DOC)
install(FILES deploy/haproxy.cfg DESTINATION ${CMAKE_INSTALL_DOCDIR}/deploy)
install(FILES deploy/completions/sluice.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
        RENAME sluice)
install(FILES deploy/completions/sluice.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
# Debian's zsh looks in one folder under /usr, and every zsh in another under /usr/local.
foreach(folder vendor-completions site-functions)
  install(FILES deploy/completions/sluice.zsh DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/${folder} RENAME _sluice)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sluice)
install(EXPORT sluice NAMESPACE sluice:: FILE sluiceConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(sluiceConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/sluiceConfigVersion.cmake DESTINATION ${package_folder})

# Its paths are relative to itself, so that the tarball works wherever it is unpacked.
file(RELATIVE_PATH includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT sluice.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@includedir@

Name: sluice
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lsluice
]])
install(FILES ${PROJECT_BINARY_DIR}/sluice.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The sluice project")
set(CPACK_PACKAGE_DESCRIPTION "A command line, a server that speaks OpenAI's and Anthropic's APIs, and a C library.")
set(CPACK_PACKAGE_FILE_NAME sluice-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
# These are not linked, so dpkg-shlibdeps cannot see them.
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libvulkan1)
include(CPack)
