add_subdirectory(control)
