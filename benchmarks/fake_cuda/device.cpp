// A CPU build of torch knows no CUDA device, and autograd asks for one. This is one that idles.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

struct IdleDevice final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, 0}; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, IdleDevice);

struct CUDAHooks final : CUDAHooksInterface {  // torch looks the hooks up by this name
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
