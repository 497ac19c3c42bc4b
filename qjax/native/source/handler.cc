// The kernels as a custom call of XLA, on its thread pool.
#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error call(ffi::ThreadPool threads, ffi::RemainingArgs arguments, ffi::RemainingRets returned) {
  const void* operands[8] = {};
  void* results[2] = {};
  for (size_t i = 0; i < arguments.size(); ++i)
    operands[i] = arguments.get<ffi::AnyBuffer>(i)->untyped_data();
  for (size_t i = 0; i < returned.size(); ++i)
    results[i] = (*returned.get<ffi::AnyBuffer>(i))->untyped_data();
  auto schedule = [&](std::function<void()> task) { threads.Schedule(std::move(task)); };
  qjax::run(operands, results, {std::max<int64_t>(threads.num_threads(), 1), schedule});
  return ffi::Error::Success();
}

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(qjax_call, call,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets());
#pragma GCC visibility pop
