// Stands in for the few C++ functions by which torch asks about CUDA outside its operators.
// It is loaded before torch, so these definitions are found before torch's own.
#include <dlfcn.h>

extern "C" {
int simulated_devices = 0;

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = *active = 0;
  return 0;
}
}

namespace c10 {
enum class DeviceType : signed char {};
namespace cuda {
signed char device_count() noexcept { return simulated_devices; }
signed char device_count_ensure_non_zero() { return 0; }  // CUDA's allocator then sets up none.
}  // namespace cuda
}  // namespace c10

namespace at {
// Pinned memory is ordinary memory, from c10::GetCPUAllocator().
void* getHostAllocator(c10::DeviceType) {
  static void* usual = dlsym(dlopen("libc10.so", RTLD_LAZY), "_ZN3c1015GetCPUAllocatorEv");
  return reinterpret_cast<void* (*)()>(usual)();
}
}  // namespace at
