#include "runtime/platform.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace te {

#ifdef _WIN32

void* open_library(const std::string& name) { return LoadLibraryA(name.c_str()); }

void* find_loaded_library(const std::string& name) { return GetModuleHandleA(name.c_str()); }

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

std::vector<std::string> cublaslt_file_names() {
  return {"cublasLt64_13.dll", "cublasLt64_12.dll"};
}

#else

void* open_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL); }

void* find_loaded_library(const std::string& name) {
  return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

std::vector<std::string> cublaslt_file_names() {
  return {"libcublasLt.so.13", "libcublasLt.so.12"};
}

#endif

}  // namespace te
